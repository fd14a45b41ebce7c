"""The tidy table that a report is written from, and the one rule by which it judges a difference.

A row is a `Result`: one metric of one cell, overall or at one site, beside a reference. What
privacy costs, which method wins and who gains by joining differ only in that reference.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.risks import OBSERVED_TO_EXPECTED, SLOPE
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import matching, split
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


class Site(NamedTuple):
    """The held-out rows of one site. Its numbers are means over the seeds, or NaN if undefined."""

    name: str
    rows: float = math.nan
    events: float = math.nan
    predicted: float = math.nan  # the mean prediction
    observed: float = math.nan  # the mean outcome
    judged: bool = True  # whether it has enough rows for intervals


EVERYWHERE = Site("")  # stands for all the held-out rows


class Result(NamedTuple):
    """One estimate, and how it differs from a reference if it has one."""

    cell: Cell
    metric: str
    estimate: Estimate  # Its count is 0 if it is undefined, or if its site has too few rows.
    site: Site = EVERYWHERE
    base: Cell | None = None  # the cell that it is compared with
    reference: float = math.nan  # the base's value or, without a base, any ideal value
    change: Estimate | None = None  # from the reference, paired by seed and by held-out row
    is_clear: bool = False  # whether the change is more than chance could explain

    @property
    def harm(self) -> float:
        """How much worse the metric is than the reference. It is negative if it is better."""
        assert self.change
        if self.metric in RATIOS:
            return abs(self.estimate.mean - 1) - abs(self.reference - 1)
        return about(self.metric).badness(self.change.mean)

    @property
    def verdict(self) -> str:
        """How the metric compares with the base's. It is empty without a change or a direction."""
        metric = self.metric
        if not (self.base and self.change and (about(metric).better or metric in RATIOS)):
            return ""
        # A model that gives all rows one class is easily beaten, and has no gaps between groups.
        # A site that trains such a model alone does gain by joining, though.
        judged = (self.base, self.cell) if metric.startswith("fairness/") else (self.base,)
        if self.site is EVERYWHERE and any(cell.is_misleading(metric) for cell in judged):
            return NOT_JUDGED
        if not self.is_clear:
            return UNCLEAR
        furthest = max(abs(self.estimate.mean - 1), abs(self.reference - 1))
        if metric in RATIOS and furthest <= NEAR_ONE:
            return CLOSE
        return WORSE if self.harm > 0 else BETTER


def result_of(cell: Cell, metric: str, base: Cell | None = None) -> Result:
    """Estimate a metric on all the held-out rows, and its change from `base`.

    There is a change if the two have the metric for a common seed. It is clear if its interval
    excludes zero.
    """
    result = Result(cell, metric, cell.estimate(metric), base=base)
    if base and (change := cell.change_from(base, metric)).count:
        is_clear = change.low > 0 or change.high < 0
        return result._replace(reference=base.mean(metric), change=change, is_clear=is_clear)
    return result


def select(results: Iterable[Result], **wanted: object) -> list[Result]:
    """Keep the results that have these values, as in `select(results, verdict=WORSE)`."""
    return [row for row in results if all(getattr(row, key) == wanted[key] for key in wanted)]


def distinct(results: Iterable[Result], field: str) -> list[Any]:
    """List the values that one field of the results takes, in the order of the results."""
    return list(dict.fromkeys(getattr(row, field) for row in results))


def counterparts(cells: Sequence[Cell], axes: Sequence[str]) -> dict[Cell, Cell]:
    """Pair each private cell with the same setting without DP, or else at its largest ε.

    `axes` names the settings that were varied. A cell with neither counterpart is left out.
    """
    private = [cell for cell in cells if cell.private]
    without_dp = [c for c in cells if c["mechanism"] == "none" and c["model"] != "trees"]
    at_infinity = [cell for cell in cells if not cell.private]
    without_dp += matching(at_infinity, {"mechanism": "dpsgd"})
    pairs = {}
    for cell in private:
        own = matching(at_infinity, {"mechanism": cell["mechanism"]})
        if base := _without_dp(cell, without_dp, axes) or _without_dp(cell, own, axes):
            pairs[cell] = base
    unmatched = [cell for cell in private if cell not in pairs]
    for alike in split(unmatched, [key for key in axes if key != "epsilon"]):
        loosest = max(alike, key=lambda cell: cell.claimed_epsilon)
        pairs |= {cell: loosest for cell in alike if cell.claimed_epsilon < loosest.claimed_epsilon}
    return pairs


def differences(cell: Cell, base: Cell) -> dict[str, str]:
    """Find the settings, besides privacy's, in which a counterpart differs, as by a default."""
    return {
        key: text
        for key, text in base.as_run.items()
        if not _is_about_privacy(key) and cell.as_run.get(key) != text
    }


def _is_about_privacy(key: str) -> bool:
    """Tell whether a setting may differ between a private cell and its counterpart without DP."""
    prefixes = "mechanism", "privacy.", "audit", "job.code"
    return key in ("epsilon", "method") or key.startswith(prefixes)


def _without_dp(cell: Cell, candidates: list[Cell], axes: Sequence[str]) -> Cell | None:
    """Find the cell without DP that matches on the other axes and differs least elsewhere."""
    keys = [key for key in (*axes, "data.fingerprint") if not _is_about_privacy(key)]
    # The trust need not match, though a cell with the same one differs least and so is preferred.
    keys = [key for key in keys if not key.startswith("trust")]
    alike = matching(candidates, {key: cell[key] for key in keys})
    return min(alike, key=lambda base: len(differences(cell, base)), default=None)
