"""The tidy table that a report is written from: a row for each cell and metric."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.risks import OBSERVED_TO_EXPECTED, SLOPE
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.words import about

WORSE, BETTER = "worse", "better"
UNCLEAR = "no clear change"
CLOSE = "close to ideal"
NOT_JUDGED = "not judged"
RATIOS = SLOPE.name, OBSERVED_TO_EXPECTED.name  # which are 1 for a calibrated model
NEAR_ONE = 0.05  # A ratio within this of 1 is taken to be right.
# The starts of the metrics that tell how a run went, and nothing about its predictions.
OF_THE_RUN = (
    *("privacy/", "training/", "decision/", "algorithm/", "constraint/", "noise/"),
    "communication/",
    "classes_predicted",
)


class Result(NamedTuple):
    """One metric of one cell, and what privacy changes in it."""

    cell: Cell
    metric: str
    estimate: Estimate
    base: Cell | None = None  # the counterpart, if the two have the metric for a common seed
    change: Estimate | None = None  # from the counterpart, paired by seed and by held-out row

    @property
    def harm(self) -> float:
        """How much worse the metric is than the counterpart's. It is negative if it is better."""
        assert self.base and self.change
        if self.metric in RATIOS:
            return abs(self.estimate.mean - 1) - abs(self.base.mean(self.metric) - 1)
        return about(self.metric).badness(self.change.mean)

    @property
    def verdict(self) -> str:
        """What privacy does to the metric. It is empty without a counterpart or a direction."""
        cell, metric, estimate, base, change = self
        if not (base and change and (about(metric).better or metric in RATIOS)):
            return ""
        # A model that gives all rows one class is easily beaten, and has no gaps between groups.
        is_gap = metric.startswith("fairness/")
        if base.is_misleading(metric) or (is_gap and cell.is_misleading(metric)):
            return NOT_JUDGED
        if not (change.low > 0 or change.high < 0):
            return UNCLEAR
        furthest = max(abs(estimate.mean - 1), abs(base.mean(metric) - 1))
        if metric in RATIOS and furthest <= NEAR_ONE:
            return CLOSE
        return WORSE if self.harm > 0 else BETTER


Results = dict[tuple[Cell, str], Result]  # by cell and metric


def results_of(cells: Sequence[Cell], counterparts: Mapping[Cell, Cell]) -> Results:
    """Estimate every metric of every cell, and its change from the cell's counterpart."""
    results = {}
    for cell in cells:
        base = counterparts.get(cell)
        for metric in cell.metrics:
            result = Result(cell, metric, cell.estimate(metric))
            if base and metric in base.metrics and not metric.startswith(OF_THE_RUN):
                change = cell.change_from(base, metric)
                if change.count:
                    result = result._replace(base=base, change=change)
            results[cell, metric] = result
    return results
