"""The round loop (McMahan et al. 2017), for a pack of jobs that share one engine."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fl_dp.engines.lane import Engine, Lane
from fl_dp.evaluation.fairness import fairness
from fl_dp.evaluation.utility import utility
from fl_dp.federated.run import Federation


def train(pack: Sequence[Federation], engine: Engine) -> Iterator[None]:
    """Advance every unfinished job by a round, and yield, until all have finished or failed."""
    while active := [federation for federation in pack if not federation.ended]:
        try:
            local = _train_locally(active, engine)
        except Exception:
            local = {}  # each job now trains alone, so that only the one at fault fails
        for federation in active:
            with _failing_alone(federation), np.errstate(all="ignore"):
                lanes, models = (local or _train_locally([federation], engine))[federation]
                _close_round(federation, lanes, models, engine)
        yield


@contextmanager
def _failing_alone(federation: Federation) -> Iterator[None]:
    """Record a failure on its job, whose state stays that of the last whole round."""
    before = copy.deepcopy(federation.state.memory), federation.state.weights
    try:
        yield
    except Exception as error:
        federation.state.memory, federation.state.weights = before
        cause = str(error) if isinstance(error, ArithmeticError) else repr(error)
        federation.failure = f"round {federation.rounds_done + 1}: {cause}"


def _train_locally(
    pack: Sequence[Federation], engine: Engine
) -> dict[Federation, tuple[list[Lane], np.ndarray | None]]:
    """One engine call for all the lanes of the jobs that train by SGD."""
    lanes = {federation: federation.lanes() for federation in pack}
    stepped = [federation for federation in pack if not federation.job.mechanism.solves]
    trained = engine.train([lane for federation in stepped for lane in lanes[federation]])
    ends = np.cumsum([len(lanes[federation]) for federation in stepped], dtype=int)
    models = dict(zip(stepped, np.split(trained, ends), strict=False))
    return {federation: (lanes[federation], models.get(federation)) for federation in pack}


def _close_round(
    federation: Federation, lanes: list[Lane], models: np.ndarray | None, engine: Engine
) -> None:
    job, data = federation.job, federation.data
    if models is None:
        models = np.array([job.mechanism.solve(federation, lane) for lane in lanes], np.float32)
    for lane, weights in zip(lanes, models, strict=True):
        weights[:] = job.mechanism.release(federation, lane, weights)
        job.audit.observe(federation, lane.streams.client, weights)
    shares = job.algorithm.shares(federation, engine)[[lane.streams.client for lane in lanes]]
    weights = job.mechanism.aggregate(federation, models, shares / shares.sum()).astype(np.float32)

    counts = engine.evaluate(weights[None])[0]
    if not (np.isfinite(weights).all() and math.isfinite(counts.loss)):
        raise ArithmeticError("the weights diverged; lower training.lr")
    metrics = utility(counts) | {"privacy/epsilon": float(federation.spent[federation.rounds_done])}
    if data.groups:
        metrics |= fairness(counts.outcomes, data.groups, data.privileged)
    if job.local_metrics:
        accuracies = [utility(local)["accuracy"] for local in engine.evaluate(models)]
        metrics["local/accuracy_mean"] = float(np.mean(accuracies))
    if federation.rounds_done + 1 == job.rounds:
        federation.state.weights = weights
        metrics |= job.audit.results(federation)
    federation.state.advance(weights, metrics)
