"""Find a table's protected groups: from its rows in a study, and from names alone in a release."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from fl_dp.data.bands import band_names, in_bands
from fl_dp.data.groups import MISSING, Groups, combinations_in, group_name
from fl_dp.data.names import distinct_names, natural, too_few, usual_spellings
from fl_dp.data.quantities import distinct_numbers
from fl_dp.data.reading import cells, meanings
from fl_dp.data.settings import listed
from fl_dp.data.stages import Prepared
from fl_dp.errors import FlDpError

MOST_GROUPS = 200
_MOST_VALUES = 12  # of a protected number, for them to be groups as they stand

Bands = dict[str, tuple[float, ...]]  # the cuts of each banded column
Names = Mapping[str, Sequence[object]]  # the declared or estimated values of some columns


def declared_bands(cuts: Bands | None, protected: list[str]) -> Bands:
    """Return `dataset.bands` under the protected columns' own names."""
    return {
        cells.find(name, protected, "dataset.bands", "protected column"): column_cuts
        for name, column_cuts in (cuts or {}).items()
    }


def find_bands(table: Prepared, held_out: np.ndarray) -> Bands:
    """Return the declared cuts, and for other protected numbers the held-out rows' quartiles."""
    bands = declared_bands(table.schema.bands, table.roles.protected)
    for name in table.roles.protected:
        settled = name in bands or name in table.categories or meanings.names_a_code(name)
        if settled or len(distinct_numbers(table.frame[name])) <= _MOST_VALUES:
            continue
        example = f"'dataset.bands.{name}=[CUT,CUT,...]'"
        if table.sealed:
            raise FlDpError(
                f"dataset.protected: {name} is a number. Declare where its bands change, as in "
                f"{example}, or its dataset.categories if it holds codes."
            )
        values = cells.any_numbers(table.frame[name])[held_out]
        quartiles = np.nanquantile(values, [0.25, 0.5, 0.75])
        digits = -int(np.floor(np.log10(np.ptp(quartiles) / 2 or 1)))
        bands[name] = tuple(np.unique(quartiles.round(digits)).tolist())
        table.notes.append(f"{name} is banded at its quartiles; for other bands, set {example}")
    return bands


def find_groups(table: Prepared, held_out: np.ndarray, names: Names, bands: Bands) -> Groups:
    """Find the groups, and which of them is privileged."""
    if not table.roles.protected:
        return Groups()
    names = {**names, **{name: band_names(cuts) for name, cuts in bands.items()}}
    if table.sealed:
        return _from_names(table, names, bands)
    return _from_rows(table, held_out, names, bands)


def _from_names(table: Prepared, names: Names, bands: Bands) -> Groups:
    """Make a group of every combination of the names. No row can add, respell or move one.

    Unless the settings name the privileged group, each column's first name makes it.
    """
    columns = table.roles.protected
    values = [[name or MISSING for name in distinct_names(names[column])] for column in columns]
    for column, column_values in zip(columns, values, strict=True):
        if not column_values:
            raise too_few(column, "groups")
    if (count := math.prod(map(len, values))) > MOST_GROUPS:
        raise FlDpError(
            f"dataset.protected makes {count:,} groups, and the limit is {MOST_GROUPS}."
        )
    in_order = [sorted(column_values, key=natural) for column_values in values]
    group_names = [group_name(parts) for parts in product(*in_order)]
    parts = listed(table.settings.privileged) or [first for first, *_ in values]
    wanted = group_name(list(map(cells.text, parts)))
    privileged = cells.find(wanted, group_names, "dataset.privileged", "known group named")
    groups = Groups(columns, group_names, bands, group_names.index(privileged))
    if pooled := np.count_nonzero(groups.read(table.frame) < 0):
        table.notes.append(
            f"{pooled:,} row(s) of rare or undeclared groups are pooled: they train, but no "
            "fairness metric or threshold is theirs"
        )
    return groups


def _from_rows(table: Prepared, held_out: np.ndarray, names: Names, bands: Bands) -> Groups:
    """Make a group of each combination that a held-out row has. Unless the settings name the
    privileged group, it is the largest."""
    columns, notes = table.roles.protected, table.notes
    banded = in_bands(table.frame[columns], bands)
    spelling = [_value_names(banded[column], names.get(column, ()), notes) for column in columns]
    codes, combinations = combinations_in(banded)
    values_of = {
        texts: tuple(name_of[text] for name_of, text in zip(spelling, texts, strict=True))
        for texts in combinations
    }
    sizes = dict.fromkeys(values_of.values(), 0)
    held_out_rows = np.bincount(codes[held_out], minlength=len(combinations))
    for texts, rows in zip(combinations, held_out_rows.tolist(), strict=True):
        sizes[values_of[texts]] += rows
    scored = [values for values, size in sizes.items() if size]
    if len(scored) > MOST_GROUPS:
        raise FlDpError(
            f"dataset.protected makes {len(sizes):,} groups, and the limit is {MOST_GROUPS}. "
            "Name fewer columns, or band their values."
        )
    if unseen := [group_name(values) for values, size in sizes.items() if not size]:
        notes.append(f"{len(unseen)} group(s), such as {unseen[0]!r}, have no held-out row")
    scored.sort(key=lambda values: list(map(natural, values)))
    group_names = list(map(group_name, scored))
    wanted = group_name(list(map(cells.text, listed(table.settings.privileged))))
    wanted = wanted or group_name(max(scored, key=sizes.__getitem__))
    what = "group among the held-out rows named"
    privileged = group_names.index(cells.find(wanted, group_names, "dataset.privileged", what))
    index_of = {values: index for index, values in enumerate(scored)}
    indices = {texts: index_of.get(values, -1) for texts, values in values_of.items()}
    return Groups(columns, group_names, bands, privileged, indices)


def _value_names(column: pd.Series, declared: Sequence[object], notes: list[str]) -> dict[str, str]:
    """Map each text of a column to its part of a group's name. Marks such as ? and NA are missing,
    unless they are declared."""
    usual = usual_spellings(column, notes, declared)
    kept = {"", *map(cells.text, declared)}
    marks = sorted({name for name in usual.values() if not cells.name(name)} - kept)
    if marks:
        notes.append(
            f"{column.name}: {', '.join(map(repr, marks))} read as {MISSING}; dataset.categories "
            "would keep a group of that name"
        )
    return {text: MISSING if name in ("", *marks) else name for text, name in usual.items()}
