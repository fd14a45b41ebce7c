"""Files of Stata, SPSS and SAS, with their value labels and declared missing values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.reading.headers import Names, tidy

FORMATS = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
_FIRST_CODE = 90  # from here on, a scale's labels are for answers such as "refused"


def read_statistical(
    path: Path, encoding: str | None, columns: Names, marks: Mapping[str, list[str]]
) -> pd.DataFrame:
    """Read a file, with its value labels in place of their codes.

    A code in `marks` keeps its number, by which `dataset.missing` knows it. The codes that the file
    itself declares missing go to `attrs["marks"]`.
    """
    import pyreadstat

    kind = FORMATS[path.suffix.lower()]
    options: dict[str, Any] = {"encoding": encoding}
    read = getattr(pyreadstat, f"read_{kind}")
    frame, about = read(path, dates_as_pandas_datetime=True, **options)
    labels = about.variable_value_labels
    declared = {}
    if kind == "sav":
        declared = read(path, metadataonly=True, user_missing=True, **options)[1].missing_ranges
    if kind == "sas7bdat" and (catalogue := path.with_suffix(".sas7bcat")).exists():
        formats = pyreadstat.read_sas7bcat(catalogue, **options)[1].value_labels
        labels = {name: formats.get(form, {}) for name, form in about.variable_to_label.items()}
    in_file = list(frame)
    frame = tidy(frame, columns)
    named = dict(zip(in_file, frame, strict=True))
    notes = []
    for name, by_code in ((named[name], by_code) for name, by_code in labels.items() if by_code):
        kept = {*marks.get("*", ()), *marks.get(cells.fold(name), ())}
        if _of_a_quantity(by_code):
            notes.append(f"{name}: only some of its values have labels, so its numbers are read")
        else:
            words = {code: word for code, word in by_code.items() if cells.text(code) not in kept}
            frame[name] = frame[name].astype(object).replace(words)
    single = {
        named[name]: [cells.text(span["lo"]) for span in ranges if span["lo"] == span["hi"]]
        for name, ranges in declared.items()
    }
    frame.attrs |= {"notes": notes, "marks": single}
    return frame


def _of_a_quantity(labels: Mapping[Any, str]) -> bool:
    """Whether value labels are those of a quantity: they name one value, such as "90 or older", or
    only the ends and middle of a scale. The header decides, so that no row changes how another is
    read."""
    numbers = sorted(code for code in labels if not isinstance(code, str))
    scale = [code for code in numbers if 0 <= code < _FIRST_CODE]
    return len(numbers) == 1 or (len(scale) in (2, 3) and scale[0] <= 1 < scale[1] - 2)
