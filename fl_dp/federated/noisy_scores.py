"""A model's metrics where no held-out row may be seen: from noisy histograms, after the last round.

The risks of a positive class are counted as `evaluation.validation` asks. For all else, the task
says which histograms it needs, and how its metrics follow from their counts. Together they are one
Gaussian release of the held-out rows.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.data.dataset import POSITIVE, Dataset
from fl_dp.evaluation.histograms import binned_axis, bins_for, histogram_of, metrics_from_counts
from fl_dp.evaluation.risks import logit
from fl_dp.evaluation.validation import MOST_CELLS, RiskCounts, count_risks, metrics_of_risks
from fl_dp.federated.recalibration import outputs_of
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import Summary
from fl_dp.gate.query import Arrays, Ask, Axis, Histogram, Public
from fl_dp.gate.rows import ScoredRows
from fl_dp.tasks.task import Task

SCORES = "scores"  # the purpose of the ledger's entry
RISKS_WEIGHT = 1.5  # their share of the release, where that of each of the task's histograms is 1
_BEYOND_ALL = 1e3  # log-odds that no risk reaches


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
        """The purpose and the histogram's name, as in "scores groups"."""
        return f"{SCORES} {self.name}"

    def axes(self, rows: ScoredRows, public: Arrays) -> Sequence[Axis]:
        """The axes that the task gives this histogram."""
        outputs = outputs_of(self.task, rows.scores, public)
        return self.task.score_histograms(self.schema, rows.on_host, outputs, self.bins)[self.name]


@dataclass(frozen=True, eq=False)
class RisksInBins(Histogram):
    """The rows between the public `edges`, which are log-odds of the positive class.

    A site takes only arrays of a planned shape, so `padded` makes all edges equally many.
    """

    task: Task
    by_outcome: bool

    purpose = SCORES

    @property
    def key(self) -> str:  # type: ignore[override]
        """The purpose, and what is counted."""
        return f"{SCORES} {'outcomes' if self.by_outcome else 'risks'}"

    def axes(self, rows: ScoredRows, public: Arrays) -> Sequence[Axis]:
        """Any outcome, and then the bin."""
        outputs, split = outputs_of(self.task, rows.scores, public), rows.on_host
        # A search of edges that are out of order would let one row's bin depend on the row before.
        edges = np.r_[-np.inf, np.sort(public["edges"]), np.inf]
        bins = binned_axis(logit(self.task.columns(outputs)["score"]), edges)
        outcomes = [(split.labels == POSITIVE, 2)] if self.by_outcome else []
        return histogram_of(split, outputs, *outcomes, bins)


def padded(edges: np.ndarray) -> Arrays:
    """The public array for `RisksInBins`. No row can lie in the bins that it adds at the end."""
    return {"edges": np.r_[edges, np.full(MOST_CELLS - 1 - len(edges), _BEYOND_ALL)]}


def unchanged_outputs(outputs: int) -> Arrays:
    """The `slope` and `offsets` of a model that is not recalibrated."""
    return {"slope": np.ones(1, np.float32), "offsets": np.zeros(outputs, np.float32)}


class NoisyScorer:
    """Scores one run by asking its backend. Earlier rounds get no metrics."""

    def __init__(self, task: Task, schema: Dataset, held_out: int, std: float) -> None:
        """Plan for so many rows, where a count that had the whole release has noise of `std`."""
        self._task, self._schema, self._held_out = task, schema, held_out
        self._outputs, bins = task.outputs(schema.classes), bins_for(held_out, std)
        names = task.score_histograms(schema, schema.test[:0], np.zeros((0, self._outputs)), bins)
        self._histograms = [ScoreCounts(name, task, schema, bins) for name in names]
        self._has_risks = task.has_classes and schema.has_positive
        weights = len(names) + (RISKS_WEIGHT if self._has_risks else 0)
        self._share = 1 / max(weights, 1)  # of each of the task's histograms
        self._std = std / math.sqrt(self._share)

    def queries(self) -> list[tuple[Histogram, Arrays]]:
        """All that it may ask, each with arrays of the shapes that it will send."""
        fit = unchanged_outputs(self._outputs)
        queries: list[tuple[Histogram, Arrays]] = [(query, fit) for query in self._histograms]
        if self._has_risks:
            arrays = {**fit, **padded(np.zeros(1))}
            queries += [(RisksInBins(self._task, by), arrays) for by in (False, True)]
        return queries

    def kind(self, run: Run, models: Models) -> Hashable:
        """Every run is scored alone."""
        return run

    def chunks(self, runs: Sequence[Run]) -> list[Sequence[Run]]:
        """The one run is one chunk."""
        return [runs]

    def summarise(self, runs: Sequence[Run], models: Mapping[Run, Models]) -> list[Summary]:
        """Ask for the noisy counts, if this is the last round."""
        (run,) = runs
        if run.rounds_done + 1 < run.job.rounds:
            return [{}]
        public = Public(run.job.rounds, models[run].shared)
        return [self.count(run.clients.ask, public, models[run].fit)]

    def count(self, ask: Ask, model: Public, recalibration: Arrays | None) -> Summary:
        """Ask for all the noisy counts about a model, which together take one whole release."""
        fit = recalibration or unchanged_outputs(self._outputs)

        def total(query: Histogram, share: float, arrays: Arrays) -> np.ndarray:
            public = model._replace(arrays={**fit, **arrays})
            return ask(query, public, share * self._share).total

        def count_rows(edges: np.ndarray, by_outcome: bool, share: float) -> np.ndarray:
            counts = total(RisksInBins(self._task, by_outcome), share * RISKS_WEIGHT, padded(edges))
            return counts[..., : len(edges) + 1]

        summary = {"counts": {query.name: total(query, 1.0, {}) for query in self._histograms}}
        if self._has_risks:
            std = self._std / math.sqrt(RISKS_WEIGHT)
            summary["risks"] = count_risks(count_rows, self._held_out, std)._asdict()
        return summary

    def metrics(self, summary: Summary, run: Run) -> dict[str, float]:
        """Estimate the metrics and their standard errors from the counts."""
        metrics: dict[str, float] = {}
        if summary.get("counts"):
            metrics |= metrics_from_counts(self._task, self._schema, summary["counts"], self._std)
        if "risks" in summary:
            two_classes = len(self._schema.classes) == 2
            metrics |= metrics_of_risks(RiskCounts(**summary["risks"]), two_classes)
        return metrics
