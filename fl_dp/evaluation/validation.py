"""The AUC and the calibration of predicted risks, with intervals, from three noisy histograms.

Every bin of events adds noise to an AUC, so there should be few, and none should be empty. The
first two histograms therefore ignore the outcomes, and find where the risks lie: on a fixed *grid*,
and then in narrow *cells*. The third takes most of the budget, and counts the rows with and without
the event in a few *bins*, each a run of cells. All edges are log-odds. A histogram's edges follow
from the noisy ones before it, so choosing them costs nothing.

Wide bins alone would lower the AUC. So each bin's events are spread over its cells along the
logistic line that fits the bins best, whose slope is the calibration slope. That line is assumed
only within a bin, and the bins narrow as the events grow in number.

`python -m benchmarks.validation` measures the intervals' coverage and width.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fl_dp.evaluation.histograms import ERROR_PREFIX, NOISE_PREFIX, Z_95, middles
from fl_dp.evaluation.metric import SHARE, Metric
from fl_dp.evaluation.ranking import ROC_AUC
from fl_dp.evaluation.risks import BRIER, MEAN_ERROR, SLOPE
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.utility import ACCURACY, F1
from fl_dp.models.losses import sigmoid

# Releases a histogram, given its inner edges, whether it is by outcome, and its share of a release.
# The counts are (bins,), or (2, bins) with the events second.
CountRows = Callable[[np.ndarray, bool, float], np.ndarray]

CURVE_PREFIX = "calibration_curve/"
MOST_CELLS = 80
_FEWEST_CELLS, _FEWEST_BINS, _MOST_BINS = 12, 4, 30
_GRID_SHARE, _CELLS_SHARE, _BINS_SHARE = 0.07, 0.15, 0.78  # of the precision, 1/σ²
_POINTS_IN_A_STEP = 32  # of the grid; even, so that the log-odds 0 lies between two points
_TAIL_DECAY = 2.5  # of the logarithm of the rows' density, over a step of the grid
_SUREST = 25.0  # log-odds on the line, beyond which a risk would round to 1
_DOUBT_IN_THE_LINE = 0.4  # the standard error of what the line adds to the AUC, as a share of that
_MOST_TIED = 0.4  # of the pairs of unlike outcome, if a slope is to be fitted


class RiskCounts(NamedTuple):
    """The noisy counts from which the metrics follow."""

    log_odds: np.ndarray  # (cells,), which stand for those of each cell's rows
    expected: np.ndarray  # (cells,), the rows that the first histogram led to expect
    rows: np.ndarray  # (cells,), as the second counted them
    starts: np.ndarray  # (bins,), the first cell of each bin
    outcomes: np.ndarray  # (2, bins), the rows without the event and those with it
    std: float  # of the noise in a count that had a whole release


class CurvePoint(NamedTuple):
    """One bin of a calibration curve."""

    predicted: float  # the mean risk
    observed: float  # the share of the rows that had the event
    low: float  # the ends of that share's 95% interval
    high: float


def count_risks(count_rows: CountRows, held_out: int, std: float) -> RiskCounts:
    """Ask for the three histograms of so many rows. `std` is as in `RiskCounts`."""
    grid_std, cell_std, bin_std = std / np.sqrt([_GRID_SHARE, _CELLS_SHARE, _BINS_SHARE])
    reach = math.log(held_out) + 2
    grid = np.linspace(-reach, reach, _cells_for(held_out, grid_std) + 1)
    points, density = _smoothed(grid, count_rows(grid[1:-1], False, _GRID_SHARE), grid_std)

    edges, log_odds, expected = _cells(points, density, _cells_for(held_out, cell_std))
    rows = count_rows(edges, False, _CELLS_SHARE)

    starts = _bins(log_odds, _shrunk(rows, expected, cell_std), bin_std)
    outcomes = count_rows(edges[starts[1:] - 1], True, _BINS_SHARE)
    return RiskCounts(log_odds, expected, rows, starts, outcomes, std)


def _cells_for(rows: int, std: float) -> int:
    """Choose how many cells this many rows can fill, under noise of this standard deviation."""
    return round(float(np.clip(1.5 * math.sqrt(rows / std), _FEWEST_CELLS, MOST_CELLS)))


def _smoothed(grid: np.ndarray, rows: np.ndarray, std: float) -> tuple[np.ndarray, np.ndarray]:
    """Guess from the grid's noisy counts how many rows lie at each of many close log-odds.

    Noise far from the real rows would tilt the line. So a run of counts is believed only if one of
    them stands well clear of the noise, and the guess falls away exponentially from those runs.
    """
    runs = np.cumsum(rows < std)
    clear = rows >= min(3.5 * std, rows.max())
    believed = clear | (np.isin(runs, runs[clear]) & (rows >= std))
    places = np.arange(len(rows))
    distances = abs(places[:, None] - places[believed])
    logs = (np.log(rows[believed].clip(min=1)) - _TAIL_DECAY * distances).max(axis=1)
    points = middles(np.linspace(grid[0], grid[-1], _POINTS_IN_A_STEP * len(rows) + 1))
    return points, np.exp(np.interp(points, middles(grid), logs)) / _POINTS_IN_A_STEP


def _cells(
    points: np.ndarray, density: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the inner edges of at most `count` cells, with their expected log-odds and rows.

    The cells' density follows the square root of the rows', so that the tails get some too. One
    edge is at a risk of 0.5, where the predicted class changes, if any rows are near that.
    """
    starts = _starts(points, np.sqrt(density), count)
    expected = np.add.reduceat(density, starts)
    log_odds = np.add.reduceat(density * points, starts) / expected
    return middles(points)[starts[1:] - 1], log_odds, expected


def _shrunk(rows: np.ndarray, expected: np.ndarray, std: float) -> np.ndarray:
    """Move the cells' noisy counts towards what the grid led to expect, where that is small."""
    weight = expected**2 / (expected**2 + std**2)
    return (expected + weight * (rows - expected)).clip(min=1e-6)


def _bins(log_odds: np.ndarray, rows: np.ndarray, std: float) -> np.ndarray:
    """Join the cells into bins that should each hold some of both outcomes; return their starts."""
    risks = sigmoid(log_odds)
    rarer = min(rows @ risks, rows @ (1 - risks))
    # A bin must stand out from the noise and, where there is little noise, from chance.
    count = round(float(np.clip(math.sqrt(rarer / max(std, 3)), _FEWEST_BINS, _MOST_BINS)))
    # Few bins go where the outcomes are in doubt. With more, some can be spared for the rest.
    power = 0.8 * math.sqrt(_FEWEST_BINS / count)
    return _starts(log_odds, rows * (risks * (1 - risks)) ** power, count)


def _starts(log_odds: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Cut rising log-odds into at most `count` runs of about equal weight; return their starts.

    A cut that is within half a run of the log-odds 0 is moved there.
    """
    position = count * np.r_[0, weights.cumsum()] / weights.sum()
    cuts = abs(position[:-1] - np.arange(count)[:, None]).argmin(axis=1)
    above_zero = np.searchsorted(log_odds, 0)
    if 0 < (nearest := round(position[above_zero])) < count:
        cuts[nearest] = above_zero
    return np.unique(cuts)


def metrics_of_risks(counts: RiskCounts, two_classes: bool) -> dict[str, float]:
    """Estimate the metrics, each with its two standard errors, and the calibration curve.

    The errors are by the delta method: each count is moved up and down by its standard deviation.
    For the chance in the rows, a count is taken as Poisson, which gives a ratio of counts the same
    variance as a sample of fixed size does.
    """
    released = np.r_[counts.rows, counts.outcomes.ravel()]
    of_cells = np.arange(len(released)) < len(counts.rows)
    noise = counts.std**2 / np.where(of_cells, _CELLS_SHARE, _BINS_SHARE)
    variances = noise + released.clip(min=1)
    moves = np.diag(np.sqrt(variances))
    versions = np.vstack([released, released + moves, released - moves])
    outcomes = versions[:, ~of_cells].reshape(len(versions), 2, -1)
    shares = _shares_of_bins(versions[:, of_cells], counts)
    with np.errstate(all="ignore"):
        values, assumed = _values(shares, outcomes, counts, two_classes)

    results = {}
    for metric, by_version in values.items():
        raised, lowered = by_version[1:].reshape(2, -1)
        parts = ((raised - lowered) / 2) ** 2  # of the variance, from each count
        variance = parts.sum() + (assumed**2 if metric is ROC_AUC else 0)
        limits = SHARE if metric is BRIER else metric.limits  # which holds for one class
        results[metric.name] = float(np.clip(by_version[0], *limits))
        results[NOISE_PREFIX + metric.name] = math.sqrt(parts @ (noise / variances))
        results[ERROR_PREFIX + metric.name] = math.sqrt(variance)
    for number, point in enumerate(_curve(shares[0], counts), 1):
        for field, value in point._asdict().items():
            results[f"{CURVE_PREFIX}{field}/{number}"] = value
    return results


def curve_in(metrics: Mapping[str, float]) -> list[CurvePoint]:
    """Read the calibration curve from a run's metrics. It is empty if the run has none."""
    count = sum(name.startswith(f"{CURVE_PREFIX}predicted/") for name in metrics)
    return [
        CurvePoint(*(metrics[f"{CURVE_PREFIX}{field}/{number}"] for field in CurvePoint._fields))
        for number in range(1, count + 1)
    ]


# Below, an array's first axis is the versions of the counts: as released, and with one moved.


def _values(
    shares: np.ndarray, outcomes: np.ndarray, counts: RiskCounts, two_classes: bool
) -> tuple[dict[Metric, np.ndarray], float]:
    """Compute each metric in each version, and the AUC's error from what the counts do not show.

    They do not show the order of the rows within a bin, which the line supplies, or within a cell.
    A pair in one cell is near a coin's toss, unless a few cells hold all the rows.
    """
    metrics: list[Metric] = [ROC_AUC, BRIER, MEAN_ERROR]
    if two_classes:  # and so the risk decides the prediction
        metrics += [ACCURACY, F1]
    lines = _fitted_lines(shares, outcomes, counts)
    tables = _spread_over_cells(shares, outcomes, lines, counts)
    cells = _as_rows(counts.log_odds)
    weighted = [cells.reweighted(table.ravel()) for table in tables]
    values = {metric: np.array([metric.value(rows) for rows in weighted]) for metric in metrics}
    values[SLOPE] = lines[:, 1]

    bins = _as_rows(counts.log_odds[counts.starts]).reweighted(counts.outcomes.ravel())
    from_the_line, tied = values[ROC_AUC][0] - ROC_AUC.value(bins), _tied_share(tables[0])
    noise_in_a_total = counts.std * math.sqrt(len(counts.starts) / _BINS_SHARE)
    if counts.outcomes.sum(axis=1).min() < Z_95 * noise_in_a_total:  # an outcome may have no rows
        values[ROC_AUC] = values[SLOPE] = np.full(len(lines), np.nan)
    if tied > _MOST_TIED or abs(lines[0, 1]) * np.ptp(counts.log_odds) > 4 * _SUREST:
        values[SLOPE] = np.full(len(lines), np.nan)  # the second: the bins part the outcomes
    return values, math.hypot(_DOUBT_IN_THE_LINE * from_the_line, tied**2 / 3)


def _by_bin(by_cell: np.ndarray, counts: RiskCounts) -> np.ndarray:
    """Sum the last axis over each bin's cells."""
    return np.add.reduceat(by_cell, counts.starts, axis=-1)


def _by_cell(by_bin: np.ndarray, counts: RiskCounts) -> np.ndarray:
    """Repeat each bin's value, on the last axis, for each of its cells."""
    return by_bin.repeat(np.diff(counts.starts, append=len(counts.rows)), axis=-1)


def _shares_of_bins(rows: np.ndarray, counts: RiskCounts) -> np.ndarray:
    """Estimate each cell's share of its bin's rows, as (versions, cells)."""
    rows = _shrunk(rows, counts.expected, counts.std / math.sqrt(_CELLS_SHARE))
    return rows / _by_cell(_by_bin(rows, counts), counts)


def _fitted_lines(shares: np.ndarray, outcomes: np.ndarray, counts: RiskCounts) -> np.ndarray:
    """Fit a logistic line to the bins, and return (versions, 2): the intercept and the slope.

    It is Fisher scoring, in which a bin's risk is the mean of the line's over its cells. Weights
    that allowed for the noise would aim at another slope than the exact one, if the curve bends.
    """
    inputs = np.stack([np.ones_like(counts.log_odds), counts.log_odds])
    totals = outcomes.sum(axis=1)
    lines = np.zeros((len(shares), 2))
    for _ in range(40):
        by_cell = sigmoid((lines @ inputs).clip(-_SUREST, _SUREST))
        risks = _by_bin(shares * by_cell, counts)
        gradients = _by_bin((shares * by_cell * (1 - by_cell))[:, None] * inputs, counts)
        weighted = gradients / (risks * (1 - risks))[:, None]  # (versions, 2, bins)
        information = (weighted * totals.clip(min=1)[:, None]) @ gradients.mT + 1e-3 * np.eye(2)
        residuals = outcomes[:, 1] - totals * risks
        steps = np.linalg.solve(information, weighted @ residuals[..., None])[..., 0]
        largest = abs(steps @ inputs).max(axis=1, keepdims=True)
        lines += steps / (largest / 3).clip(min=1)  # a long step could overshoot
        if largest.max() < 1e-4:
            break
    return lines


def _spread_over_cells(
    shares: np.ndarray, outcomes: np.ndarray, lines: np.ndarray, counts: RiskCounts
) -> np.ndarray:
    """Spread each bin's outcomes over its cells along the line, as (versions, 2, cells)."""
    fitted = (lines[:, :1] + lines[:, 1:] * counts.log_odds).clip(-_SUREST, _SUREST)
    expected = shares[:, None] * sigmoid(np.stack([-fitted, fitted], axis=1))
    return expected * _by_cell(outcomes / _by_bin(expected, counts), counts)


def _as_rows(log_odds: np.ndarray) -> PredictedRows:
    """Make a row at each of the log-odds without the event, and then one at each with it."""
    labels, risks = np.repeat([0, 1], len(log_odds)), np.tile(sigmoid(log_odds), 2)
    columns = {"label": labels, "score": risks, "prediction": (risks > 0.5).astype(int)}
    return PredictedRows(columns, has_positive=True)


def _tied_share(table: np.ndarray) -> float:
    """Return the share of the pairs of unlike outcome that lie in one cell."""
    without, with_event = table.clip(min=1e-9)
    return float(without @ with_event / (without.sum() * with_event.sum()))


def _curve(shares: np.ndarray, counts: RiskCounts) -> list[CurvePoint]:
    """Give each bin's mean risk and its share of events, with an interval.

    That holds each true share from which the noisy counts differ by no more than chance and noise
    allow. Without noise, it is Wilson's interval.
    """
    predicted = _by_bin(shares * sigmoid(counts.log_odds), counts)
    candidates = np.r_[0, sigmoid(np.linspace(-14, 14, 14_001)), 1]
    from_noise = counts.std**2 / _BINS_SHARE * (candidates**2 + (1 - candidates) ** 2)
    points = []
    for risk, (without, events) in zip(predicted, counts.outcomes.T.clip(min=0), strict=True):
        if rows := without + events:
            allowed = Z_95**2 * (rows * candidates * (1 - candidates) + from_noise)
            observed = events / rows
            inside = np.r_[observed, candidates[(events - rows * candidates) ** 2 <= allowed]]
            points.append(CurvePoint(*map(float, (risk, observed, inside.min(), inside.max()))))
    return points
