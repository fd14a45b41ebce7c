"""A cell's results at each site, with intervals that cover the site's rows and the seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.influence import ranking_influences
from fl_dp.evaluation.intervals import TAIL, Estimate, Uncertainty
from fl_dp.evaluation.sites import LEAST_EVENTS, LEAST_ROWS, by_site
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.chance import horizons_of, of_rows
from fl_dp.reporting.runs.predictions import read_predictions
from fl_dp.tracking.formats import has_own_predictions
from fl_dp.tracking.runs import StoredRun

Z = float(ndtri(1 - TAIL))
NOT_JUDGED = (
    f"A site is judged only with at least {LEAST_ROWS} held-out rows and, if there are events, "
    f"{LEAST_EVENTS} with the event and {LEAST_EVENTS} without."
)


class Sample(NamedTuple):
    """One metric at one site."""

    values: np.ndarray  # for each seed
    influence: np.ndarray  # of each of the site's rows on their mean

    def minus(self, other: "Sample") -> "Sample":
        return Sample(self.values - other.values, self.influence - other.influence)

    def estimate(self) -> Estimate:
        seeds, rows = Uncertainty.of(self.values), len(self.influence)
        from_rows = Z * math.sqrt(self.influence @ self.influence * rows / (rows - 1))
        half = math.hypot(from_rows, seeds.from_seeds(seeds.seeds) if seeds.seeds > 1 else 0)
        return Estimate(seeds.mean, seeds.mean - half, seeds.mean + half, seeds.seeds)


class Sites(NamedTuple):
    table: pd.DataFrame  # as `by_site` gives it, as the mean over the seeds; the largest first
    samples: dict[str, dict[str, Sample]]  # by metric, and by judged site

    def estimate(self, metric: str, site: str) -> Estimate | None:
        sample = self.samples.get(metric, {}).get(site)
        return sample.estimate() if sample else None


def main_metrics(cell: Cell) -> list[str]:
    """Those by which a site is judged: how well it ranks its rows, and how right its risks are."""
    if "mse" in cell.metrics:
        return ["mse", "mae"]
    ranking = next((m for m in ("c_index", "roc_auc") if m in cell.metrics), None)
    if "macro_roc_auc" in cell.metrics and "calibration/mean_error" not in cell.metrics:
        return ["accuracy"]
    return [m for m in (ranking, "brier") if m in cell.metrics and m]


def comparable_runs(*cells: Cell) -> list[list[StoredRun]]:
    """Each cell's runs of the seeds that all have, on one split. Clients that were dealt at random
    differ from seed to seed, so for them only the first counts."""
    by_seed = [
        {
            (split, run.params["seed"].zfill(20), place * (run.params["seed"] == "null")): run
            for place, (run, split) in enumerate(zip(cell.runs, cell.splits, strict=True))
        }
        for cell in cells
    ]
    common = sorted(set.intersection(*map(set, by_seed)))
    common = [key for key in common if key[0] == common[0][0]]
    if cells[0]["partition"] != "column" and cells[0]["nodes"] > 1:
        common = common[:1]
    return [[runs[key] for key in common] for runs in by_seed]


def read_sites(
    cell: Cell, runs: Sequence[StoredRun], column: str, with_intervals: bool = True
) -> Sites | None:
    """None if the runs' predictions are gone, or do not say whose each row is."""
    tables = read_predictions(cell.store, runs) if all(map(has_own_predictions, runs)) else None
    if not tables or not {column, "score"} <= set(tables[0]) or tables[0][column].isna().all():
        return None
    horizon = next(reversed(horizons_of(runs[0])), None)
    each = [by_site(table, column, cell.metrics, horizon) for table in tables]
    table = (
        pd.concat(each).groupby(column).mean().sort_values("rows", ascending=False, kind="stable")
    )
    table["judged"], places = table["judged"] == 1, tables[0].groupby(column).indices
    samples: dict[str, dict[str, Sample]] = defaultdict(dict)
    for site in table.index[table["judged"] & with_intervals]:
        moves = [_influences(runs[0], own.iloc[places[site]]) for own in tables]
        for metric in (m for m in table if all(m in own for own in moves)):
            values = np.array([own[metric][site] for own in each])
            influence = np.mean([own[metric] for own in moves], axis=0)
            if np.isfinite(values).all() and np.isfinite(influence).all():
                samples[metric][site] = Sample(values, influence)
    return Sites(table, samples)


def _influences(run: StoredRun, rows: pd.DataFrame) -> dict[str, np.ndarray]:
    found = of_rows(run, rows)
    if "accuracy" in run.metrics:
        right = (rows["label"] == rows["prediction"]).to_numpy()
        found["accuracy"] = (right - right.mean()) / len(rows)
        ranked = ranking_influences(rows["score"].to_numpy(), rows["label"].to_numpy() == POSITIVE)
        found |= {name: influence.of_rows for name, influence in ranked.items()}
    return found
