"""A model's metrics where no held-out row may be seen: from noisy histograms, after the last round.

The task says which histograms it needs, and how its metrics follow from their counts. Together they
are one Gaussian release of the held-out rows.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.evaluation.histograms import metrics_from_counts
from fl_dp.federated.recalibration import outputs_of
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import Summary
from fl_dp.gate.query import Arrays, Axis, Histogram, Public
from fl_dp.gate.rows import ScoredRows
from fl_dp.tasks.task import Task

SCORES = "scores"  # the purpose of the ledger's entry


@dataclass(frozen=True, eq=False)
class ScoreCounts(Histogram):
    """One of a task's histograms, for a model with the public `slope` and `offsets`."""

    name: str
    task: Task
    schema: Dataset  # without rows: it gives the classes and the groups
    bins: int

    purpose = SCORES

    @property
    def key(self) -> str:  # type: ignore[override]
        """The purpose and the histogram's name, as in "scores risks"."""
        return f"{SCORES} {self.name}"

    def axes(self, rows: ScoredRows, public: Arrays) -> Sequence[Axis]:
        """The axes that the task gives this histogram."""
        outputs = outputs_of(self.task, rows.scores, public)
        return self.task.score_histograms(self.schema, rows.on_host, outputs, self.bins)[self.name]


def score_queries(task: Task, schema: Dataset, bins: int) -> list[ScoreCounts]:
    """A query for each of the task's histograms, with so many bins for a risk or an error."""
    no_outputs = np.zeros((0, task.outputs(schema.classes)))
    names = task.score_histograms(schema, schema.test[:0], no_outputs, bins)
    return [ScoreCounts(name, task, schema, bins) for name in names]


def unchanged_outputs(outputs: int) -> Arrays:
    """The `slope` and `offsets` of a model that is not recalibrated."""
    return {"slope": np.ones(1, np.float32), "offsets": np.zeros(outputs, np.float32)}


@dataclass(frozen=True, eq=False)
class NoisyScorer:
    """Scores one run by asking its backend. Earlier rounds get no metrics."""

    queries: Sequence[ScoreCounts]

    def kind(self, run: Run, models: Models) -> Hashable:
        """Every run is scored alone."""
        return run

    def chunks(self, runs: Sequence[Run]) -> list[Sequence[Run]]:
        """The one run is one chunk."""
        return [runs]

    def summarise(self, runs: Sequence[Run], models: Mapping[Run, Models]) -> list[Summary]:
        """The noisy counts, and the standard deviation of the noise in each."""
        (run,) = runs
        if run.rounds_done + 1 < run.job.rounds or not self.queries:
            return [{}]
        fit = models[run].fit or unchanged_outputs(run.plan.outputs)
        public, counts = Public(run.job.rounds, models[run].shared, fit), {}
        for query in self.queries:
            answers = run.clients.ask(query, public, 1 / len(self.queries))
            counts[query.name] = answers.total
        return [{"counts": counts, "noise": {"std": answers.pooled_noise}}]

    def metrics(self, summary: Summary, run: Run) -> dict[str, float]:
        """The task's metrics, each with its standard error from the noise."""
        if not summary:
            return {}
        return metrics_from_counts(
            run.job.task, run.data, summary["counts"], summary["noise"]["std"]
        )
