"""Files of Stata, SPSS and SAS, with their value labels and declared missing values."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.reading.headers import Names, tidy
from fl_dp.data.reading.value_labels import Codes, Labels, labelled
from fl_dp.errors import FlDpError

FORMATS = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por"}
FORMATS |= {".sas7bdat": "sas7bdat", ".xpt": "xport"}
CATALOGUE = ".sas7bcat"  # the ending of a file of SAS's value labels
# SAS's own formats, which stand for no labels.
_PLAIN_FORMATS = re.compile(r"|\$(CHAR)?|[DEFZ]|BESTD?|(COMMA|DOLLAR|EURO)X?|NUMX|PERCENTN?")


def read_statistical(
    path: Path, encoding: str | None, columns: Names, marks: Mapping[str, list[str]]
) -> pd.DataFrame:
    """Read a file, and apply its header's codes as `labelled` does. Without an `encoding`, the file
    names its own."""
    import pyreadstat

    kind = FORMATS[path.suffix.lower()]
    options: dict[str, Any] = {}
    if encoding and kind != "por":  # a portable file has its own table of characters
        options["encoding"] = _as_iconv_spells(encoding)
    read = getattr(pyreadstat, f"read_{kind}")
    frame, about = read(path, dates_as_pandas_datetime=True, **options)
    labels = about.variable_value_labels
    ranges = {}
    unlabelled: list[str] = []
    if kind == "sav":
        ranges = read(path, metadataonly=True, user_missing=True, **options)[1].missing_ranges
    if kind in ("sas7bdat", "xport"):
        labels, unlabelled = _sas_labels(path, frame, about.original_variable_types, options)
    codes = [
        Codes(
            labels.get(name, {}),
            [cells.range_mark(span["lo"], span["hi"]) for span in ranges.get(name, ())],
        )
        for name in frame
    ]
    frame = tidy(frame, columns)
    frame = labelled(frame, dict(zip(frame, codes, strict=True)), marks)
    if unlabelled:
        frame.attrs["notes"].append(
            f"no labels were found for the SAS formats of {', '.join(unlabelled)}, so their codes "
            f"count as quantities; put formats{CATALOGUE} beside the file, or declare their "
            "dataset.categories"
        )
    return frame


def _as_iconv_spells(encoding: str) -> str:
    """Respell any of Python's names for an encoding, since ReadStat hands the name to iconv."""
    name = codecs.lookup(encoding).name.replace("_", "-")
    return name.replace("iso8859", "iso-8859").replace("mac-roman", "macintosh")


def _sas_labels(
    path: Path, frame: pd.DataFrame, formats: Mapping[str, str | None], options: Mapping[str, Any]
) -> tuple[dict[str, Labels], list[str]]:
    """Return each column's value labels, and the columns of numbers whose format is not SAS's own
    and has none."""
    names = {column: _format_name(formats.get(column) or "") for column in frame}
    custom = {column: name for column, name in names.items() if not _PLAIN_FORMATS.fullmatch(name)}
    catalogue = _catalogue_beside(path, options) if custom else {}
    labels = {column: catalogue[name] for column, name in custom.items() if name in catalogue}
    numbers = [column for column in custom if pd.api.types.is_numeric_dtype(frame[column])]
    return labels, [column for column in numbers if column not in labels]


def _format_name(written: str) -> str:
    """Take the width off a format such as `yesno3.`. A name never ends in a digit."""
    return written.upper().rstrip("0123456789.")


def _catalogue_beside(path: Path, options: Mapping[str, Any]) -> dict[str, Labels]:
    """Return the labels of each format in the catalogue of the file's own name, or else in the one
    that SAS writes by default."""
    import pyreadstat

    beside = {file.name.lower(): file for file in path.parent.iterdir()}
    catalogue = beside.get(f"{path.stem.lower()}{CATALOGUE}") or beside.get(f"formats{CATALOGUE}")
    if catalogue is None:
        return {}
    try:
        formats = pyreadstat.read_sas7bcat(catalogue, **options)[1].value_labels
    except pyreadstat.ReadstatError as error:
        raise FlDpError(
            f"its labels, in {catalogue.name}, cannot be read ({error}). Move that file away to "
            "read the codes, and declare their dataset.categories."
        ) from error
    return {_format_name(name): labels for name, labels in formats.items()}
