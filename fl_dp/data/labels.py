"""Classes and protected groups: from cells to names and indices."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.data.outcomes import affirmative_class, good_class
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, require

MOST_CLASSES = 1000
MOST_GROUPS = 200
_AND, MISSING = " and ", "(missing)"


class Outcome(NamedTuple):
    """A target's column, as a task reads it."""

    classes: tuple[str, ...]
    labels: np.ndarray  # each row's index into `classes`
    values: np.ndarray | None = None  # (rows, columns), if the loss needs more than that

    def rows(self, rows: np.ndarray) -> "Outcome":
        values = None if self.values is None else self.values[rows]
        return Outcome(self.classes, self.labels[rows], values)

    def among(self, labelled: np.ndarray) -> "Outcome":
        """For a whole table, of which these are the labelled rows. The others get the label -1."""
        spread = self.rows((labelled.cumsum() - 1).clip(min=0))
        return spread._replace(labels=np.where(labelled, spread.labels, -1))


def spellings(column: pd.Series, notes: list[str], exact: Collection[object] = ()) -> pd.Series:
    """Each cell in the commonest spelling of its value. Spellings in `exact` stay as they are."""
    spelt = pd.Series(cells.each(column, cells.text), dtype=object)
    kept = {cells.text(value) for value in exact}
    usual: dict[str, str] = {}
    merged = {}
    for spelling in (
        spelt.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    ):
        first = usual.setdefault(cells.fold(spelling), spelling)
        if first != spelling and spelling not in kept:
            merged[spelling] = first
    notes += [f"{column.name}: {odd!r} is read as {merged[odd]!r}" for odd in list(merged)[:5]]
    return spelt.map(lambda spelling: merged.get(spelling, spelling)) if merged else spelt


def read_classes(column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
    """The positive class gets index 1. Several positive values make one class."""
    target, distinct = column.name, column.nunique()
    advice = (
        f"it has {distinct:,} values in {len(column):,} rows, as an identifier or a measurement "
        f"does. Name a column of at most {MOST_CLASSES:,} classes, or set dataset.task=regression."
    )
    require(
        distinct <= min(MOST_CLASSES, max(len(column) / 2, 2)), "dataset.target", target, advice
    )
    spelt = spellings(column, notes)
    values = sorted(spelt.unique(), key=natural)
    named = list(
        dict.fromkeys(cells.find(each, values, "dataset.positive", "class") for each in positive)
    )
    chosen = " or ".join(sorted(named, key=natural))
    spelt = spelt.mask(spelt.isin(named), chosen)
    counts = spelt.value_counts()
    classes = sorted(counts.index, key=natural)
    advice = f"it has one class only, {classes[0]!r}; at least two are needed."
    require(len(classes) > 1, "dataset.target", target, advice)
    advice = f"the class {counts.idxmin()!r} has one row only; correct or remove that row."
    if len(classes) > 2 and not np.isnan([cells.number(each) for each in classes]).any():
        advice += " If the target is a quantity, set dataset.task=regression instead."
    require(counts.min() > 1, "dataset.target", target, advice)
    if not chosen and len(classes) == 2:
        chosen = (
            good_class(classes) or affirmative_class(classes) or min(classes[::-1], key=counts.get)
        )
    if chosen:
        classes.remove(chosen)
        classes.insert(POSITIVE, chosen)
    return Outcome(tuple(classes), pd.Index(classes).get_indexer(spelt))


def require_known_labels(column: pd.Series, in_test_file: np.ndarray) -> None:
    held_out, known = (
        set(cells.each(column[rows], cells.fold)) for rows in (in_test_file, ~in_test_file)
    )
    if known and (odd := sorted(held_out - known)):
        raise FlDpError(
            f"dataset.test_path has the label {odd[0]!r}, which dataset.path lacks. Its own are "
            f"{', '.join(sorted(known)[:6])}."
        )


def with_marks_as_missing(
    spelt: pd.Series, name: str, exact: Collection[object], notes: list[str]
) -> pd.Series:
    """Marks such as ? and NA are no group, unless they are declared."""
    kept = {"", *map(cells.text, exact)}
    if marks := sorted(
        value for value in spelt.unique() if not cells.name(value) and value not in kept
    ):
        notes.append(
            f"{name}: {', '.join(map(repr, marks))} read as {MISSING}; dataset.categories would "
            "keep a group of that name"
        )
    return spelt.mask(spelt.isin(marks), "")


def read_groups(
    columns: Sequence[pd.Series],
    held_out: np.ndarray,
    privileged: Sequence[object],
    notes: list[str],
) -> tuple[tuple[str, ...], int, np.ndarray]:
    """The groups that held-out rows have, the privileged one's index, and each row's index."""
    frame = pd.concat([column.replace("", MISSING) for column in columns], axis=1)
    frame = frame.set_axis(range(len(columns)), axis=1)
    codes = frame.groupby(list(frame), sort=False).ngroup().to_numpy()
    values = list(frame.drop_duplicates().itertuples(index=False, name=None))  # in codes' order
    sizes = np.bincount(codes[held_out], minlength=len(values))
    if np.count_nonzero(sizes) > MOST_GROUPS:
        raise FlDpError(
            f"dataset.protected makes {len(values):,} groups, and the limit is {MOST_GROUPS}. "
            "Name fewer columns, or band their values."
        )
    known = sorted(np.flatnonzero(sizes), key=lambda code: list(map(natural, values[code])))
    indices = pd.Index(known).get_indexer(codes)
    if unseen := [group_name(values[code]) for code in np.flatnonzero(sizes == 0)]:
        notes.append(f"{len(unseen)} group(s), such as {unseen[0]!r}, have no held-out row")
    names = [group_name(values[code]) for code in known]
    wanted = group_name(list(map(cells.text, privileged))) or names[np.argmax(sizes[known])]
    chosen = cells.find(wanted, names, "dataset.privileged", "group among the held-out rows named")
    return tuple(names), names.index(chosen), indices


def groups_of(columns: Sequence[pd.Series], names: Sequence[str]) -> np.ndarray:
    """Each row's index among groups that `read_groups` named; -1 for any other."""
    words = {part for name in names for part in name.split(_AND)}

    def spelling(cell: object) -> str:
        return cells.text(cell) if cells.name(cell) or cells.text(cell) in words else MISSING

    spelt = [cells.each(column, spelling) for column in columns]
    exact = {name: index for index, name in enumerate(names)}
    folded = {cells.fold(name): index for name, index in exact.items()}

    def index_of(name: str) -> int:
        return exact.get(name, folded.get(cells.fold(name), -1))

    joined = pd.Series([group_name(parts) for parts in zip(*spelt, strict=True)], dtype=object)
    return joined.map({name: index_of(name) for name in set(joined)}).to_numpy(np.int64)


def group_name(parts: Sequence[str]) -> str:
    """An intersection's name. A part that could be mistaken for two is quoted."""
    if len(parts) == 1:
        return parts[0]
    return _AND.join(
        json.dumps(part, ensure_ascii=False) if _AND in f" {part} " or '"' in part else part
        for part in parts
    )


def natural(value: str) -> tuple[float, str, str]:
    """Numbers in their order, then words in theirs."""
    return np.nan_to_num(cells.number(value), nan=np.inf), cells.fold(value), value
