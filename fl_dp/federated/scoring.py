"""Scores a pack's models on the server's rows. Nothing here waits for the device."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fl_dp.accounting.private_sum import PrivateSum, count_sensitivity
from fl_dp.arrays import Array, beside, count, namespace
from fl_dp.data.encoding import sparse
from fl_dp.engines.lane import Engine
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import Noise, predict
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.tally import ratio
from fl_dp.evaluation.utility import mean_of_defined
from fl_dp.federated.recalibration import outputs_of
from fl_dp.federated.run import Models, Piece, Run
from fl_dp.models.dense import Network
from fl_dp.streams import Streams

_MOST_SCORES = 2**22  # held at a time
Summary = dict[str, dict[str, Array]]  # of one job, by part and by name

_LEAST_ROWS = 10  # of a client whose accuracy may be the lowest
_DECISION = "decision/"


class Scorer:
    def __init__(self, run: Run, engine: Engine) -> None:
        """For the jobs that have this one's rows, task and model."""
        data, loss, task = run.data, run.architecture.loss, run.job.task
        self._engine, self._count = engine, len(data.held_out)
        self._most_models = max(_MOST_SCORES // (len(data.test) * task.outputs(data.classes)), 1)
        self._held_out, self._validation = (
            HeldOut.of(data, rows, loss, engine.put, task)
            for rows in (data.held_out, data.validation)
        )

    def chunks(self, models: Sequence) -> list[Any]:
        most = self._most_models
        return [models[first : first + most] for first in range(0, len(models), most)]

    def summarise(self, runs: Sequence[Run], models: Mapping[Run, Models]) -> list[Summary]:
        """For each of one chunk of like jobs, by their decision and evaluator."""
        run, job, scores = runs[0], runs[0].job, self._outputs(runs, models)
        parts = {"held out": (scores[:, : self._count], self._held_out)}
        chosen = {}
        if scores.shape[1] > self._count:
            parts["validation"] = scores[:, self._count :], self._validation
            chosen = job.decision.choose(*parts["validation"], self._noise(run))
        predictions = {
            part: _predict(run, own, chosen, rows) for part, (own, rows) in parts.items()
        }
        found = {
            part: job.metrics.summarise(own, predictions[part], rows)
            for part, (own, rows) in parts.items()
        }
        for name, array in found["held out"].items():
            if tuple(array.shape[:1]) != (len(runs),):
                raise FlDpError(
                    f"summarise gave {name} the shape {tuple(array.shape)}, not (models, ...)"
                )
        if _by_client(run):
            right = predictions["held out"] == self._held_out.labels
            owners = beside(right, run.owners[: self._count])
            cells = 2 * (owners + 1) + right  # the first pair is for no client
            by_client = count(cells, 2 * (len(run.plan.sizes) + 1)).reshape(len(runs), -1, 2)
            found["clients"] = {"right": by_client[:, 1:]}
        xp = namespace(scores)
        finite = xp.stack([xp.isfinite(models[each].shared).all() for each in runs])
        found |= {"chosen": chosen, "weights": {"finite": finite}}
        return [
            {part: {name: a[place] for name, a in arrays.items()} for part, arrays in found.items()}
            for place in range(len(runs))
        ]

    def _outputs(self, runs: Sequence[Run], models: Mapping[Run, Models]) -> Array:
        """(runs, rows, outputs), with each model's recalibration, if it has one."""
        task, xp = runs[0].job.task, namespace(models[runs[0]].shared)
        if in_pieces(runs[0], models):
            pieces = runs[0].pieces(models)
            each = [outputs_of(task, self._scores(piece, runs[0]), piece.fit) for piece in pieces]
            order = np.argsort(np.concatenate([piece.rows for piece in pieces]))
            return xp.concatenate(each)[self._engine.put(order)][None]
        scores = self._engine.scores(xp.stack([models[run].shared for run in runs]), held_out=True)
        if not any(fits := [models[run].fit for run in runs]):
            return outputs_of(task, scores, None)
        return xp.stack([outputs_of(task, own, fit) for own, fit in zip(scores, fits, strict=True)])

    def _scores(self, piece: Piece, run: Run) -> Array:
        """An engine scores all rows at once, which a built-in model can spare it."""
        if not isinstance(network := run.architecture, Network):
            scores = self._engine.scores(piece.weights[None], held_out=True)[0]
            return scores[self._engine.put(piece.rows)]
        features = sparse.in_pieces(run.data.test.features[piece.rows])
        each = [network.scores(piece.weights, self._engine.put(some)) for some in features]
        return namespace(piece.weights).concatenate(each)

    def _noise(self, run: Run) -> Noise | None:
        """Fresh in each round and for each model. Only the stored model's choice is handed on."""
        if not (entry := run.plan.ledger.find("thresholds")):
            return None
        sensitivity = count_sensitivity(run.job.mechanism.neighbours)
        streams = (Streams(run.state.seed, n, run.rounds_done + 1) for n in itertools.count(-1))

        def release(counts: np.ndarray) -> np.ndarray:
            return PrivateSum(entry, next(streams)).release(counts, sensitivity, stream="decision")

        counted = run.data.validation_firsts if entry.unit == "person" else None
        return Noise(entry.noise_multiplier * sensitivity, release, counted)

    def right_answers(self, models: Array) -> list[Array]:
        """For each chunk of the models, how many held-out rows each gets right."""
        scores = (self._engine.scores(some, held_out=True) for some in self.chunks(models))
        labels = self._held_out.labels
        return [(predict(each[:, : self._count]) == labels).sum(axis=1) for each in scores]

    def mean_accuracy(self, right_answers: list[np.ndarray]) -> float:
        return float(np.concatenate(right_answers or [np.full(1, np.nan)]).mean() / self._count)

    def metrics(self, summary: Summary, run: Run) -> dict[str, float]:
        """On the host."""
        found = self._metrics(summary, run)
        if _by_client(run):
            right = summary["clients"]["right"]
            accuracies, rows = ratio(right[:, 1], right.sum(axis=1)), right.sum(axis=1)
            found["clients/accuracy_min"] = np.fmin.reduce(
                accuracies[rows >= _LEAST_ROWS], initial=np.nan
            )
            found["clients/accuracy_mean"] = mean_of_defined(accuracies)
        found |= run.job.decision.metrics(self._validation, self._noise(run))
        return found | {_DECISION + name: value for name, value in summary["chosen"].items()}

    def _metrics(self, summary: Summary, run: Run) -> dict[str, float]:
        found = run.job.metrics.metrics(summary["held out"], self._held_out)
        for metric in run.job.metrics.declared:
            if not any(f"{name}/".startswith(f"{metric.name}/") for name in found):
                raise FlDpError(f"the metric {metric.name!r} is declared, but `metrics` lacks it")
        if not (summary["weights"]["finite"] and math.isfinite(found.get("loss", 0.0))):
            raise ArithmeticError("the weights diverged; lower training.lr")
        if "validation" in summary:
            again = run.job.metrics.metrics(summary["validation"], self._validation).items()
            found |= {f"validation/{name}": value for name, value in again if name.count("/") < 2}
        return found

    def predictions(self, run: Run) -> list[Array]:
        """Each held-out row's prediction and the task's columns, as in the run's last round."""
        models = {each: each.models(each.state, each.rounds_done) for each in run.members}
        scores = self._outputs([run], models)[:, : self._count]
        last = chosen_in(run.state.history[-1])
        chosen = {name: beside(scores, np.array([value])) for name, value in last.items()}
        predicted = _predict(run, scores, chosen, self._held_out)
        return [predicted[0], {name: own[0] for name, own in run.job.task.columns(scores).items()}]


def in_pieces(run: Run, models: Mapping[Run, Models]) -> bool:
    """Whether several models score its rows."""
    return bool(run.folds) or models[run].own is not None


def _predict(run: Run, scores: Array, chosen: dict[str, Array], rows: HeldOut) -> Array:
    job = run.job
    return job.decision.predict(scores, chosen, rows) if chosen else job.task.predict(scores)


def _by_client(run: Run) -> bool:
    """Whether each client's accuracy on its own held-out rows is logged."""
    return run.has_real_clients and run.data.test.values is None


def chosen_in(metrics: dict[str, float]) -> dict[str, float]:
    """What the decision chose in a round."""
    return {k.removeprefix(_DECISION): v for k, v in metrics.items() if k.startswith(_DECISION)}
