"""A simulation's exact scores, on the server's rows. Nothing here waits for the device."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from fl_dp.arrays import Array, beside, by_columns, count, namespace
from fl_dp.data.encoding import sparse
from fl_dp.engines.lane import Engine
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import predict
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.tally import ratio
from fl_dp.evaluation.utility import mean_of_defined
from fl_dp.federated import thresholds
from fl_dp.federated.recalibration import outputs_of
from fl_dp.federated.run import Models, Run
from fl_dp.identity import value_key
from fl_dp.models.dense import Network
from fl_dp.models.trees import FittedTrees

Summary = dict[str, dict[str, Array]]  # of one job's scores, by part and by name

_MOST_SCORES = 2**22  # that are held at a time
_LEAST_ROWS = 10  # of a client whose accuracy may be the lowest
_DECISION = "decision/"


class Scoring(Protocol):
    """How the round loop gets its metrics: exactly in a simulation, or from real sites' queries."""

    def kind(self, run: Run, models: Models) -> Hashable:
        """A key that is equal for jobs that can be scored together."""

    def chunks(self, runs: Sequence[Run]) -> list[Sequence[Run]]:
        """Jobs of one kind, in groups that are small enough to be scored at once."""

    def summarise(self, runs: Sequence[Run], models: Mapping[Run, Models]) -> list[Summary]:
        """Small arrays on the device for each job of one chunk."""

    def metrics(self, summary: Summary, run: Run) -> dict[str, float]:
        """A job's metrics, from its summary on the host."""


class _Piece(NamedTuple):
    """Rows of `data.test` that one model scores."""

    member: Run  # the job itself, or one of its folds
    client: int | None  # the model's place in that member's `Models.own`; None for its shared one
    rows: np.ndarray


class _Division(NamedTuple):
    """How the rows of `data.test` are divided among a job's models."""

    pieces: list[_Piece]
    order: np.ndarray  # puts the pieces' rows, end to end, back in the order of `data.test`


class Scorer:
    """Scores the jobs that have one run's rows, task and model."""

    def __init__(self, run: Run, engine: Engine | None) -> None:
        """Put the server's rows on the engine's device. Boosted trees need no engine."""
        data, loss, task = run.data, run.architecture.loss, run.job.task
        self._engine, self._count = engine, len(data.held_out)
        self._put = engine.put if engine else np.asarray
        self._most_models = max(_MOST_SCORES // (len(data.test) * task.outputs(data.classes)), 1)
        self._held_out = HeldOut.of(data, data.held_out, loss, self._put, task)
        self._validation = HeldOut.of(data, data.validation, loss, self._put, task)
        self._division_of = cache(_division_of)

    def kind(self, run: Run, models: Models) -> Hashable:
        """A job is scored alone if it has several models, or its own noise on validation rows."""
        job = run.job
        if job.decision.charged or _in_pieces(run, models):
            return run
        partition = job.partition if run.has_real_clients else None
        return value_key((job.task, job.decision, job.metrics, partition))

    def chunks(self, models: Sequence) -> list[Any]:
        """Runs, or models, in groups whose scores fit in memory."""
        most = self._most_models
        return [models[first : first + most] for first in range(0, len(models), most)]

    def summarise(self, runs: Sequence[Run], models: Mapping[Run, Models]) -> list[Summary]:
        """It uses the decision and the evaluator of the first job, which all of them share."""
        run, job, outputs = runs[0], runs[0].job, self._outputs(runs, models)
        parts = {"held out": (outputs[:, : self._count], self._held_out)}
        chosen = {}
        if outputs.shape[1] > self._count:
            parts["validation"] = outputs[:, self._count :], self._validation
            chosen = thresholds.choose(run, *parts["validation"])

        summary, predictions = {}, {}
        for part, (scores, rows) in parts.items():
            predictions[part] = _predict(run, scores, chosen, rows)
            summary[part] = job.metrics.summarise(scores, predictions[part], rows)
        for name, array in summary["held out"].items():
            if tuple(array.shape[:1]) != (len(runs),):
                raise FlDpError(
                    f"summarise gave {name} the shape {tuple(array.shape)}, not (models, ...)"
                )
        if _logs_by_client(run):
            summary["clients"] = {"right": self._right_by_client(run, predictions["held out"])}
        finite = namespace(outputs).stack([_is_finite(models[member].shared) for member in runs])
        summary |= {"chosen": chosen, "weights": {"finite": finite}}
        return [
            {
                part: {name: array[place] for name, array in arrays.items()}
                for part, arrays in summary.items()
            }
            for place in range(len(runs))
        ]

    def _right_by_client(self, run: Run, predictions: Array) -> Array:
        """The counts of wrong and of right predictions, as (models, clients, 2)."""
        right = predictions == self._held_out.labels
        owners = beside(right, run.owners[: self._count])
        cells = 2 * (owners + 1) + right  # the first pair is for rows of no client
        return count(cells, 2 * (len(run.plan.sizes) + 1)).reshape(len(right), -1, 2)[:, 1:]

    def _outputs(self, runs: Sequence[Run], models: Mapping[Run, Models]) -> Array:
        """The outputs for `data.test` as (runs, rows, outputs), after any recalibration."""
        first = runs[0]
        task = first.job.task
        if _in_pieces(first, models[first]):
            pieces, order = self._division_of(first, models[first].own is not None)
            outputs = [self._outputs_of(piece, models[piece.member]) for piece in pieces]
            return by_columns(namespace(outputs[0]).concatenate(outputs)[self._put(order)])[None]
        xp = namespace(models[first].shared)
        scores = self._scores_of_all_rows(xp.stack([models[run].shared for run in runs]))
        fits = [models[run].fit for run in runs]
        if not any(fits):
            return outputs_of(task, scores, None)
        return xp.stack([outputs_of(task, *pair) for pair in zip(scores, fits, strict=True)])

    def _outputs_of(self, piece: _Piece, models: Models) -> Array:
        """Return the recalibrated outputs for a piece's rows, given the models of its member."""
        model, fit = models.shared, models.fit
        if piece.client is not None:
            model, fit = models.own[piece.client], models.own_fit
        return outputs_of(piece.member.job.task, self._scores(model, piece), fit)

    def _scores(self, model: Array | FittedTrees, piece: _Piece) -> Array:
        """A piece's scores. An engine scores all rows at once, which a built-in model need not."""
        run = piece.member
        if isinstance(model, FittedTrees):
            score = model.scores
        elif isinstance(run.architecture, Network):
            score = partial(run.architecture.scores, model)
        else:
            return self._scores_of_all_rows(model[None])[0][self._put(piece.rows)]
        features = sparse.in_pieces(run.data.test.features[piece.rows])
        scores = [score(self._put(some)) for some in features]
        return namespace(scores[0]).concatenate(scores)

    def _scores_of_all_rows(self, weights: Array) -> Array:
        """The engine's scores of `data.test` for (models, weights), as (models, rows, outputs)."""
        assert self._engine
        return self._engine.scores(weights, held_out=True)

    def right_answers(self, models: Array) -> list[Array]:
        """For each chunk of these models, how many held-out rows each of them gets right."""
        by_chunk = map(self._scores_of_all_rows, self.chunks(models))
        labels = self._held_out.labels
        return [(predict(scores[:, : self._count]) == labels).sum(axis=1) for scores in by_chunk]

    def mean_accuracy(self, right_answers: list[np.ndarray]) -> float:
        """The mean accuracy of those models, from `right_answers` on the host."""
        return float(np.concatenate(right_answers or [np.full(1, np.nan)]).mean() / self._count)

    def metrics(self, summary: Summary, run: Run) -> dict[str, float]:
        """The evaluator's metrics, the clients' accuracies, and what the decision chose."""
        metrics = self._evaluated(summary, run)
        if _logs_by_client(run):
            right = summary["clients"]["right"]
            rows = right.sum(axis=1)
            accuracies = ratio(right[:, 1], rows)
            judged = accuracies[rows >= _LEAST_ROWS]
            metrics["clients/accuracy_min"] = np.fmin.reduce(judged, initial=np.nan)
            metrics["clients/accuracy_mean"] = mean_of_defined(accuracies)
        metrics |= run.job.decision.metrics(self._validation, thresholds.noise_in_a_count(run))
        return metrics | {_DECISION + name: value for name, value in summary["chosen"].items()}

    def _evaluated(self, summary: Summary, run: Run) -> dict[str, float]:
        evaluator = run.job.metrics
        metrics = evaluator.metrics(summary["held out"], self._held_out)
        for metric in evaluator.declared:
            if not any(f"{name}/".startswith(f"{metric.name}/") for name in metrics):
                raise FlDpError(f"the metric {metric.name!r} is declared, but `metrics` lacks it")
        if not (summary["weights"]["finite"] and math.isfinite(metrics.get("loss", 0.0))):
            raise ArithmeticError("the weights diverged; lower training.lr")
        if "validation" in summary:
            for name, value in evaluator.metrics(summary["validation"], self._validation).items():
                if name.count("/") < 2:  # which leaves out those of single groups
                    metrics[f"validation/{name}"] = value
        return metrics

    def predictions(self, run: Run) -> list[Array]:
        """Each held-out row's prediction and the task's columns, as in the run's last round."""
        models = {member: member.models(member.state, member.rounds_done) for member in run.members}
        outputs = self._outputs([run], models)[:, : self._count]
        last = chosen_in(run.state.history[-1])
        chosen = {name: beside(outputs, np.array([value])) for name, value in last.items()}
        columns = {name: column[0] for name, column in run.job.task.columns(outputs).items()}
        return [_predict(run, outputs, chosen, self._held_out)[0], columns]


def chosen_in(metrics: dict[str, float]) -> dict[str, float]:
    """What the decision chose in a round, from that round's metrics."""
    return {k.removeprefix(_DECISION): v for k, v in metrics.items() if k.startswith(_DECISION)}


def _is_finite(model: Array | FittedTrees) -> Array:
    """Whether all of a model's weights are finite, on their device. Trees cannot diverge."""
    return np.True_ if isinstance(model, FittedTrees) else namespace(model).isfinite(model).all()


def _in_pieces(run: Run, models: Models) -> bool:
    """Whether the run is scored a `_Piece` at a time: it has several models, or no engine."""
    return bool(run.folds) or models.own is not None or run.has_trees


def _division_of(run: Run, has_own_models: bool) -> _Division:
    """Give each row of `data.test` to its fold's model, or to its client's own in that fold."""
    folds = np.full(len(run.data.test), -1)
    if run.source.folds is not None:
        folds[: len(run.source.folds)] = run.source.folds
    pieces = []
    for member in run.members:
        rows = np.flatnonzero(folds == (member.fold.number if member.fold else -1))
        pieces += _by_client(member, rows) if has_own_models else [_Piece(member, None, rows)]
    pieces = [piece for piece in pieces if len(piece.rows)]
    return _Division(pieces, np.argsort(np.concatenate([piece.rows for piece in pieces])))


def _by_client(run: Run, rows: np.ndarray) -> list[_Piece]:
    """Each client's own model takes its rows, and the shared model takes those of no client."""
    with_rows = np.flatnonzero(run.plan.sizes)
    places = pd.Index(with_rows).get_indexer(run.owners[rows])
    ends = np.cumsum(np.bincount(places + 1, minlength=len(with_rows) + 1))
    of_no_client, *by_client = np.split(rows[np.argsort(places, kind="stable")], ends[:-1])
    pieces = [_Piece(run, place, client_rows) for place, client_rows in enumerate(by_client)]
    return [_Piece(run, None, of_no_client), *pieces]


def _predict(run: Run, scores: Array, chosen: dict[str, Array], rows: HeldOut) -> Array:
    job = run.job
    return job.decision.predict(scores, chosen, rows) if chosen else job.task.predict(scores)


def _logs_by_client(run: Run) -> bool:
    """Whether each client's accuracy on its own held-out rows is logged."""
    return run.has_real_clients and run.data.test.values is None
