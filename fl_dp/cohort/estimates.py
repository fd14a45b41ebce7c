"""From a cohort's noisy counts to its table and its curves. Nothing here reads a row.

Every table counts each row once, so together they give each group's size, and each is then fitted
to that size by generalised least squares. An interval is the middle 95% of what a statistic becomes
when noise of the known size is added again. For a count or a ratio of sums, that is exact, as in
Fieller's interval. It covers the noise, and not the chance in who joined the cohort.

The arrays are (1 + draws, groups, ...). The first of each has no further noise.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.cohort.counts import MOMENT_WEIGHT
from fl_dp.cohort.layout import ALL, MISSING, Counted, Exits, Layout, Levels, Quantity
from fl_dp.data.events import CENSORED, COMPETING, EVENT
from fl_dp.gate.query import Answers

_ESTIMATE = "value", "ci_low", "ci_high"
TABLE_COLUMNS = "column", "level", "group", "statistic", *_ESTIMATE
CURVE_COLUMNS = "group", "time", "statistic", *_ESTIMATE
QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}

_DRAWS = 2000
_CLEAR = 4.0  # how many of its noise's standard deviations a denominator must be above zero


class Description(NamedTuple):
    """What is released about a cohort. A statistic that the noise hides has NaN for a value."""

    table: pd.DataFrame
    curves: pd.DataFrame  # empty unless the target is a time
    time: str  # the name of that column
    ticks: list[float]  # the times at which a figure shows the numbers at risk
    grouped_by: str  # the exposure's column, "site", or ""
    bounds: dict[str, tuple[float, float]]  # within which each column's numbers were held

    def to_json(self) -> dict[str, Any]:
        """Describe it in plain values."""
        frames = {"table": self.table, "curves": self.curves}
        return self._asdict() | {
            name: frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
            for name, frame in frames.items()
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Description":
        """Rebuild it from what `to_json` gave."""
        table = _frame(stored["table"], TABLE_COLUMNS)
        return cls(**stored | {"table": table, "curves": _frame(stored["curves"], CURVE_COLUMNS)})


def estimate(layout: Layout, answers: Sequence[Answers], sites: Sequence[str]) -> Description:
    """Work out the description from the answers to the layout's queries."""
    counts = _Counts(layout, answers)
    exposure, groups, grouped_by = layout.exposure, [ALL], ""
    if layout.by == "site":
        groups, grouped_by = [ALL, *sites], "site"
    elif exposure:  # rows without an exposure count only among all
        groups, grouped_by = [ALL, *exposure.names[:-1]], exposure.column

    def lines(label: tuple[str, str], statistics: dict[str, np.ndarray]) -> Iterator[tuple]:
        for place, group in enumerate(groups):
            for name, by_group in statistics.items():
                if place < len(by_group):
                    yield *label, group, name, *by_group[place]

    sizes = counts.sizes
    table = list(lines(("", ""), {"count": _interval(sizes)}))
    for place, level in enumerate(exposure.names if exposure else (), 1):
        table += lines((grouped_by, level), _count_and_share(sizes[:, [place]], sizes[:, :1]))
    bounds = {}
    for counted in layout.columns:
        cells, moments = counts.of(counted)
        if isinstance(counted, Levels):
            for place, level in enumerate(counted.names):
                table += lines((counted.column, level), _count_and_share(cells[..., place], sizes))
        else:
            number = counted.number
            bounds[number.column] = number.low, number.high
            table += lines((number.column, ""), _of_numbers(counted, cells[..., :-1], moments))
            table += lines((number.column, MISSING), _count_and_share(cells[..., -1], sizes))

    curves, ticks = [], []
    if exits := layout.exits:
        entries = counts.of(layout.entries)[0] if layout.entries else None
        ticks = layout.ticks.tolist()
        for name, by_group in _curves(exits, counts.of(exits)[0], entries).items():
            for group, by_time in zip(groups, by_group, strict=False):
                points = zip(exits.times, by_time, strict=True)
                curves += [(group, time, name, *point) for time, point in points]
    frames = _frame(table, TABLE_COLUMNS), _frame(curves, CURVE_COLUMNS)
    return Description(*frames, layout.target, ticks, grouped_by, bounds)


class _Counts:
    """Each table's counts with the draws of further noise. The first group is all the others."""

    def __init__(self, layout: Layout, answers: Sequence[Answers]) -> None:
        self._layout, self._answers = layout, answers
        weighted, precision = np.zeros(()), 0.0
        for place in range(len(answers)):
            cells, _, with_total = self._solved(place)
            weighted = weighted + cells.sum(axis=-1) / with_total.sum()
            precision += 1 / with_total.sum()
        self._sizes = weighted / precision
        self.sizes = _with_all(self._sizes)

    def of(self, counted: Counted) -> tuple[np.ndarray, np.ndarray]:
        """Return a table's counts, which add up to the sizes, and any sums of its moments."""
        place = next(place for place, each in enumerate(self._layout.tables) if each is counted)
        cells, moments, with_total = self._solved(place)
        lacking = self._sizes - cells.sum(axis=-1)
        fitted = cells + lacking[..., None] * with_total / with_total.sum()
        return _with_all(fitted), _with_all(moments)

    def _solved(self, place: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a table's own counts and moments, and each count's covariance with their total.

        Its draws are the same at every call, so that they need not all be kept.
        """
        answers, codes = self._answers[place], self._layout.queries[place].codes
        sums, std = answers.total, answers.pooled_noise
        if self._layout.by == "site":
            sums, std = answers.values[:, 0], answers.noise[0]
        noise = np.random.default_rng(place).normal(0, std, (1 + _DRAWS, *sums.shape))
        noise[0] = 0
        of_cells, of_moments = np.split(sums + noise, [len(codes)], axis=-1)
        inverse = np.linalg.inv(codes)
        with_total = std**2 * inverse.T @ inverse.sum(axis=1)
        return of_cells @ inverse, of_moments / MOMENT_WEIGHT, with_total


def _with_all(by_group: np.ndarray) -> np.ndarray:
    return np.concatenate([by_group.sum(axis=1, keepdims=True), by_group], axis=1)


def _frame(lines: Sequence[Sequence[object]], columns: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(lines, columns=list(columns)).astype(dict.fromkeys(_ESTIMATE, float))


def _interval(draws: np.ndarray, low: float = 0.0, high: float = np.inf) -> np.ndarray:
    """Return the value and its interval's ends along a last axis, all held within limits."""
    ends = np.quantile(draws[1:], [0.025, 0.975], axis=0)
    return np.stack([draws[0], *ends], axis=-1).clip(low, high)


def _as_denominator(counts: np.ndarray) -> np.ndarray:
    """Return counts with NaN in place of those that the noise could hide."""
    is_clear = counts[0] > _CLEAR * counts[1:].std(axis=0)
    return np.where(is_clear, counts.clip(min=1e-9), np.nan)


def _count_and_share(counts: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
    return {"count": _interval(counts), "share": _interval(counts / _as_denominator(sizes), high=1)}


def _of_numbers(quantity: Quantity, bins: np.ndarray, moments: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mean, standard deviation and quartiles of the rows that have a number."""
    low, high = quantity.number.low, quantity.number.high
    present, half = _as_denominator(bins.sum(axis=-1)), (high - low) / 2
    mean, square = moments[..., 0] / present, (moments[..., 1] / present + 1) / 2
    # Squaring a noisy mean adds that noise's variance. The draws have it twice, and the value once.
    excess = mean[1:].var(axis=0)
    variance = square - mean**2 + 2 * excess
    variance[0] -= excess
    statistics = {
        "mean": _interval(low + half * (1 + mean), low, high),
        "sd": half * np.sqrt(_interval(variance, high=1)),
    }
    below = _interval(bins.cumsum(axis=-1)[..., :-1] / present[..., None], high=1)
    for name, share in QUARTILES.items():
        statistics[name] = np.array([_quantile(quantity.edges, each, share) for each in below])
    return statistics


def _quantile(edges: np.ndarray, below: np.ndarray, share: float) -> tuple[float, float, float]:
    """Return a quantile with its interval, from the share of rows up to each inner edge.

    The interval takes in every bin in which the quantile could lie, so it covers the binning too.
    """
    if np.isnan(below).any():
        return np.nan, np.nan, np.nan
    value, least, most = (np.r_[0, each, 1] for each in below.T)
    low = edges[np.flatnonzero(most >= share)[0] - 1]
    high = edges[np.flatnonzero(least < share)[-1] + 1]
    return float(np.clip(np.interp(share, _rising(value), edges), low, high)), low, high


def _rising(values: np.ndarray) -> np.ndarray:
    """Return a curve that never falls, midway between the nearest such above and below."""
    return (np.maximum.accumulate(values) + np.minimum.accumulate(values[::-1])[::-1]) / 2


def _curves(exits: Exits, cells: np.ndarray, entries: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the numbers at risk, and survival or each cause's incidence, as (groups, times, 3).

    These are the Kaplan–Meier and Aalen–Johansen estimates for grouped times: a row that enters or
    is censored within an interval is at risk for half of it. A curve ends where the noise could
    hide the number at risk.
    """
    ended = cells[..., :-2].reshape(*cells.shape[:2], exits.endings, -1)
    if entries is None:
        entered = cells[..., :-1].sum(axis=-1, keepdims=True) * np.ones(len(exits.times))
    else:
        entered = entries[..., :-1].cumsum(axis=-1)
    at_risk = entered - _from_zero(ended.sum(axis=2).cumsum(axis=-1))
    exposed = at_risk[..., :-1] + (np.diff(entered) - ended[:, :, CENSORED]) / 2
    hazards = ended[:, :, EVENT:] / _as_denominator(exposed)[:, :, None]
    any_event = _from_zero(1 - np.cumprod(1 - hazards.sum(axis=2), axis=-1))
    incidences = _from_zero((hazards * (1 - any_event[:, :, None, :-1])).cumsum(axis=-1))

    event, *competing = (_band(incidences[:, :, cause]) for cause in range(exits.endings - 1))
    if exits.endings > COMPETING:
        curves = {"incidence": event, "competing_incidence": competing[0]}
    else:
        curves = {"survival": 1 - event[..., [0, 2, 1]]}
    return curves | {"at_risk": _interval(at_risk)}


def _from_zero(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(values[..., :1]), values], axis=-1)


def _band(incidence: np.ndarray) -> np.ndarray:
    """Return each group's incidence, made to rise, within its pointwise band."""
    band = _interval(incidence, high=1)
    for value, low, high in band.transpose(0, 2, 1):
        known = ~np.isnan(value)
        value[known] = _rising(value[known])
        np.minimum(low, value, out=low)
        np.maximum(high, value, out=high)
    return band
