"""A cell: the finished runs of one setting, which differ in seed, device and, if pooled, split."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.evaluation.bootstrap import REPLICATES
from fl_dp.evaluation.histograms import ERROR_PREFIX, NOISE_PREFIX, Z_95
from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.evaluation.metrics import ACCURACY, EPSILON, LOSS, needs_threshold
from fl_dp.evaluation.risks import BRIER, OBSERVED_TO_EXPECTED, about_mean_risk, about_one_class
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.sites import by_site
from fl_dp.evaluation.validation import CURVE_PREFIX
from fl_dp.federated.trust import trust_label
from fl_dp.identity import digest
from fl_dp.reporting.runs.predictions import HeldOutRows, read_predictions
from fl_dp.reporting.runs.results import history
from fl_dp.reporting.runs.stored_task import computable_metrics, has_positive, task_of
from fl_dp.reporting.words import about, title
from fl_dp.tasks.task import Task
from fl_dp.tracking.forecasts import STUDY_PREFIX
from fl_dp.tracking.formats import has_own_predictions
from fl_dp.tracking.keys import metric_name
from fl_dp.tracking.params import label, read
from fl_dp.tracking.runs import FORECAST_TAG, STUDY_TAG, TUNED_TAG, VERDICT_TAG, StoredRun
from fl_dp.tracking.store import Store

SPLIT = "dataset.split_seed"
_MOST_KEPT_ROWS = 2_000_000  # of a study's predictions in memory, which is about 100 MB
# The metrics that log what a setting of `auto` came to, each with that setting. Under a
# schedule, the peak rate comes later here and so replaces the last round's.
DERIVED = {
    "training/lr": "training.lr",
    "training/peak_lr": "training.lr",
    "training/clip_norm": "privacy.clip_norm",
    "training/strength": "algorithm.strength",
}


def chosen_by_tuning(run: StoredRun) -> dict[str, str]:
    """Return the settings that tuning chose for a run."""
    return {key: run.params[key] for key in run.tags.get(TUNED_TAG, "").split()}


def as_sample(values: pd.Series, deviations: np.ndarray | None = None) -> pd.DataFrame:
    """Make a sample of (seeds, 1 + replicates), by adding the bootstrap's deviations to values.

    The first column has the values themselves. Without deviations, every replicate repeats them.
    """
    moves = np.zeros(1 + REPLICATES) if deviations is None else deviations
    return pd.DataFrame(values.to_numpy(float)[:, None] + moves, values.index)


def within(result: Estimate, metric: str) -> Estimate:
    """Clip an interval to the values that the metric can take."""
    low, high = np.clip([result.low, result.high], *about(metric).limits).tolist()
    return result._replace(low=low, high=high)


@dataclass(frozen=True, eq=False)
class Cell:
    """The runs of one setting, and the estimates that they give."""

    store: Store
    settings: dict[str, str]
    runs: tuple[StoredRun, ...]
    rows: HeldOutRows | None  # the rows that its first run was scored on
    baseline: str = ""  # its name if it is a baseline, which never competes
    by_split: bool = False  # whether its sample has a row for each split, and not for each seed
    # The predictions that have been read, by the run's id. All the cells of a study share them.
    kept: dict[str, PredictedRows] = field(default_factory=dict, repr=False)

    def __getitem__(self, key: str) -> Any:
        """Return a setting's value, or None if the setting does not apply."""
        return read(self.settings.get(key, "null"))

    def tag(self, key: str) -> str:
        """Return a tag of its first run."""
        return self.runs[0].tags[key]

    @property
    def private(self) -> bool:
        """Whether it has a budget, or a noise multiplier in place of one."""
        return self["epsilon"] != math.inf

    @property
    def trust(self) -> str:
        """The trust that its ε assumes; empty without DP."""
        return self.tag("privacy.trust") if self.private else ""

    @property
    def claimed_epsilon(self) -> float:
        """Its budget or, with a fixed noise multiplier, the most ε that any seed spent."""
        return self["epsilon"] or self.values(EPSILON).max()

    @property
    def budget(self) -> str:
        """Its claimed ε in words, such as "ε = 0.3" or "no DP"."""
        return f"ε = {float(f'{self.claimed_epsilon:.4g}'):g}" if self.private else "no DP"

    @property
    def chosen(self) -> dict[str, str]:
        """The settings that tuning chose.

        In `settings` they read "tuned", so that cells which differ only in ε still form one line.
        """
        return chosen_by_tuning(self.runs[0])

    @cached_property
    def as_run(self) -> dict[str, str]:
        """The settings, with the values that tuning chose, and the seeds' mean for any `auto`."""
        derived = (m for m, key in DERIVED.items() if m in self.metrics and self[key] == "auto")
        means = {DERIVED[metric]: f"{self.values(metric).mean():.3g}" for metric in derived}
        return self.settings | self.chosen | means

    def predictions(self, runs: Sequence[StoredRun]) -> list[PredictedRows]:
        """Return what some of its runs predicted for the held-out rows, or none if any is gone."""
        models = []
        for run in runs:
            if (rows := self.kept.get(run.id) or read_predictions(self.store, run)) is None:
                return []
            if sum(map(len, self.kept.values())) < _MOST_KEPT_ROWS:
                self.kept[run.id] = rows
            models.append(rows)
        return models

    def by_site(self, run: StoredRun, column: str) -> pd.DataFrame:
        """Return one run's metrics for each value of `column`, which is "client" or "site".

        The table is empty if the run's predictions are gone, or do not say whose each row is.
        """
        if (run.id, column) not in self._site_tables:
            table = pd.DataFrame()
            models = self.predictions([run]) if has_own_predictions(run) else []
            if models and {column, "score"} <= set(models[0].columns):
                table = by_site(models[0], column, computable_metrics(run, models[0]))
            self._site_tables[run.id, column] = table
        return self._site_tables[run.id, column]

    @cached_property
    def _site_tables(self) -> dict[tuple[str, str], pd.DataFrame]:
        """The tables by site that have been made so far, since several sections want each."""
        return {}

    @cached_property
    def _table(self) -> pd.DataFrame:
        """The final metrics of its runs, indexed by seed."""
        metrics = [
            {metric_name(key, run.tags): value for key, value in run.metrics.items()}
            for run in self.runs
        ]
        seeds = pd.Series([read(run.params["seed"]) for run in self.runs], name="seed")
        table = pd.DataFrame(metrics).set_index(seeds)
        if OBSERVED_TO_EXPECTED.name in self.metrics:
            models = self.predictions(self.runs)
            ratios = list(map(OBSERVED_TO_EXPECTED.value, models)) if models else math.nan
            table[OBSERVED_TO_EXPECTED.name] = ratios
        return table

    @cached_property
    def metrics(self) -> list[str]:
        """The names of its logged metrics, but for single clients' and a curve's points.

        If its predictions are risks, they also give the observed-to-expected ratio.
        """
        run = self.runs[0]
        keys = [key for key in run.metrics if not key.startswith((CURVE_PREFIX, STUDY_PREFIX))]
        keys = [key for key in keys if not (key.startswith("clients/") and key.count("/") > 1)]
        if self.rows and BRIER.name in keys and has_own_predictions(run):
            keys.append(OBSERVED_TO_EXPECTED.name)
        return [metric_name(key, run.tags) for key in sorted(keys)]

    @cached_property
    def task(self) -> Task:
        """The task of its runs, or what stands in for a user's own."""
        return task_of(self.runs[0])

    @cached_property
    def main_metrics(self) -> list[str]:
        """The logged metrics by which its task judges a site."""
        main = self.task.main_metrics(has_positive(self.runs[0]))
        return [metric.name for metric in main if metric.name in self.metrics]

    @property
    def headline(self) -> str:
        """The metric that a report ranks by, unless it is told another."""
        candidates = *self.main_metrics, self.task.headline, ACCURACY, LOSS
        return next((name for name in candidates if name in self.metrics), EPSILON)

    def values(self, metric: str) -> pd.Series:
        """Return a metric's final value for each seed."""
        if metric in self.metrics:
            return self._table[metric]
        return pd.Series(math.nan, self._table.index)

    def logged_mean(self, key: str) -> float:
        """Return the seeds' mean of a logged number that is not among its `metrics`, or NaN."""
        return self._table[key].mean() if key in self._table else math.nan

    @cached_property
    def splits(self) -> list[str]:
        """The split seed of each run."""
        return [run.params.get(SPLIT, "0") for run in self.runs]

    def _independent_values(self, metric: str) -> pd.Series:
        """Return the values that vary independently: the seeds', or the means of the splits."""
        values = self.values(metric)
        return values.groupby(np.array(self.splits)).mean() if self.by_split else values

    def mean(self, metric: str) -> float:
        """Return a metric's mean over the seeds, or over the splits if they are pooled."""
        return self._independent_values(metric).mean()

    @cached_property
    def _deviations(self) -> dict[str, np.ndarray]:
        """How far each bootstrap replicate of the held-out rows moves each metric.

        With pooled splits, the first split's rows stand for all. Splits overlap, so their mean is
        at best as certain as one over the whole table (Nadeau and Bengio 2003).
        """
        of_first_split = [run for run in self.runs if run.params.get(SPLIT, "0") == self.splits[0]]
        if not (self.rows and (models := self.predictions(of_first_split))):
            return {}
        unnamed = {key: text for key, text in self.settings.items() if key != "method"}
        seed = int(digest(unnamed), 16)
        deviations = self.rows.deviations(of_first_split[0], models, seed)
        if self.by_split:
            scored_share = 1 if self["dataset.folds"] else self["dataset.test_fraction"] or 0
            scale = math.sqrt(max(1 / len(set(self.splits)), scored_share))
            deviations = {name: scale * moves.mean(axis=0) for name, moves in deviations.items()}
        return {name: moves.astype(np.float32) for name, moves in deviations.items()}

    def covers_rows(self, metric: str) -> bool:
        """Tell whether a metric's interval covers the chance in the held-out rows."""
        return metric in self._deviations

    def sample(self, metric: str) -> pd.DataFrame:
        """Return a metric's values as (seeds or splits, 1 + replicates)."""
        return as_sample(self._independent_values(metric), self._deviations.get(metric))

    def estimate(self, metric: str) -> Estimate:
        """Return a metric's mean and 95% interval.

        For one run on real sites, that covers the noise, and the rows too if it logged their error.
        """
        if metric not in self._estimates:
            self._estimates[metric] = self._estimate(metric)
        return self._estimates[metric]

    @cached_property
    def _estimates(self) -> dict[str, Estimate]:
        """The estimates that have been made so far, since many tables and figures want each."""
        return {}

    def _estimate(self, metric: str) -> Estimate:
        if self.covers_rows(metric):
            result = estimate(self.sample(metric))
        else:
            result = estimate(self._independent_values(metric))
        errors = [p + metric for p in (ERROR_PREFIX, NOISE_PREFIX) if p + metric in self.metrics]
        if errors and result.count == 1:
            half = Z_95 * self.mean(errors[0])
            result = result._replace(low=result.mean - half, high=result.mean + half)
        return within(result, metric)

    def change_from(self, base: "Cell", metric: str) -> Estimate:
        """Subtract `base` from this cell, by seed and replicate. Unseeded runs pair in order."""
        ours, theirs = self.sample(metric), base.sample(metric)
        if ours.index.hasnans or theirs.index.hasnans:
            ours, theirs = ours.reset_index(drop=True), theirs.reset_index(drop=True)
        return estimate(ours - theirs)

    @property
    def seeded(self) -> bool:
        """Whether all its runs have a seed."""
        return not self._table.index.hasnans

    @property
    def on_real_sites(self) -> bool:
        """Whether it was trained on real sites, and not in a simulation."""
        return STUDY_TAG in self.runs[0].tags

    @property
    def holds_out_sites(self) -> bool:
        """Whether its held-out rows are whole sites, which the model was not trained on."""
        return "clients" in (self["dataset.folds"], self["dataset.hold_out"])

    def by_round(self, metric: str) -> pd.DataFrame:
        """Return a metric's values as a table of (rounds, seeds)."""
        points = history(self.store, self.runs, [metric])
        table = points.pivot(index="round", columns="run_id", values=metric)
        return table[[run.id for run in self.runs]].set_axis(self._table.index, axis=1)

    @property
    def one_class(self) -> bool:
        """Whether any seed's model predicts a single class."""
        return bool((self.values("classes_predicted") == 1).any())

    @cached_property
    def few_positives(self) -> bool:
        """Whether any seed's model predicts far fewer positives than there are."""
        if not (self.rows and self.rows.groups):
            return False
        by_seed = (metrics.to_dict() for _, metrics in self._table.iterrows())
        return any(map(self.rows.groups.predicts_few_positives, by_seed))

    def is_misleading(self, metric: str) -> bool:
        """Tell whether a metric is empty of meaning here, since nearly all rows get one class."""
        return needs_threshold(metric) and (self.one_class or self.few_positives)

    @cached_property
    def gaps_if_fair(self) -> dict[str, float]:
        """The gaps between groups that a perfectly fair model would show by chance."""
        if not (self.rows and self.rows.groups):
            return {}
        return self.rows.groups.gaps_if_fair(self._table[self.metrics].mean().to_dict())

    @property
    def synthetic(self) -> bool:
        """Whether its data is synthetic."""
        return self.tag("data.synthetic") == "true"

    @property
    def verdicts(self) -> list[str]:
        """The verdicts of the runs that were audited."""
        return [run.tags[VERDICT_TAG] for run in self.runs if VERDICT_TAG in run.tags]

    @property
    def forecasts(self) -> set[str]:
        """What became of the forecasts of its runs' releases: "made", "refused", or nothing."""
        return {run.tags[FORECAST_TAG] for run in self.runs if FORECAST_TAG in run.tags}

    @cached_property
    def faults(self) -> list[str]:
        """What is wrong with the predictions of any of its seeds, in the terminal's words."""
        faults = [about_one_class(run.metrics) for run in self.runs]
        if self.few_positives and not self.one_class:
            faults.append("predicts few positives")
        if self.rows:
            labels = self.rows.bootstrap.labels
            faults += [about_mean_risk(run.metrics, labels) for run in self.runs]
        return list(dict.fromkeys(filter(None, faults)))

    @property
    def flags(self) -> list[str]:
        """The caveats that are shown wherever its results are."""
        flags = {
            "AUDIT FAILED": "failed" in self.verdicts,
            "nominal ε": self.tag("privacy.guarantee") == "nominal",
            "ε per person": self.tag("privacy.unit") == "person",
            "ε per client": self.tag("privacy.unit") == "client",
            f"assumes a {trust_label(self.trust)}": self.trust not in ("", "local"),
            "own models without DP": self.private and self["algorithm.noise"] is False,
            "a release would need declarations": "refused" in self.forecasts,
            "synthetic data": self.synthetic,
        }
        return [flag for flag, applies in flags.items() if applies] + self.faults

    def title(self, keys: Iterable[str], among: Iterable["Cell"] = ()) -> str:
        """Put these settings in words. A partition is named with its α, and a method with any trust
        that it needs.

        A title for several cells names only what all of those `among` have in common.
        """
        companions = {"partition": ["partition.alpha"]}
        if self.trust not in ("", "local"):
            companions["method"] = ["trust"]
        named = [name for key in keys for name in (key, *companions.get(key, ()))]
        for other in among:
            named = [key for key in named if other[key] == self[key]]
        return title({key: self.settings[key] for key in named if self[key] is not None})

    def label(self, keys: Iterable[str]) -> str:
        """Write these settings as they would be typed."""
        return label({key: self.settings[key] for key in keys if self[key] is not None})
