"""R's data frames, in `.rds` and `.rda` files. The library rdata parses them, and runs no code."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.reading.headers import Names, names_target, tidy
from fl_dp.data.reading.value_labels import Codes, labelled
from fl_dp.errors import FlDpError

SUFFIXES = (".rds", ".rda", ".rdata")
Attributes = Mapping[str, Any]


class _Labelled(NamedTuple):
    """A column that the package haven took from a file of Stata, SPSS or SAS."""

    values: Any
    codes: Codes


class _DataFrame(NamedTuple):
    """One of a file's data frames, as its columns by name."""

    columns: Mapping[str, Any]


def read_r(
    path: Path,
    encoding: str | None,
    target: object,
    name: str | int | None,
    columns: Names,
    marks: Mapping[str, list[str]],
) -> pd.DataFrame:
    """Read the data frame of this `name`, or else the first one that has the target."""
    frames = _data_frames_in(path, encoding)
    others: list[str] = []
    if name is None:
        with_target = [key for key in frames if names_target(list(frames[key].columns), target)]
        name, *others = with_target or list(frames)[:1]
    elif name in range(len(frames)):
        name = list(frames)[int(name)]
    name = cells.find(name, list(frames), "dataset.sheet", "data frame")

    vectors, codes, nested = {}, [], []
    for title, column in frames[name].columns.items():
        values, of_column = column if isinstance(column, _Labelled) else (column, Codes({}))
        if (vector := _as_cells(values)) is None:
            nested.append(title)
        else:
            vectors[str(title)] = vector
            codes.append(of_column)
    frame = tidy(pd.DataFrame(vectors), columns)
    frame = labelled(frame, dict(zip(frame, codes, strict=True)), marks)
    if nested:
        frame.attrs["notes"].append(f"left out {', '.join(nested)}: a row has several values there")
    if others:
        frame.attrs["notes"].append(
            f"only the data frame {name!r} is read; dataset.sheet can name {', '.join(others)}"
        )
    return frame


def _data_frames_in(path: Path, encoding: str | None) -> dict[str, _DataFrame]:
    """Return a file's data frames by name. `encoding` is for the texts that do not state theirs."""
    import rdata

    constructors: dict[str | bytes, Callable[[Any, Attributes], Any]] = {
        "data.frame": lambda columns, _: _DataFrame(columns),
        "factor": _factor,
        "Date": lambda days, _: pd.to_datetime(_floats(days), unit="D"),
        "POSIXct": _times,
        "integer64": _long_integers,
        "haven_labelled": _with_labels,
    }
    with warnings.catch_warnings():
        # A class such as a tibble's is read as the class that it extends.
        warnings.filterwarnings("ignore", "Missing constructor")
        warnings.filterwarnings("error", "Exception while decoding")
        parsed = rdata.parser.parse_file(path, extension=path.suffix.lower())
        encoding = encoding or parsed.extra.encoding or "utf-8"
        try:
            content = rdata.conversion.convert(parsed, constructors, default_encoding=encoding)
        except UserWarning as warning:
            raise UnicodeError(str(warning)) from None
    objects = content if isinstance(content, dict) else {path.stem: content}
    frames = {str(key): item for key, item in objects.items() if isinstance(item, _DataFrame)}
    if not frames:
        raise FlDpError("it holds no data frame. In R, save as.data.frame() of the table.")
    return frames


def _floats(vector: Any) -> np.ndarray:
    """Return R's numbers with NaN for each NA, which among integers comes as a mask."""
    return np.ma.filled(np.ma.asarray(vector, float), np.nan)


def _factor(numbers: Any, attributes: Attributes) -> pd.Categorical:
    levels = np.array([None, *attributes["levels"].tolist()], object)  # R counts from 1
    return pd.Categorical(levels[np.nan_to_num(_floats(numbers)).astype(int)])


def _times(seconds: Any, attributes: Attributes) -> pd.DatetimeIndex:
    """Return the times on the clock of their own zone, or in UTC if they name none."""
    zone = str(attributes.get("tzone", [""])[0]) or "UTC"
    return pd.to_datetime(_floats(seconds), unit="s", utc=True).tz_convert(zone).tz_localize(None)


def _long_integers(vector: np.ndarray, _: Attributes) -> pd.arrays.IntegerArray:
    """Read a column of the package bit64, which keeps each integer's bits in a float."""
    values = np.asarray(vector, np.float64).view(np.int64)
    return pd.arrays.IntegerArray(values, values == np.iinfo(np.int64).min)


def _with_labels(values: Any, attributes: Attributes) -> _Labelled:
    missing = list(map(cells.text, attributes.get("na_values", np.empty(0)).tolist()))
    if "na_range" in attributes:
        missing.append(cells.range_mark(*attributes["na_range"].tolist()))
    column = pd.Series(values)
    labels = {}
    codes: Any = attributes.get("labels")
    if hasattr(codes, "to_series"):  # rdata names only numbers
        labels = {code: str(label) for label, code in codes.to_series().dropna().items()}
    return _Labelled(cells.cleared(column, cells.marked(column, missing)), Codes(labels, missing))


def _as_cells(vector: Any) -> pd.Series | None:
    """Return a column's cells, or None if it is a list, a table or a matrix of several columns."""
    if isinstance(vector, list | dict | _DataFrame):
        return None
    if vector.shape[1:] == (1,):  # as R's `scale` returns it
        vector = vector[:, 0]
    return pd.Series(vector) if vector.ndim == 1 else None
