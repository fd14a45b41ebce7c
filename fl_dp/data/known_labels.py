"""Classes and groups from a list of names, which the user declared or a noisy count found.

No row can add a name, respell one or change their order, so all of it may be handed over.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.data.labels import MISSING, MOST_GROUPS, Outcome, group_name, groups_of, natural
from fl_dp.data.outcomes import affirmative_class, good_class
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError


def _distinct(names: Sequence[object]) -> list[str]:
    """Of the spellings of one value, the first in the alphabet stands for all."""
    spelt = [cells.text(name) for name in names]
    first = {cells.fold(name): name for name in sorted(spelt, reverse=True)}
    return list(dict.fromkeys(first[cells.fold(name)] for name in spelt))


def _too_few(column: object, what: str) -> FlDpError:
    return FlDpError(
        f"{column}: too few held-out rows share its values to find the {what} under DP. Declare "
        f"them, as in 'dataset.categories.{column}=[VALUE,VALUE]'."
    )


def known_classes(
    column: pd.Series, names: Sequence[object], positive: Sequence[object], notes: list[str]
) -> Outcome:
    """A row of any other class gets the label -1. Several positive values make one class."""
    values = sorted(_distinct([name for name in names if cells.name(name)]), key=natural)
    named = {cells.find(each, values, "dataset.positive", "class") for each in positive}
    chosen = " or ".join(sorted(named, key=natural))
    class_of = {cells.fold(value): chosen if value in named else value for value in values}
    classes = sorted(set(class_of.values()), key=natural)
    if len(classes) < 2:
        raise _too_few(column.name, "classes")
    if not chosen and len(classes) == 2:
        chosen = good_class(classes) or affirmative_class(classes) or classes[-1]
    if chosen:
        classes.remove(chosen)
        classes.insert(POSITIVE, chosen)
    index = {value: classes.index(name) for value, name in class_of.items()}
    labels = cells.each(column, lambda cell: index.get(cells.fold(cell), -1), int)
    if len(others := column[(labels < 0) & (cells.each(column, cells.name) != "")]):
        notes.append(
            f"left out {len(others):,} row(s) whose {column.name}, such as "
            f"{cells.text(others.iloc[0])!r}, is no known class; dataset.categories can name it"
        )
    return Outcome(tuple(classes), labels)


def known_groups(
    columns: Sequence[pd.Series],
    names: Sequence[Sequence[object]],
    privileged: Sequence[object],
    notes: list[str],
) -> tuple[tuple[str, ...], int, np.ndarray]:
    """Like `read_groups`. Unless one is named, each column's first name makes the privileged group.
    The rows of any other group are pooled, with the index -1."""
    values = [[name or MISSING for name in _distinct(own)] for own in names]
    for column, own in zip(columns, values, strict=True):
        if not own:
            raise _too_few(column.name, "groups")
    if (count := np.prod([len(own) for own in values])) > MOST_GROUPS:
        raise FlDpError(
            f"dataset.protected makes {count:,} groups, and the limit is {MOST_GROUPS}."
        )
    groups = [group_name(parts) for parts in product(*(sorted(own, key=natural) for own in values))]
    wanted = group_name([cells.text(each) for each in privileged or (own[0] for own in values)])
    chosen = cells.find(wanted, groups, "dataset.privileged", "known group named")
    indices = groups_of(columns, groups)
    if pooled := np.count_nonzero(indices < 0):
        notes.append(
            f"{pooled:,} row(s) of rare or undeclared groups are pooled: they train, but no "
            "fairness metric or threshold is theirs"
        )
    return tuple(groups), groups.index(chosen), indices
