"""Runs a job whose mechanism or algorithm has hooks. They work in NumPy, so on a GPU this waits
for the device at every call."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fl_dp.arrays import Array, beside, fetch
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import ClientStep, Engine, Lane
from fl_dp.evaluation.decision import predict
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.tally import Tally
from fl_dp.federated.context import Memory, Round
from fl_dp.federated.job import Job
from fl_dp.federated.parts import WeightedMean
from fl_dp.federated.run import SHARED_MEMORY, Run, State
from fl_dp.methods.released import hooks
from fl_dp.methods.released.settings import as_written, job_view, overrides


def has_hooks(job: Job) -> bool:
    return any(as_written(part) is not part for part in (job.mechanism, job.algorithm))


def start_run(job: Job, data: Dataset, saved: State | None = None) -> Run:
    return (HookedRun if has_hooks(job) else Run)(job, data, saved)


class HookedRun(Run):
    def __init__(self, job: Job, source: Dataset, saved: State | None = None) -> None:
        self._mechanism, algorithm = as_written(job.mechanism), as_written(job.algorithm)
        self._algorithm = algorithm if isinstance(algorithm, hooks.FedAvg) else None
        super().__init__(job, source, saved)

    def _release_rows(self) -> Dataset:
        federation = self._federation = _Federation(self)
        if overrides(self._mechanism, "prepare"):
            # Other jobs share the rows, and the hook may change them in place.
            train, test = copy.deepcopy((self.data.train, self.data.test))
            federation.data = replace(self.data, train=train, test=test)
            federation.data = self._mechanism.prepare(federation)
            self.state = self._with_hooks_memory(self.state)
        else:
            federation.data = super()._release_rows()
        return federation.data

    def _with_hooks_memory(self, state: State) -> State:
        kept = copy.deepcopy(self._federation.state.memory)
        return replace(state, memory=state.memory | {SHARED_MEMORY: kept})

    def begin_round(self) -> Round:
        self._federation.show(self.state)
        self._federation.round = super().begin_round()
        return self._federation.round

    def _participants(self, round: Round) -> list[int]:
        if overrides(self._mechanism, "participants"):
            return list(self._mechanism.participants(self._federation))
        return super()._participants(round)

    def lanes(self, round: Round) -> list[Lane]:
        """From the federation, whose `clients` and `plans` a hook may have changed."""
        lanes = enumerate(self._federation.lanes())
        return [_for_engine(lane, round.start(place), self.parts.step) for place, lane in lanes]

    def solve(self, round: Round) -> Array:
        if not isinstance(self._mechanism, hooks.Mechanism):
            return super().solve(round)
        models = [self._mechanism.solve(self._federation, x) for x in self._federation.lanes()]
        return beside(
            round.weights, np.array(models, np.float32).reshape(-1, round.weights.shape[-1])
        )

    def send(self, models: Array, round: Round) -> Array:
        if overrides(self._mechanism, "release"):
            sent = np.array(fetch(models))
            for lane, weights in zip(self._federation.lanes(), sent, strict=True):
                weights[:] = self._mechanism.release(self._federation, lane, weights)
            models = beside(models, sent)
        return super().send(models, round)

    def serve(self, models: Array, round: Round) -> State:
        return self._with_hooks_memory(super().serve(models, round))

    def _with_statistics(self, round: Round) -> Round:
        return round if self._algorithm else super()._with_statistics(round)

    def _aggregate(self, models: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        aggregator, federation = self.parts.aggregator, self._federation
        combines = overrides(self._mechanism, "aggregate")
        if self._algorithm:
            assert self.engine
            shares = self._algorithm.shares(federation, _Engine(self.engine, self))
        if not (isinstance(aggregator, WeightedMean) and (self._algorithm or combines)):
            return super()._aggregate(models, round, memory)
        if not self._algorithm:
            shares, memory = aggregator.shares(round, memory)
        shares = np.asarray(fetch(shares))[list(round.participants)]
        mechanism = self._mechanism if combines else hooks.Mechanism()
        weights = mechanism.aggregate(federation, fetch(models), shares / shares.sum())
        return beside(models, np.asarray(weights, float)) - round.weights, memory


def _for_engine(lane: hooks.Lane, start: Array, usual: ClientStep) -> Lane:
    step = replace(
        usual,
        lr=lane.lr,
        l2=lane.l2,
        class_weights=tuple(lane.class_weights),
        proximal=lane.proximal,
    )
    return Lane(start, np.array(lane.rows), lane.schedule, lane.streams, step)


class _Federation(hooks.Federation):
    round: Round

    def __init__(self, run: Run) -> None:
        self._step, self.job = run.parts.step, job_view(run.job)
        self.source, self.data, self.architecture = run.source, run.data, run.architecture
        self.clients = [client.rows for client in run.clients]
        self.sizes = np.array([client.size for client in run.clients])
        self.holders = [client.index for client in run.holders]
        self.plans = [hooks.ClientPlan(c.schedule, c.ledger.training) for c in run.clients]
        self.statistics, self.spent = run.holders[0].ledger.statistics, run.spent
        self.show(run.state)

    def show(self, state: State) -> None:
        memory = copy.deepcopy(state.memory.get(SHARED_MEMORY, {}))
        weights, history = np.array(fetch(state.weights)), list(state.history)
        self.state = hooks.State(state.seed, weights, history, list(state.times), memory)

    def lanes(self) -> list[hooks.Lane]:
        step, weights, lanes = self._step, self.state.weights, []
        numbers = step.lr, step.l2, step.proximal, step.weight_by_class(len(self.data.classes))
        chosen = self.round.participants if hasattr(self, "round") else self.holders
        for place, client in enumerate(chosen):
            start = weights if weights.ndim == 1 else weights[place]
            rows, schedule = self.clients[client], self.plans[client].schedule
            lanes.append(hooks.Lane(start, rows, schedule, self.streams(client), *numbers))
        return lanes


class _Engine:
    def __init__(self, engine: Engine, run: Run) -> None:
        self._engine, self._run = engine, run

    def _put(self, weights: np.ndarray) -> Array:
        return self._engine.put(np.asarray(weights, np.float32))

    def train(self, lanes: Sequence[hooks.Lane]) -> np.ndarray:
        if not lanes:
            return np.empty((0, len(self._run.state.weights)), np.float32)
        step = self._run.parts.step
        return fetch(self._engine.train([_for_engine(x, self._put(x.start), step) for x in lanes]))

    def _scores(self, weights: np.ndarray, held_out: bool) -> np.ndarray:
        return fetch(self._engine.scores(self._put(weights[None]), held_out=held_out))

    def evaluate(self, models: np.ndarray) -> list[Tally]:
        data, loss = self._run.data, self._run.architecture.loss
        rows = HeldOut.of(data, data.test, loss, np.asarray)
        scores = (self._scores(each, True) for each in models)
        found = [Evaluator().summarise(each, predict(each), rows) for each in scores]
        return [Tally(x["confusion"][0], x["outcomes"][0], float(x["loss"][0])) for x in found]

    def predict(self, weights: np.ndarray, *, held_out: bool) -> np.ndarray:
        return predict(self._scores(weights, held_out))[0]
