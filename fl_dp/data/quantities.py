"""A target that is a number: a quantity, or a time with whether its event was seen."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Number
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Estimate, Schema, fit_encoding
from fl_dp.data.labels import Outcome
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, require

MANY = 20  # more distinct numbers than this are seldom classes
_READABLE = 0.8
_SEEN = {"1", "true", "yes", "y", "dead", "died", "death", "deceased", "event"}
_CENSORED = {"0", "false", "no", "n", "alive", "living", "censored"}


def distinct_numbers(column: pd.Series) -> pd.Series:
    """How often each number occurs, in their order. It is empty unless most cells are numbers."""
    values = pd.Series(cells.any_numbers(column)[cells.filled(column)])
    plain = not isinstance(column.dtype, pd.CategoricalDtype) and values.notna().mean() >= _READABLE
    return (values if plain else values[:0]).value_counts().sort_index()


def looks_like_codes(counts: pd.Series) -> bool:
    """Whether numbers run through 0 or 1, 2, 3 and so on, with counts that follow no curve."""
    values = counts.index.to_numpy()
    if values[0] not in (0, 1) or (np.diff(values) != 1).any():
        return False
    return counts.nunique() == 1 or not counts.autocorr() > 0.5


def read_quantity(column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
    """One stratum. `Source.load` adds the values, once the schema has given their notation."""
    advice = "it does not hold numbers, which this dataset.task needs."
    require(len(distinct_numbers(column)) > 1, "dataset.target", column.name, advice)
    return Outcome(("all",), np.zeros(len(column), np.int64))


def read_events(column: pd.Series, named: Sequence[object], notes: list[str]) -> Outcome:
    """Whether each row's event was seen, as the strata; -1 where that is missing."""
    spelt = cells.each(column, cells.name)
    values = sorted(set(spelt) - {""})
    seen = {cells.find(each, values, "dataset.positive", "event") for each in named} or _SEEN
    if odd := [each for each in values if not named and each not in _SEEN | _CENSORED]:
        raise FlDpError(
            f"dataset.event: {column.name} holds {odd[0]!r}, and not only 1 and 0, or yes and no. "
            "Give the value that means the event as dataset.positive. Any other is censoring."
        )
    labels = np.where(spelt == "", -1, np.isin(spelt, list(seen)))
    require((labels == 1).any(), "dataset.event", column.name, "no row has the event.")
    if unknown := np.count_nonzero(labels < 0):
        notes.append(f"left out {unknown:,} row(s) with no {column.name}")
    return Outcome(("censored", "event"), labels)


def known_events(column: pd.Series, named: Sequence[object]) -> np.ndarray:
    """As the labels of `read_events`, but no cell is refused. One that is not understood is -1."""
    spelt = cells.each(column, cells.name)
    seen = np.isin(spelt, list(map(cells.name, named)) or list(_SEEN))
    return np.where(seen | (spelt != "" if named else np.isin(spelt, list(_CENSORED))), seen, -1)


def as_number(known: Declarations, target: str) -> Declarations:
    """The declarations, under which the target is a number whatever its name."""
    advice = "a quantity or a time has dataset.bounds, and no categories."
    require(target not in known.categories, "dataset.categories", target, advice)
    return replace(known, readers={**known.readers, target: "number"})


def scale_of(
    held_out: pd.Series,
    units: np.ndarray,
    known: Declarations,
    schema: Schema,
    estimate: Estimate | None,
) -> Number:
    """The target's notation, range and scale, which come from the schema as a feature's do."""
    name = str(held_out.name)
    own = estimate and Estimate({name: estimate.features[name]}, {})
    if not own or own.features[name]:
        found = fit_encoding(held_out.to_frame(), units, known, schema, own, [])[0].features[0]
        if isinstance(found, Number) and found.reader == "number":
            return found
    raise FlDpError(
        f"{name}: the held-out rows are too few to find its range under DP. Declare what is "
        f"publicly known, as in 'dataset.bounds.{name}=[LOW,HIGH]'."
    )


def with_values(
    outcome: Outcome, column: pd.Series, scale: Number, timed: bool, notes: list[str]
) -> Outcome:
    """Each row's number and, for a time, its event. A row whose cell is no number is left out."""
    values = scale.read(column)
    if len(odd := column[np.isnan(values) & (outcome.labels >= 0)]):
        example = cells.text(odd.iloc[0])
        notes.append(f"left out {len(odd):,} row(s) whose {column.name} is no number: {example!r}")
    if timed and (values < 0).any():
        raise FlDpError(
            f"dataset.target: {column.name} has the time {np.nanmin(values):g}, which is negative. "
            "If that marks a missing one, list it in dataset.missing."
        )
    labels = np.where(np.isnan(values), -1, outcome.labels)
    parts = [np.nan_to_num(values), labels == 1] if timed else [np.nan_to_num(values)]
    return Outcome(outcome.classes, labels, np.column_stack(parts))
