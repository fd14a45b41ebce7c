"""A cell's results at each site, with intervals that cover the site's rows and the seeds."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from fl_dp.evaluation.intervals import TAIL, Estimate, Uncertainty
from fl_dp.evaluation.sites import LEAST_EVENTS, LEAST_ROWS, by_site
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.predictions import read_predictions
from fl_dp.reporting.runs.stored_task import computable_metrics, declared_by
from fl_dp.tracking.formats import has_own_predictions
from fl_dp.tracking.runs import StoredRun

Z = float(ndtri(1 - TAIL))  # how many standard errors a 95% interval reaches to each side
_FALSE_DISCOVERY_RATE = 0.05
CANNOT_TELL = "cannot tell"
NOT_JUDGED = (
    f"A site is judged only with at least {LEAST_ROWS} held-out rows and, if there are events, "
    f"{LEAST_EVENTS} with the event and {LEAST_EVENTS} without."
)


class Sample(NamedTuple):
    """One metric at one site, with what its interval needs."""

    values: np.ndarray  # the metric's value for each seed
    influence: np.ndarray  # the influence of each of the site's rows on the mean of those values

    def minus(self, other: "Sample") -> "Sample":
        """Subtract another model's sample, paired by seed and by row."""
        return Sample(self.values - other.values, self.influence - other.influence)

    def estimate(self) -> Estimate:
        """Return the mean, with an interval that covers the seeds and the site's rows."""
        over_seeds = Uncertainty.of(self.values)
        mean, seeds = over_seeds.mean, over_seeds.seeds
        from_seeds = over_seeds.from_seeds(seeds) if seeds > 1 else 0
        rows = len(self.influence)
        from_rows = Z * math.sqrt(self.influence @ self.influence * rows / (rows - 1))
        half = math.hypot(from_rows, from_seeds)
        return Estimate(mean, mean - half, mean + half, seeds)


class Sites(NamedTuple):
    """A cell's results at all its sites."""

    table: pd.DataFrame  # the seeds' mean of what `by_site` gives, with the largest site first
    samples: dict[str, dict[str, Sample]]  # by metric, and by judged site

    def estimate(self, metric: str, site: str) -> Estimate | None:
        """Return a metric at a site, or None if it has no interval there."""
        sample = self.samples.get(metric, {}).get(site)
        return sample.estimate() if sample else None


def declared_metrics(cell: Cell, *sites: Sites) -> list[str]:
    """Name the user's own metrics that have a column in all of these results by site."""
    declared = (metric.name for metric in declared_by(cell.runs[0]))
    return [name for name in declared if all(name in results.table for results in sites)]


def verdicts(by_site: Mapping[str, Estimate], below: str, above: str) -> dict[str, str]:
    """Tell at each site whether a difference is clearly `below` zero, clearly `above`, or neither.

    The false discovery rate over the sites is held to 5%.
    """
    from scipy.stats import false_discovery_control

    z_scores = np.array([Z * result.mean / (result.half or np.inf) for result in by_site.values()])
    adjusted = np.atleast_1d(false_discovery_control(2 * ndtr(-abs(z_scores))))
    decided = dict.fromkeys(by_site, CANNOT_TELL)
    for site, z_score, p in zip(by_site, z_scores, adjusted, strict=True):
        if p <= _FALSE_DISCOVERY_RATE:
            decided[site] = below if z_score < 0 else above
    return decided


def comparable_runs(*cells: Cell) -> list[list[StoredRun]]:
    """Pick each cell's runs of the seeds that all the cells have, on one split.

    Clients that were dealt at random differ from seed to seed, so for them only the first counts.
    Unseeded runs are paired in their order.
    """

    def key_of(run: StoredRun, split: str, position: int) -> tuple[str, str, int]:
        seed = run.params["seed"]
        return split, seed.zfill(20), position if seed == "null" else 0

    by_seed = [
        {
            key_of(run, split, position): run
            for position, (run, split) in enumerate(zip(cell.runs, cell.splits, strict=True))
        }
        for cell in cells
    ]
    common = sorted(set.intersection(*map(set, by_seed)))
    common = [key for key in common if key[0] == common[0][0]]
    if cells[0]["partition"] != "column" and cells[0]["nodes"] > 1:
        common = common[:1]
    return [[runs[key] for key in common] for runs in by_seed]


def read_sites(
    cell: Cell, runs: Sequence[StoredRun], column: str, only: Collection[str] | None = None
) -> Sites | None:
    """Compute the runs' metrics for each value of `column`, which is "client" or "site".

    It returns None if the runs' predictions are gone, or do not say whose each row is. If `only`
    is given, no other metrics get intervals.
    """
    models = read_predictions(cell.store, runs) if all(map(has_own_predictions, runs)) else None
    if not models or not {column, "score"} <= set(models[0].columns):
        return None
    if not (indices := models[0].indices_by(column)):
        return None
    metrics = [metric for metric in computable_metrics(runs[0], models[0]) if metric.by_site]
    by_seed = [by_site(rows, column, metrics) for rows in models]
    table = pd.concat(by_seed).groupby(column).mean()
    table = table.sort_values("rows", ascending=False, kind="stable")
    table["judged"] = table["judged"] == 1
    samples: dict[str, dict[str, Sample]] = defaultdict(dict)
    metrics = [metric for metric in metrics if only is None or metric.name in only]
    for site in table.index[table["judged"]]:
        at_site = [rows.subset(indices[site], column) for rows in models]
        for metric in metrics:
            values = np.array([results[metric.name][site] for results in by_seed])
            influence = np.mean([metric.influence(rows) for rows in at_site], axis=0)
            if np.isfinite(values).all() and np.isfinite(influence).all():
                samples[metric.name][site] = Sample(values, influence)
    return Sites(table, samples)
