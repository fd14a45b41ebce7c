"""What `cells` gives, many times faster: Arrow reads the plain numbers, and `cells` the rest.

Arrow is imported only for a column that it already holds, so an export's score.py runs without it.
"""

from contextlib import suppress

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells

_PLAIN = {".": r"^-?\d+(\.\d+)?$", ",": r"^-?\d+(,\d+)?$"}
_GAPS = "", "NA", "?", "."


def _is_text(column: pd.Series) -> bool:
    """Whether a column holds strings in Arrow's arrays, as pandas keeps them if it has Arrow."""
    return isinstance(column.dtype, pd.StringDtype) and column.dtype.storage == "pyarrow"


def part(column: pd.Series, rows: np.ndarray) -> pd.Series:
    """Take some cells without their index, which takes pandas longer than the cells do."""
    return pd.Series(column.array[rows], dtype=column.dtype, copy=False)


def numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """Read each cell as a finite number or as NaN, exactly as `cells.numbers` does."""
    if not _is_text(column):
        return cells.numbers(column, decimal)
    import pyarrow as pa
    import pyarrow.compute as pc

    texts = pa.array(column.array)
    with suppress(pa.ArrowInvalid):
        if decimal == ".":
            gaps = pc.is_in(texts, pa.array(_GAPS, pa.large_string()))
            nan = pa.scalar("nan", pa.large_string())
            castable = pc.if_else(gaps, nan, texts) if np.asarray(gaps).any() else texts
            castable[:20].cast(pa.float64())  # Arrow is slow to fail on a whole column
            values = np.asarray(castable.cast(pa.float64()))
            return np.where(np.isfinite(values), values, np.nan)
    plain = np.asarray(pc.match_substring_regex(texts, _PLAIN[decimal]).fill_null(False))
    if not plain.any():
        return cells.numbers(column, decimal)
    values = np.empty(len(column))
    values[plain] = pc.replace_substring(texts.filter(plain), ",", ".").cast(pa.float64())
    values[~plain] = cells.numbers(part(column, ~plain), decimal)
    return np.where(np.isfinite(values), values, np.nan)


def in_either_notation(column: pd.Series) -> np.ndarray:
    """Read each cell with a decimal point or, if it cannot have one, with a decimal comma."""
    values = numbers(column, ".")
    if (unread := np.isnan(values)).any():
        values[unread] = cells.numbers(part(column, unread), ",")
    return values


def lines(column: pd.Series) -> str:
    """Join the cells that are text, one to a line, so that one search covers them all."""
    if pd.api.types.is_numeric_dtype(column):
        return ""
    return "\n".join([cell for cell in np.asarray(column.array).tolist() if isinstance(cell, str)])


def has_breaks(column: pd.Series) -> np.ndarray:
    """Whether each cell of a column of strings has several lines."""
    if not _is_text(column):
        return column.str.contains("\n", regex=False, na=False).to_numpy(bool)
    import pyarrow as pa
    import pyarrow.compute as pc

    return np.asarray(pc.match_substring(pa.array(column.array), "\n"), bool)


def blank(column: pd.Series) -> np.ndarray:
    """Whether each cell is empty, or holds only white space."""
    if _is_text(column):
        import pyarrow as pa
        import pyarrow.compute as pc

        lengths = pc.binary_length(pc.utf8_trim_whitespace(pa.array(column.array)))
        return ~(np.asarray(lengths) > 0)
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    return (column.isna() | (column.astype(str).str.strip() == "")).to_numpy()
