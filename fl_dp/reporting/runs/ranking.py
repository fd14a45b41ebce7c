"""Which settings are admitted, which are best, and which lie on the frontier."""

import math
from collections.abc import Sequence

import numpy as np

from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.options import Limit
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.words import about
from fl_dp.tracking.runs import SOUND


def value(cell: Cell, metric: str) -> float:
    """Return the value by which a cell is judged, which is the metric's mean over the seeds.

    For ε it is the most that any seed spent, or infinity if that is nominal or failed its audit.
    """
    if metric != EPSILON:
        return cell.mean(metric)
    holds = cell.tag("privacy.guarantee") in SOUND and "failed" not in cell.verdicts
    return cell.values(metric).max() if holds else math.inf


def budget(cell: Cell) -> float:
    """Return the ε that a cell claims, or infinity if that does not hold.

    Cells are ranked by this and not by what they spent, so that equal budgets tie.
    """
    return cell.claimed_epsilon if value(cell, EPSILON) < math.inf else math.inf


def _cost(cell: Cell, metric: str) -> float:
    """Turn a cell's metric into a number for which lower is always better."""
    return budget(cell) if metric == EPSILON else about(metric).badness(value(cell, metric))


def selection_metric(cells: Sequence[Cell], metric: str) -> str:
    """Name the metric to select by: its version on validation rows, if every cell has that."""
    on_validation = f"validation/{metric}"
    return on_validation if all(on_validation in cell.metrics for cell in cells) else metric


def _competing(cells: Sequence[Cell], metrics: Sequence[str]) -> list[Cell]:
    """Leave out the baselines, and the models for which any of these metrics would mislead."""
    return [cell for cell in cells if not (cell.baseline or any(map(cell.is_misleading, metrics)))]


def frontier(cells: Sequence[Cell], *metrics: str) -> list[Cell]:
    """Find the Pareto frontier of ε and the metrics.

    A cell is on it unless another is better on one of them, and no worse on any.
    """
    eligible = _competing(cells, metrics)
    criteria = EPSILON, *(selection_metric(eligible, metric) for metric in metrics)
    costs = np.array([[_cost(cell, metric) for metric in criteria] for cell in eligible])
    undominated = []
    for cell, cell_costs in zip(eligible, costs, strict=True):
        dominates_it = (costs <= cell_costs).all(axis=1) & (costs < cell_costs).any(axis=1)
        if not dominates_it.any():
            undominated.append(cell)
    return undominated


def _ranked(cells: Sequence[Cell], metric: str) -> list[Cell]:
    """Sort the cells by a metric, the best first."""
    return sorted(cells, key=lambda cell: _cost(cell, metric))


def best_within(cells: Sequence[Cell], limits: Sequence[Limit], best: str) -> list[Cell]:
    """Rank the cells that are within the limits by the metric `best`, the best first."""
    eligible = _competing(cells, [best, *(limit.metric for limit in limits)])
    checks = [(limit, selection_metric(eligible, limit.metric)) for limit in limits]
    admitted = [
        cell
        for cell in eligible
        if all(limit.allows(value(cell, metric)) for limit, metric in checks)
    ]
    return _ranked(admitted, selection_metric(eligible, best))


def _may_admit(limit: Limit, cell: Cell) -> bool:
    """Tell whether a cell is within a limit, or at least its held-out interval reaches it."""
    _, low, high, _ = cell.estimate(limit.metric)
    reaches = limit.metric != EPSILON and limit.allows(low if limit.at_most else high)
    return reaches or limit.allows(value(cell, limit.metric))


def not_ruled_out(cells: Sequence[Cell], limits: Sequence[Limit], best: str) -> list[Cell]:
    """Rank the cells that miss a limit by no more than chance could explain, the best first."""
    eligible = _competing(cells, [best, *(limit.metric for limit in limits)])
    admitted = best_within(cells, limits, best)
    near_misses = [
        cell
        for cell in eligible
        if cell not in admitted and all(_may_admit(limit, cell) for limit in limits)
    ]
    return _ranked(near_misses, selection_metric(eligible, best))
