"""The round loop, for a pack of jobs that share one engine. It waits for the device once a round.

A job that fails keeps the state of its last whole round, and the others go on.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fl_dp.arrays import Array, fetch, namespace
from fl_dp.engines.lane import Engine, Lane
from fl_dp.errors import FallbackWarning, first_line
from fl_dp.evaluation.evaluator import HeldOut, predict
from fl_dp.federated.round import Round
from fl_dp.federated.run import Run, State
from fl_dp.identity import value_key
from fl_dp.models.losses import loss_of

T = TypeVar("T")

_MOST_SCORES = 2**22  # held at a time


def train(pack: Sequence[Run], engine: Engine) -> Iterator[None]:
    """Advance every unfinished job by a round, and yield, until all have finished or failed."""
    held_out = HeldOut.of(pack[0].data, loss_of(pack[0].architecture.hinge), engine.put)
    _each(pack, lambda run: run.move_to(engine))
    while active := [run for run in pack if not run.ended]:
        with np.errstate(all="ignore"):
            _one_round(active, engine, held_out)
        yield


def _one_round(runs: list[Run], engine: Engine, held_out: HeldOut) -> None:
    rounds = _each(runs, lambda run: run.begin_round())
    trained = _train_locally(rounds, engine)
    sent = _each(trained, lambda run: run.send(trained[run], rounds[run]))
    states = _each(sent, lambda run: run.serve(sent[run], rounds[run]))
    models = _each(states, lambda run: run.model(states[run], rounds[run].number))
    summaries = _summarise(models, engine, held_out)
    for run, summary in summaries.items():
        if run.job.local_metrics:
            summary["local"] = _right_answers(sent[run], engine, held_out)
        if rounds[run].number == run.job.rounds:
            summary["audit"] = [models[run], states[run].memory["audit"]]
    on_host = fetch(summaries)
    _each(on_host, lambda run: _close(run, states[run], on_host[run], held_out))


def _each(runs: Iterable[Run], action: Callable[[Run], T]) -> dict[Run, T]:
    """The results of the jobs for which the action did not fail."""
    results = {}
    for run in runs:
        try:
            results[run] = action(run)
        except Exception as error:  # a user's part may raise anything
            _fail(run, error)
    return results


def _fail(run: Run, error: Exception) -> None:
    cause = str(error) if isinstance(error, ArithmeticError) else repr(error)
    run.failure = f"round {run.rounds_done + 1}: {cause}"


def _train_locally(rounds: dict[Run, Round], engine: Engine) -> dict[Run, Array]:
    """Each job's models. All that train by SGD share one engine call."""
    solved = _each([run for run in rounds if run.parts.solver], lambda run: run.solve(rounds[run]))
    lanes = {run: run.lanes(round) for run, round in rounds.items() if not run.parts.solver}

    def alone(run: Run) -> Array:
        return engine.train(lanes[run]) if lanes[run] else rounds[run].weights[None][:0]

    if sum(map(bool, lanes.values())) > 1:
        try:
            return solved | _train_together(lanes, engine)
        except Exception as error:  # the job at fault meets it again below, and is marked with it
            message = f"Jobs failed to train together ({first_line(error)}), so each trains alone."
            warnings.warn(message, FallbackWarning, stacklevel=1)
    return solved | _each(lanes, alone)


def _train_together(lanes: dict[Run, list[Lane]], engine: Engine) -> dict[Run, Array]:
    trained = engine.train([lane for own in lanes.values() for lane in own])
    ends = np.cumsum([len(own) for own in lanes.values()]).tolist()
    return {run: trained[end - len(lanes[run]) : end] for run, end in zip(lanes, ends, strict=True)}


def _chunks(models: Any, held_out: HeldOut) -> list[Any]:
    size = max(_MOST_SCORES // math.prod(held_out.one_hot.shape), 1)
    return [models[first : first + size] for first in range(0, len(models), size)]


def _summarise(
    models: dict[Run, Array], engine: Engine, held_out: HeldOut
) -> dict[Run, dict[str, Any]]:
    """Jobs that have the same evaluator are scored together."""
    alike, summaries = defaultdict(list), {}
    for run in models:
        alike[value_key(run.job.metrics)].append(run)
    for runs in (chunk for group in alike.values() for chunk in _chunks(group, held_out)):
        xp = namespace(models[runs[0]])
        stacked = xp.stack([models[run] for run in runs])
        try:
            found = runs[0].job.metrics.summarise(engine.scores(stacked, held_out=True), held_out)
            finite = xp.isfinite(stacked).all(axis=1)
            for place, run in enumerate(runs):
                own = {name: array[place] for name, array in found.items()}
                summaries[run] = {"evaluator": own, "finite": finite[place]}
        except Exception as error:  # a user's evaluator or model may raise anything
            for run in runs:
                _fail(run, error)
    return summaries


def _right_answers(models: Array, engine: Engine, held_out: HeldOut) -> list[Array]:
    predictions = (
        predict(engine.scores(some, held_out=True)) for some in _chunks(models, held_out)
    )
    return [(each == held_out.labels).sum(axis=1) for each in predictions]


def _close(run: Run, state: State, summary: dict[str, Any], held_out: HeldOut) -> None:
    metrics = run.job.metrics.metrics(summary["evaluator"], held_out)
    if not (summary["finite"] and math.isfinite(metrics.get("loss", 0.0))):
        raise ArithmeticError("the weights diverged; lower training.lr")
    metrics["privacy/epsilon"] = run.spent[run.rounds_done]
    if "local" in summary:
        right = np.concatenate(summary["local"] or [[np.nan]])
        metrics["local/accuracy_mean"] = right.mean() / len(held_out.labels)
    if "audit" in summary:
        metrics |= run.job.audit.results(run.target, *summary["audit"])
    run.advance(state, {name: float(value) for name, value in metrics.items()})
