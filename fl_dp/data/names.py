"""The names of classes, groups and clients: which spelling stands for a value, and their order."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError

_MOST_NOTES = 5  # about the spellings of one column


def text_counts(column: pd.Series) -> Counter[str]:
    """Count the rows that have each text."""
    codes, values = cells.distinct(column)
    counts: Counter[str] = Counter()
    for value, rows in zip(values, np.bincount(codes).tolist(), strict=True):
        counts[cells.text(value)] += rows
    return counts


def usual_spellings(
    column: pd.Series, notes: list[str], exact: Collection[object] = ()
) -> dict[str, str]:
    """Map each text of a column to the commonest spelling of its value, or to itself if `exact` has
    it. This depends on all the rows, so a release's classes and groups never use it."""
    counts = text_counts(column)
    kept = set(map(cells.text, exact))
    commonest: dict[str, str] = {}
    usual = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        first = commonest.setdefault(cells.fold(text), text)
        usual[text] = text if text in kept else first
    merged = [text for text in usual if usual[text] != text][:_MOST_NOTES]
    notes += [f"{column.name}: {text!r} is read as {usual[text]!r}" for text in merged]
    return usual


def spellings(column: pd.Series, notes: list[str]) -> pd.Series:
    """Return each cell in the commonest spelling of its value."""
    usual = usual_spellings(column, notes)
    return pd.Series(cells.each(column, lambda cell: usual[cells.text(cell)]), dtype=object)


def distinct_names(names: Sequence[object]) -> list[str]:
    """Keep one name for each value, in their order. The first spelling in the alphabet stands for
    all, so that no count of rows decides."""
    texts = [cells.text(name) for name in names]
    first = {cells.fold(text): text for text in sorted(texts, reverse=True)}
    return list(dict.fromkeys(first[cells.fold(text)] for text in texts))


def natural(name: str) -> tuple[float, str, str]:
    """Return a key that sorts numbers in their order, and then words in theirs."""
    return np.nan_to_num(cells.number(name), nan=np.inf), cells.fold(name), name


def too_few(column: object, what: str) -> FlDpError:
    """Return the error for a column whose classes or groups the noisy counts did not show."""
    return FlDpError(
        f"{column}: too few rows share its values to find the {what} under DP. Declare "
        f"them, as in 'dataset.categories.{column}=[VALUE,VALUE]'."
    )


def first_few(items: Sequence[str], most: int = 12) -> str:
    """List some items, and say how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
