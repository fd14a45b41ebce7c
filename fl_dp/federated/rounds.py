"""The round loop, for a pack of jobs that share one engine. It waits for the device once a round.

A job that fails keeps the state of its last whole round, and the others go on.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fl_dp.arrays import fetch
from fl_dp.engines.chunks import chunk_size, train_in_chunks
from fl_dp.engines.lane import Engine, Lane, Trained, train_with_memory
from fl_dp.errors import FallbackWarning, FlDpError, first_line, with_place
from fl_dp.federated.audit import Audit
from fl_dp.federated.backend import Broadcast, Traffic
from fl_dp.federated.parts import Summing
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import Scorer, Scoring, Summary
from fl_dp.federated.server import State
from fl_dp.gate.query import Answers

T = TypeVar("T")


class _Outcome(NamedTuple):
    """What a round has made of one run, before the device has been waited for."""

    state: State
    models: Models
    answers: list[Answers]  # to each controller
    metrics: dict[str, float]  # those that need nothing from the device
    arrays: dict[str, Any]  # on the device, from which further metrics follow


def train(
    pack: Sequence[Run], engine: Engine | None, scorer: Scoring | None = None
) -> Iterator[None]:
    """Advance every unfinished job by a round, and yield, until all have finished or failed.

    Boosted trees have no engine. Nor do real sites, which train by themselves, and need a scorer
    that asks them.
    """
    scorer = scorer or Scorer(pack[0], engine)
    if engine:
        _each(pack, lambda run: run.move_to(engine))
    while active := [run for run in pack if not run.ended]:
        with np.errstate(all="ignore"):
            _one_round(active, scorer)
        yield


def _one_round(runs: list[Run], scorer: Scoring) -> None:
    outcomes: dict[Run, _Outcome] = {}
    for chunk in _in_chunks([member for run in runs for member in run.members]):
        outcomes |= _train_chunk(chunk, scorer)
    for run in runs:
        run.failure = next((member.failure for member in run.members if member.failure), "")
    models = {run: outcome.models for run, outcome in outcomes.items()}
    summaries = _summarise([run for run in runs if not run.failure], models, scorer)
    on_host = fetch(
        {
            run: [summary, [outcomes[member].arrays for member in run.members]]
            for run, summary in summaries.items()
        }
    )
    _each(on_host, lambda run: _close(run, outcomes, on_host[run][0], on_host[run][1], scorer))


def _each(runs: Iterable[Run], action: Callable[[Run], T]) -> dict[Run, T]:
    """The result of the action for each job for which it did not fail."""
    results = {}
    for run in runs:
        try:
            results[run] = action(run)
        except Exception as error:  # a user's part may raise anything
            _fail(run, error)
    return results


def _fail(run: Run, error: Exception) -> None:
    cause = str(error) if isinstance(error, ArithmeticError | FlDpError) else with_place(error)
    run.failure = f"round {run.rounds_done + 1}: {cause}"


def _in_chunks(runs: list[Run]) -> Iterator[list[Run]]:
    """Groups of runs whose clients' models together fit in a chunk, or else single runs."""
    chunk: list[Run] = []
    room = most = chunk_size(runs[0].state.weights.shape[-1])
    for run in runs:
        if chunk and len(run.clients) > room:
            yield chunk
            chunk, room = [], most
        chunk.append(run)
        room -= len(run.clients)
    yield chunk


def _train_chunk(runs: list[Run], scorer: Scoring) -> dict[Run, _Outcome]:
    broadcasts = _each(runs, Run.broadcast)
    if runs[0].has_trees:  # which take no steps, and are grown when `Run.models` is asked for them
        lanes: dict[Run, list[Lane]] = {run: [] for run in broadcasts}
        trained = {run: Trained(broadcast.weights[None]) for run, broadcast in broadcasts.items()}
    else:
        lanes = _each(broadcasts, lambda run: run.clients.lanes(broadcasts[run]))
        trained = _train_lanes(lanes)
    return _each(
        trained, lambda run: _receive(run, broadcasts[run], lanes[run], trained[run], scorer)
    )


def _train_lanes(lanes: dict[Run, list[Lane]]) -> dict[Run, Trained]:
    """Each job's models, from one engine call for all of them if that succeeds."""
    if sum(map(bool, lanes.values())) > 1:
        try:
            return _train_together(lanes)
        except Exception as error:  # the job at fault meets it again below, and is marked with it
            message = f"Jobs failed to train together ({first_line(error)}), so each trains alone."
            warnings.warn(message, FallbackWarning, stacklevel=1)
    return _each(lanes, lambda run: _train_alone(run, lanes[run]))


def _train_together(lanes: dict[Run, list[Lane]]) -> dict[Run, Trained]:
    engine = next(iter(lanes)).engine
    assert engine
    together = [lane for of_run in lanes.values() for lane in of_run]
    models, memories = train_with_memory(engine, together)
    ends = np.cumsum([len(of_run) for of_run in lanes.values()]).tolist()
    spans = {run: slice(end - len(lanes[run]), end) for run, end in zip(lanes, ends, strict=True)}
    return {run: Trained(models[span], memories[span]) for run, span in spans.items()}


def _train_alone(run: Run, lanes: list[Lane]) -> Trained:
    """A job's models. If they fill more than a chunk, they come in chunks where they may."""
    weights = run.state.weights
    if not (lanes and run.engine):
        return Trained(weights.reshape(-1, weights.shape[-1])[:0])
    if len(run.clients) > chunk_size(weights.shape[-1]) and _only_sums_models(run):
        return Trained(train_in_chunks(run.engine, lanes))
    return train_with_memory(run.engine, lanes)


def _only_sums_models(run: Run) -> bool:
    """Whether no part needs all of a round's models at once."""
    return (
        type(run.parts.aggregator).update is Summing.update
        and type(run.job.audit).observe is Audit.observe
        and not (run.parts.postprocessors or run.parts.of_a_step.are_set or run.job.local_metrics)
    )


def _receive(
    run: Run, broadcast: Broadcast, lanes: list[Lane], trained: Trained, scorer: Scoring
) -> _Outcome:
    """The server's half of the round, and the queries that follow it."""
    if run.parts.estimator:
        sent, state = None, run.estimate()
    else:
        run.clients.remember(lanes, trained)
        sent = run.clients.send(broadcast, trained.models)
        state = run.receive(broadcast, sent, lanes, trained)
    answers, models = run.ask_controllers(state), run.models(state, broadcast.number)

    metrics = _values_used(run, broadcast)
    arrays: dict[str, Any] = {"answers": [each.values for each in answers]}
    if hasattr(run.parts.aggregator, "metrics"):
        # Tables, such as one of weights for each client, stay on the device.
        remembered = state.memory["aggregator"].items()
        arrays["aggregator"] = {name: array for name, array in remembered if array.ndim < 2}
    if run.clients.memory:
        arrays["clients"] = run.simulation.metrics(broadcast.participants)
    if run.job.local_metrics and isinstance(scorer, Scorer):
        arrays["local"] = scorer.right_answers(sent)
    if broadcast.number == run.job.rounds and type(run.job.audit) is not Audit:
        arrays["audit"] = [models.shared, state.memory["audit"]]
    run.clients.require_drawn(broadcast)
    return _Outcome(state, models, answers, metrics, arrays)


def _values_used(run: Run, broadcast: Broadcast) -> dict[str, float]:
    """The round's rate and clip norm, after `auto`, steering and a schedule, if it has them."""
    assembly, steering, metrics = run.plan.assembly, broadcast.steering, {}
    if not (run.parts.solver or run.parts.estimator):
        metrics["training/lr"] = steering.step.lr
        if run.job.training.is_scheduled:
            metrics["training/peak_lr"] = run.job.training.lr
    if assembly.clips or (assembly.private and "clip_norm" in assembly.reads):
        metrics["training/clip_norm"] = steering.clip_norm
    return metrics


def _summarise(runs: list[Run], models: dict[Run, Models], scorer: Scoring) -> dict[Run, Summary]:
    """Each job's summary of its scores. Jobs that are alike are scored together."""
    alike: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        alike[scorer.kind(run, models[run])].append(run)
    summaries: dict[Run, Summary] = {}
    for chunk in (chunk for group in alike.values() for chunk in scorer.chunks(group)):
        try:
            summaries |= zip(chunk, scorer.summarise(chunk, models), strict=True)
        except Exception as error:  # a user's evaluator or model may raise anything
            for run in chunk:
                _fail(run, error)
    return summaries


def _close(
    run: Run,
    outcomes: dict[Run, _Outcome],
    summary: Summary,
    arrays_by_member: list[dict[str, Any]],
    scorer: Scoring,
) -> None:
    """Work out the round's metrics on the host, and advance the run and its folds.

    The metrics are those of the run itself, which is its first member.
    """
    states, of_members = [], []
    for member, arrays in zip(run.members, arrays_by_member, strict=True):
        outcome = outcomes[member]
        fetched = zip(outcome.answers, arrays["answers"], strict=True)
        answers = [on_device._replace(values=values) for on_device, values in fetched]
        state, of_controllers = member.server.control(outcome.state, answers)
        traffic = member.clients.close(run.rounds_done + 1)
        states.append(state)
        of_members.append(_total_traffic(member, traffic) | outcome.metrics | of_controllers)

    metrics = scorer.metrics(summary, run) | run.plan.metrics(run.rounds_done + 1) | of_members[0]
    arrays = arrays_by_member[0]
    if report := getattr(run.parts.aggregator, "metrics", None):
        metrics |= report(arrays["aggregator"])
    metrics |= arrays.get("clients", {})
    if "local" in arrays and isinstance(scorer, Scorer):
        metrics["local/accuracy_mean"] = scorer.mean_accuracy(arrays["local"])
    if "audit" in arrays:
        metrics |= run.job.audit.results(run.target, *arrays["audit"])
    for name, value in metrics.items():
        if np.ndim(value):
            raise FlDpError(f"the metric {name!r} has the shape {np.shape(value)}; log one number")
    metrics = {name: float(value) for name, value in metrics.items()}
    for member, state in zip(run.members, states, strict=True):
        member.advance(state, metrics)


def _total_traffic(run: Run, traffic: Traffic) -> dict[str, float]:
    """The run's traffic so far. Earlier rounds that logged none count as this one does."""
    added = {"communication/exchanges": traffic.exchanges, "communication/bytes": traffic.bytes}
    before = run.state.history[-1] if run.rounds_done else {}
    return {name: before.get(name, run.rounds_done * n) + n for name, n in added.items()}
