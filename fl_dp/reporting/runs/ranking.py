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
    """The mean over seeds; for ε the worst, and infinity if it is nominal or was refuted."""
    if metric != EPSILON:
        return cell.mean(metric)
    holds = cell.tag("privacy.guarantee") in SOUND and "failed" not in cell.verdicts
    return cell.values(metric).max() if holds else math.inf


def budget(cell: Cell) -> float:
    """The claimed ε, if it holds. Equal budgets must tie, though what they spent differs."""
    return cell.claimed_epsilon if value(cell, EPSILON) < math.inf else math.inf


def _cost(cell: Cell, metric: str) -> float:
    return budget(cell) if metric == EPSILON else about(metric).badness(value(cell, metric))


def selection_metric(cells: Sequence[Cell], metric: str) -> str:
    """The metric to select by: its validation version if every cell has one, or else itself."""
    on_validation = f"validation/{metric}"
    return on_validation if all(on_validation in cell.metrics for cell in cells) else metric


def _competing(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if not (cell.baseline or cell.one_class or cell.few_positives)]


def frontier(cells: Sequence[Cell], *metrics: str) -> list[Cell]:
    """The cells that no other beats in one of ε and the metrics without losing in another."""
    eligible = _competing(cells)
    judging = EPSILON, *(selection_metric(eligible, metric) for metric in metrics)
    costs = np.array([[_cost(cell, metric) for metric in judging] for cell in eligible])
    return [
        cell
        for cell, own in zip(eligible, costs, strict=True)
        if not np.any((costs <= own).all(axis=1) & (costs < own).any(axis=1))
    ]


def _ranked(cells: Sequence[Cell], metric: str) -> list[Cell]:
    return sorted(cells, key=lambda cell: _cost(cell, metric))


def best_within(cells: Sequence[Cell], limits: Sequence[Limit], best: str) -> list[Cell]:
    """The cells within the limits, the best first."""
    cells = _competing(cells)
    judging = [(limit, selection_metric(cells, limit.metric)) for limit in limits]
    admitted = [c for c in cells if all(limit.allows(value(c, m)) for limit, m in judging)]
    return _ranked(admitted, selection_metric(cells, best))


def _may_admit(limit: Limit, cell: Cell) -> bool:
    """Whether the held-out interval reaches the limit, even if the mean does not."""
    _, low, high, _ = cell.estimate(limit.metric)
    reaches = limit.metric != EPSILON and limit.allows(low if limit.at_most else high)
    return reaches or limit.allows(value(cell, limit.metric))


def not_ruled_out(cells: Sequence[Cell], limits: Sequence[Limit], best: str) -> list[Cell]:
    """The cells that miss a limit by no more than chance could explain, the best first."""
    cells, admitted = _competing(cells), best_within(cells, limits, best)
    near = [c for c in cells if c not in admitted and all(_may_admit(limit, c) for limit in limits)]
    return _ranked(near, selection_metric(cells, best))
