"""Scores a pack's models on the server's rows. Nothing here waits for the device."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fl_dp.accounting.private_sum import PrivateSum, count_sensitivity
from fl_dp.arrays import Array, beside, count, namespace
from fl_dp.engines.lane import Engine
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import Noise, predict
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.tally import ratio
from fl_dp.evaluation.utility import mean_of_defined
from fl_dp.federated.recalibration import KEY, outputs_of
from fl_dp.federated.round import Memory
from fl_dp.federated.run import Run
from fl_dp.streams import Streams

_MOST_SCORES = 2**22  # held at a time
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

    def summarise(
        self, models: Array, run: Run, fits: Sequence[Memory | None]
    ) -> list[dict[str, Any]]:
        """For each of one chunk of models, by the job's decision and evaluator."""
        job, scores = run.job, self._outputs(models, run, fits)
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
            if tuple(array.shape[:1]) != (len(models),):
                raise FlDpError(
                    f"summarise gave {name} the shape {tuple(array.shape)}, not (models, ...)"
                )
        if _by_client(run):
            right = predictions["held out"] == self._held_out.labels
            cells = 2 * (beside(right, run.owners) + 1) + right  # the first pair is for no client
            by_client = count(cells, 2 * (len(run.plan.sizes) + 1)).reshape(len(models), -1, 2)
            found["clients"] = {"right": by_client[:, 1:]}
        finite = namespace(models).isfinite(models).all(axis=1)
        found |= {"chosen": chosen, "weights": {"finite": finite}}
        return [
            {part: {name: a[place] for name, a in arrays.items()} for part, arrays in found.items()}
            for place in range(len(models))
        ]

    def _outputs(self, models: Array, run: Run, fits: Sequence[Memory | None]) -> Array:
        """With each model's recalibration, if it has one."""
        scores, task = self._engine.scores(models, held_out=True), run.job.task
        if not any(fits):
            return outputs_of(task, scores, None)
        each = [outputs_of(task, own, fit) for own, fit in zip(scores, fits, strict=True)]
        return namespace(scores).stack(each)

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

    def metrics(self, summaries: list[dict[str, Any]], run: Run) -> dict[str, float]:
        """On the host. Where each client has its own model, the mean over the clients."""
        each = [self._metrics(summary, run) for summary in summaries]
        with_rows = np.flatnonzero(run.plan.sizes)
        if len(each) == 1:
            found, by_client = each[0], summaries * len(with_rows)
        else:
            by_client = summaries
            found = {
                name: mean_of_defined(np.array([own[name] for own in each])) for name in each[0]
            }
        if _by_client(run):
            pairs = zip(with_rows, by_client, strict=True)
            right = np.array([summary["clients"]["right"][c] for c, summary in pairs])
            accuracies = ratio(right[:, 1], right.sum(axis=1))
            found["clients/accuracy_min"] = np.fmin.reduce(accuracies)
            found["clients/accuracy_mean"] = mean_of_defined(accuracies)
        found |= run.job.decision.metrics(self._validation, self._noise(run))
        chosen = by_client[run.largest]["chosen"]
        return found | {_DECISION + name: value for name, value in chosen.items()}

    def _metrics(self, summary: dict[str, Any], run: Run) -> dict[str, float]:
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

    def predictions(self, model: Array, run: Run) -> list[Array]:
        """Each held-out row's prediction and the task's columns, as in the run's last round."""
        scores = self._outputs(model[None], run, [run.state.memory.get(KEY)])[:, : self._count]
        last = chosen_in(run.state.history[-1])
        chosen = {name: beside(scores, np.array([value])) for name, value in last.items()}
        predicted = _predict(run, scores, chosen, self._held_out)
        return [predicted[0], {name: own[0] for name, own in run.job.task.columns(scores).items()}]


def _predict(run: Run, scores: Array, chosen: dict[str, Array], rows: HeldOut) -> Array:
    job = run.job
    return job.decision.predict(scores, chosen, rows) if chosen else job.task.predict(scores)


def _by_client(run: Run) -> bool:
    """Whether each client's accuracy on its own held-out rows is logged."""
    return run.owners is not None and run.data.test.values is None


def chosen_in(metrics: dict[str, float]) -> dict[str, float]:
    """What the decision chose in a round."""
    return {k.removeprefix(_DECISION): v for k, v in metrics.items() if k.startswith(_DECISION)}
