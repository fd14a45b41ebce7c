"""The round loop, for a pack of jobs that share one engine. It waits for the device once a round.

A job that fails keeps the state of its last whole round, and the others go on.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from fl_dp.arrays import Array, fetch, namespace
from fl_dp.engines.chunks import chunk_size, train_in_chunks
from fl_dp.engines.lane import Engine, Lane
from fl_dp.errors import FallbackWarning, FlDpError, first_line
from fl_dp.federated.audit import Audit
from fl_dp.federated.parts import Summing
from fl_dp.federated.recalibration import KEY
from fl_dp.federated.round import Memory
from fl_dp.federated.run import Run
from fl_dp.federated.scoring import Scorer
from fl_dp.federated.server import State
from fl_dp.federated.statistics import Answers
from fl_dp.federated.traffic import traffic
from fl_dp.identity import value_key

T = TypeVar("T")


def train(pack: Sequence[Run], engine: Engine) -> Iterator[None]:
    """Advance every unfinished job by a round, and yield, until all have finished or failed."""
    scorer = Scorer(pack[0], engine)
    _each(pack, lambda run: run.move_to(engine))
    while active := [run for run in pack if not run.ended]:
        with np.errstate(all="ignore"):
            if small := [run for run in active if not _large(run)]:
                _one_round(small, engine, scorer)
            for run in filter(_large, active):
                _one_round([run], engine, scorer)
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


def _one_round(runs: list[Run], engine: Engine, scorer: Scorer) -> None:
    broadcasts = _each(runs, Run.broadcast)
    lanes = _each(broadcasts, lambda run: run.clients.lanes(broadcasts[run]))
    trained = _train_lanes(lanes, engine)
    replies = _each(trained, lambda run: run.clients.reply(broadcasts[run], trained[run]))
    states = _each(replies, lambda run: run.receive(broadcasts[run], replies[run]))
    models = _each(states, lambda run: run.server.model(states[run], run.rounds_done + 1))
    states = _each(models, lambda run: run.recalibrated(states[run], models[run]))
    asked = _each(states, lambda run: run.clients.answer(run.server.question(states[run])))
    summaries = _summarise({run: models[run] for run in asked}, states, scorer)
    for run, summary in summaries.items():
        query = replies[run].statistics
        summary["traffic"] = traffic(
            run.plan,
            run.rounds_done + 1,
            math.prod(query.values.shape[1:]) if query else 0,
            [math.prod(answers.values.shape[1:]) for answers in asked[run]],
        )
        summary["answers"] = [answers.values for answers in asked[run]]
        if (clip_norm := broadcasts[run].steering.clip_norm) != run.job.privacy.clip_norm:
            summary["steered"] = {"training/clip_norm": clip_norm}
        if hasattr(run.parts.aggregator, "metrics"):
            summary["aggregator"] = _small(states[run].memory["aggregator"])
        if run.job.local_metrics:
            summary["local"] = scorer.right_answers(replies[run].models)
        if run.rounds_done + 1 == run.job.rounds:
            summary["audit"] = [run.one_model(models[run]), states[run].memory["audit"]]
    on_host = fetch(summaries)
    _each(on_host, lambda run: _close(run, states[run], asked[run], on_host[run], scorer))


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


def _summarise(
    models: dict[Run, Array], states: dict[Run, State], scorer: Scorer
) -> dict[Run, dict[str, Any]]:
    """Of each job's model, or of each of its clients' own. Like jobs are scored together."""
    alike: dict[object, list[tuple[Run, Array]]] = defaultdict(list)
    for run, own in models.items():
        way = (
            run.job.task,
            run.job.decision,
            run.job.metrics,
            run.owners is not None and run.job.partition,
        )
        # Noise on the validation rows is each run's own.
        alike[run if run.job.decision.charged else value_key(way)] += [
            (run, model) for model in own.reshape(-1, own.shape[-1])
        ]
    summaries: dict[Run, dict[str, Any]] = {run: {"models": []} for run in models}
    for chunk in (chunk for group in alike.values() for chunk in scorer.chunks(group)):
        runs, weights = zip(*chunk, strict=True)
        try:
            fits = [states[run].memory.get(KEY) for run in runs]
            found = scorer.summarise(namespace(weights[0]).stack(weights), runs[0], fits)
        except Exception as error:  # a user's evaluator or model may raise anything
            for run in runs:
                _fail(run, error)
        else:
            for run, summary in zip(runs, found, strict=True):
                summaries[run]["models"].append(summary)
    return {run: summary for run, summary in summaries.items() if not run.failure}


def _close(
    run: Run, state: State, asked: list[Answers], summary: dict[str, Any], scorer: Scorer
) -> None:
    metrics = scorer.metrics(summary["models"], run) | run.plan.metrics(run.rounds_done + 1)
    answers = [each._replace(values=v) for each, v in zip(asked, summary["answers"], strict=True)]
    state, of_controllers = run.server.control(state, answers)
    metrics |= summary["traffic"] | summary.get("steered", {}) | of_controllers
    if "aggregator" in summary:
        metrics |= cast(Any, run.parts.aggregator).metrics(summary["aggregator"])
    if "local" in summary:
        metrics["local/accuracy_mean"] = scorer.mean_accuracy(summary["local"])
    if "audit" in summary:
        metrics |= run.job.audit.results(run.target, *summary["audit"])
    run.advance(state, {name: float(value) for name, value in metrics.items()})
