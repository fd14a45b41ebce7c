"""A cell's results at each site, with intervals that cover the site's rows and the seeds."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from fl_dp.evaluation.intervals import TAIL, Estimate, Uncertainty
from fl_dp.evaluation.risks import MEAN_ERROR, SLOPE
from fl_dp.evaluation.sites import LEAST_EVENTS, LEAST_ROWS
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.estimates import Result, Site
from fl_dp.reporting.runs.predictions import read_artifact
from fl_dp.reporting.runs.stored_task import computable_metrics, declared_by
from fl_dp.tracking.runs import StoredRun

Z = float(ndtri(1 - TAIL))  # how many standard errors a 95% interval reaches to each side
IF_CALIBRATED = {MEAN_ERROR.name: 0.0, SLOPE.name: 1.0}  # the values of a calibrated model
WHO_IS_JUDGED = (
    f"A site is judged only with at least {LEAST_ROWS} held-out rows and, if there are events, "
    f"{LEAST_EVENTS} with the event and {LEAST_EVENTS} without."
)
_FALSE_DISCOVERY_RATE = 0.05

# A metric's value at one site for each seed, and the influence of each row on the mean of those.
_Sample = tuple[np.ndarray, np.ndarray]


def results_by_site(cell: Cell, metric: str, column: str, base: Cell | None = None) -> list[Result]:
    """Estimate a metric for each value of `column`, which is "client" or "site", the largest first.

    The reference is `base` at the same site, or else a calibrated model's value. There are no
    results if the predictions are gone or lack the metric, or if `base` was scored on other rows.
    """
    runs, *base_runs = comparable_runs(cell, base) if base else comparable_runs(cell)
    table = site_table(cell, runs, column)
    if table is None or metric not in table:
        return []
    samples = _samples(cell, runs, metric, column)
    if base:
        base_table = site_table(base, base_runs[0], column)
        if base_table is None or metric not in base_table:
            return []
        if not table["rows"].equals(base_table["rows"]):
            return []
        references = base_table[metric].to_dict()
        base_samples = _samples(base, base_runs[0], metric, column)
    else:
        references = dict.fromkeys(table.index, IF_CALIBRATED.get(metric, math.nan))
        base_samples = {}
        if metric in IF_CALIBRATED:  # which no seed and no row moves
            base_samples = dict.fromkeys(samples, (np.array(IF_CALIBRATED[metric]), np.array(0.0)))

    changes = {
        name: site_estimate(values - base_samples[name][0], influence - base_samples[name][1])
        for name, (values, influence) in samples.items()
        if name in base_samples
    }
    is_clear = dict(zip(changes, clear_changes(list(changes.values())), strict=True))
    results = []
    for name, means in table.to_dict("index").items():
        site = Site(str(name), **{key: means[key] for key in Site._fields[1:] if key in means})
        if name in samples:
            estimate = site_estimate(*samples[name])
        else:
            estimate = Estimate(means[metric], math.nan, math.nan, 0)
        result = Result(cell, metric, estimate, site, base, references[name])
        if name in changes:
            result = result._replace(change=changes[name], is_clear=is_clear[name])
        results.append(result)
    return results


def site_table(cell: Cell, runs: Sequence[StoredRun], column: str) -> pd.DataFrame | None:
    """Average the runs' metrics for each value of `column`, with the largest site first.

    It returns None if the runs' predictions are gone, or do not say whose each row is.
    """
    by_seed = [cell.by_site(run, column) for run in runs]
    if not by_seed or any(table.empty for table in by_seed):
        return None
    table = pd.concat(by_seed).groupby(column).mean()
    table = table.sort_values("rows", ascending=False, kind="stable")
    table["judged"] = table["judged"] == 1
    return table


def _samples(cell: Cell, runs: Sequence[StoredRun], name: str, column: str) -> dict[str, _Sample]:
    """Find what a metric's interval needs at each site that is judged, where it is defined."""
    models = cell.predictions(runs)
    metric = next(m for m in computable_metrics(runs[0], models[0]) if m.name == name)
    by_seed = [cell.by_site(run, column) for run in runs]
    samples = {}
    for site, indices in models[0].indices_by(column).items():
        if all(table["judged"][site] for table in by_seed):
            values = np.array([table[name][site] for table in by_seed])
            at_site = [rows.subset(indices, column) for rows in models]
            influence = np.mean([metric.influence(rows) for rows in at_site], axis=0)
            if np.isfinite(values).all() and np.isfinite(influence).all():
                samples[site] = values, influence
    return samples


def site_estimate(values: np.ndarray, influence: np.ndarray) -> Estimate:
    """Return the mean of the seeds' values, with an interval that covers the seeds and the rows.

    `influence` has the influence of each of the site's rows on that mean.
    """
    over_seeds = Uncertainty.of(values)
    mean, seeds = over_seeds.mean, over_seeds.seeds
    from_seeds = over_seeds.from_seeds(seeds) if seeds > 1 else 0
    rows = len(influence)
    from_rows = Z * math.sqrt(influence @ influence * rows / (rows - 1))
    half = math.hypot(from_rows, from_seeds)
    return Estimate(mean, mean - half, mean + half, seeds)


def clear_changes(changes: Sequence[Estimate]) -> list[bool]:
    """Tell which of many changes are clear, so that at most 5% of those are expected to be false.

    This is the rule of Benjamini and Hochberg (1995). A single change is clear if its interval
    excludes zero. SciPy's version needs `scipy.stats`, whose import takes half a second.
    """
    z_scores = np.array([Z * change.mean / (change.half or np.inf) for change in changes])
    p_values = 2 * ndtr(-abs(z_scores))
    ordered = np.sort(p_values)
    limits = _FALSE_DISCOVERY_RATE * np.arange(1, len(changes) + 1) / len(changes)
    largest_clear = ordered[ordered <= limits].max(initial=-1)
    return (p_values <= largest_clear).tolist()


def declared_metrics(cell: Cell) -> list[str]:
    """Name the user's own metrics."""
    return [metric.name for metric in declared_by(cell.runs[0])]


def training_sizes(cell: Cell) -> dict[str, int]:
    """Read each client's number of training rows, by its name. It is empty if the file is gone."""
    (runs,) = comparable_runs(cell)
    privacy = read_artifact(cell.store, runs[0], "privacy.json")
    clients = enumerate(privacy["clients"] if privacy else ())
    return {client.get("name", str(number)): client["rows"] for number, client in clients}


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
