"""The round loop, for a pack of jobs that share one engine. It waits for the device once a round.

A job that fails keeps the state of its last whole round, and the others go on.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fl_dp.arrays import Array, fetch
from fl_dp.engines.chunks import chunk_size, train_in_chunks
from fl_dp.engines.lane import Engine, Lane
from fl_dp.errors import FallbackWarning, FlDpError, first_line
from fl_dp.federated.audit import Audit
from fl_dp.federated.messages import Broadcast
from fl_dp.federated.parts import Summing
from fl_dp.federated.round import Memory
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import Scorer, Summary, in_pieces
from fl_dp.federated.server import State
from fl_dp.federated.statistics import Answers
from fl_dp.federated.traffic import traffic
from fl_dp.identity import value_key

T = TypeVar("T")


def train(pack: Sequence[Run], engine: Engine, scorer: Scorer | None = None) -> Iterator[None]:
    """Advance every unfinished job by a round, and yield, until all have finished or failed."""
    scorer = scorer or Scorer(pack[0], engine)
    _each(pack, lambda run: run.move_to(engine))
    while active := [run for run in pack if not run.ended]:
        with np.errstate(all="ignore"):
            _one_round(active, engine, scorer)
        yield


def _large(run: Run) -> bool:
    """Whether its clients' models fill more than a chunk. It then shares no engine call."""
    return len(run.clients) > chunk_size(run.state.weights.shape[-1])


def _only_sums_models(run: Run) -> bool:
    """Whether no part needs all of a round's models at once."""
    return (
        type(run.parts.aggregator).update is Summing.update
        and type(run.job.audit).observe is Audit.observe
        and not (run.parts.postprocessors or run.job.local_metrics)
    )


class _Step(NamedTuple):
    """What a round has made of one run, before it is scored."""

    state: State
    models: Models
    answers: list[Answers]
    logged: dict[str, Any]  # arrays on the device, from which metrics follow


def _one_round(runs: list[Run], engine: Engine, scorer: Scorer) -> None:
    steps: dict[Run, _Step] = {}
    for some in _in_chunks([member for run in runs for member in run.members]):
        steps |= _steps(some, engine, scorer)
    for run in runs:
        run.failure = next((member.failure for member in run.members if member.failure), "")
    models = {run: step.models for run, step in steps.items()}
    summaries = {
        run: [summary, [steps[member].logged for member in run.members]]
        for run, summary in _summarise(
            [run for run in runs if not run.failure], models, scorer
        ).items()
    }
    on_host = fetch(summaries)
    _each(on_host, lambda run: _close(run, steps, on_host[run][0], on_host[run][1], scorer))


def _in_chunks(runs: list[Run]) -> Iterator[list[Run]]:
    """Runs whose clients' models together fill at most a chunk, or else one run."""
    some: list[Run] = []
    room = most = chunk_size(runs[0].state.weights.shape[-1])
    for run in runs:
        if some and len(run.clients) > room:
            yield some
            some, room = [], most
        some.append(run)
        room -= len(run.clients)
    yield some


def _steps(runs: list[Run], engine: Engine, scorer: Scorer) -> dict[Run, _Step]:
    broadcasts = _each(runs, Run.broadcast)
    lanes = _each(broadcasts, lambda run: run.clients.lanes(broadcasts[run]))
    trained = _train_lanes(lanes, engine)
    return _each(trained, lambda run: _step(run, broadcasts[run], trained[run], scorer))


def _step(run: Run, broadcast: Broadcast, trained: Array, scorer: Scorer) -> _Step:
    reply, number = run.clients.reply(broadcast, trained), broadcast.number
    state = run.receive(broadcast, reply)
    model = run.models(state, number).shared
    state = run.finetuned(run.recalibrated(state, model), model, broadcast)
    answers, models = run.clients.answer(run.server.question(state)), run.models(state, number)
    sizes = [
        math.prod(each.values.shape[1:]) if each else 0 for each in (reply.statistics, *answers)
    ]
    logged: dict[str, Any] = {"answers": [each.values for each in answers]}
    logged["metrics"] = traffic(run.plan, number, sizes[0], sizes[1:])
    if (clip_norm := broadcast.steering.clip_norm) != run.job.privacy.clip_norm:
        logged["metrics"]["training/clip_norm"] = clip_norm
    if hasattr(run.parts.aggregator, "metrics"):
        logged["aggregator"] = _small(state.memory["aggregator"])
    if run.job.local_metrics:
        logged["local"] = scorer.right_answers(reply.models)
    if number == run.job.rounds and type(run.job.audit) is not Audit:
        logged["audit"] = [models.shared, state.memory["audit"]]
    return _Step(state, models, answers, logged)


def _small(memory: Memory) -> Memory:
    """Tables, such as one of weights for each client, stay on the device."""
    return {name: array for name, array in memory.items() if array.ndim < 2}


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
    cause = str(error) if isinstance(error, ArithmeticError | FlDpError) else repr(error)
    run.failure = f"round {run.rounds_done + 1}: {cause}"


def _train_lanes(lanes: dict[Run, list[Lane]], engine: Engine) -> dict[Run, Array]:
    """Each job's models, from one engine call for all of them."""

    def alone(run: Run) -> Array:
        if lanes[run] and _large(run) and _only_sums_models(run):
            return train_in_chunks(engine, lanes[run])
        none = run.state.weights.reshape(-1, run.state.weights.shape[-1])[:0]
        return engine.train(lanes[run]) if lanes[run] else none

    if sum(map(bool, lanes.values())) > 1:
        try:
            return _train_together(lanes, engine)
        except Exception as error:  # the job at fault meets it again below, and is marked with it
            message = f"Jobs failed to train together ({first_line(error)}), so each trains alone."
            warnings.warn(message, FallbackWarning, stacklevel=1)
    return _each(lanes, alone)


def _train_together(lanes: dict[Run, list[Lane]], engine: Engine) -> dict[Run, Array]:
    trained = engine.train([lane for own in lanes.values() for lane in own])
    ends = np.cumsum([len(own) for own in lanes.values()]).tolist()
    return {run: trained[end - len(lanes[run]) : end] for run, end in zip(lanes, ends, strict=True)}


def _summarise(runs: list[Run], models: dict[Run, Models], scorer: Scorer) -> dict[Run, Summary]:
    """Like jobs that each have one model are scored together."""
    alike: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        job = run.job
        way = job.task, job.decision, job.metrics, run.has_real_clients and job.partition
        # Noise on the validation rows is each run's own.
        apart = job.decision.charged or in_pieces(run, models)
        alike[run if apart else value_key(way)].append(run)
    summaries: dict[Run, Summary] = {}
    for some in (chunk for group in alike.values() for chunk in scorer.chunks(group)):
        try:
            summaries |= zip(some, scorer.summarise(some, models), strict=True)
        except Exception as error:  # a user's evaluator or model may raise anything
            for run in some:
                _fail(run, error)
    return summaries


def _close(
    run: Run,
    steps: dict[Run, _Step],
    summary: Summary,
    logged: list[dict[str, Any]],
    scorer: Scorer,
) -> None:
    """`logged` is each member's, on the host. The job's metrics are those of the first."""
    controlled = [
        member.server.control(
            steps[member].state,
            [
                a._replace(values=v)
                for a, v in zip(steps[member].answers, own["answers"], strict=True)
            ],
        )
        for member, own in zip(run.members, logged, strict=True)
    ]
    metrics, own = scorer.metrics(summary, run) | run.plan.metrics(run.rounds_done + 1), logged[0]
    metrics |= own["metrics"] | controlled[0][1]
    if "aggregator" in own:
        metrics |= cast(Any, run.parts.aggregator).metrics(own["aggregator"])
    if "local" in own:
        metrics["local/accuracy_mean"] = scorer.mean_accuracy(own["local"])
    if "audit" in own:
        metrics |= run.job.audit.results(run.target, *own["audit"])
    metrics = {name: float(value) for name, value in metrics.items()}
    for member, (state, _) in zip(run.members, controlled, strict=True):
        member.advance(state, metrics)
