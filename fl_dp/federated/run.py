"""One job under way: its server, its backend of clients, its auditor, and its state."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.arrays import Array, beside, fetch
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.knots import continuous_curves
from fl_dp.engines.lane import Engine, Lane, Trained
from fl_dp.engines.trees import grow_trees
from fl_dp.federated import recalibration
from fl_dp.federated.audit import Target
from fl_dp.federated.backend import Backend, Broadcast
from fl_dp.federated.dealing import dealt_rows, owners_of_test_rows
from fl_dp.federated.job import Job
from fl_dp.federated.round import Memory
from fl_dp.federated.server import Server, State
from fl_dp.federated.simulated import SimulatedClients
from fl_dp.gate.query import Answers, Public, Query
from fl_dp.models.additive import Additive, Smoother
from fl_dp.models.fitted import Fitted, FittedNetwork, Head, fitted_with
from fl_dp.models.trees import FittedTrees, Forest
from fl_dp.streams import Secret, Streams
from fl_dp.tasks.task import Task

_FOLD, _WEIGHTS, _FINETUNING = "fold ", "weights", "finetuning"  # names in a checkpoint
_ESTIMATOR = "estimator"


class Models(NamedTuple):
    """What a run has trained so far, on its engine's device. `Run.fitted` makes a model of it."""

    shared: Array | FittedTrees  # the flat weights, or the trees of `model=trees`
    fit: Memory | None  # the shared model's recalibration
    own: Array  # (clients with rows, weights); None unless each client has a model of its own
    own_fit: Memory | None  # the recalibration of those models


class Fold(NamedTuple):
    """Says that a run is a fold of another: it trains without the rows of the fold `number`."""

    whole: "Run"
    number: int


class Run:
    """A job on simulated clients or, given `sites`, on real ones.

    With `dataset.folds` it trains on all the rows, and is scored by its `folds`. Those are the
    same job, once without each fold's rows.
    """

    def __init__(
        self,
        job: Job,
        source: Dataset,
        saved: State | None = None,
        *,
        sites: Backend | None = None,
        fold: Fold | None = None,
    ) -> None:
        """It goes on from `saved`. Of a state with no round done, it takes only the seed."""
        self.source, self.fold, self.failure = source, fold, ""
        self.engine: Engine | None = None
        seed = saved.seed if saved else job.seed
        if seed is None:
            seed = Secret(secrets.randbits(256))
        self._setup_streams = Streams(seed if job.setup_seed is None else job.setup_seed)

        self.clients: Backend = sites if sites is not None else self._simulate(job, seed)
        self.plan, self.data = self.clients.plan, self.clients.data
        self.job, self.parts = self.plan.job, self.plan.parts
        self.architecture = self.clients.architecture
        noise_of = self.simulation.gate.private_sum if sites is None else None
        self.server = Server(self.plan, self.data.groups, self._smoother(), noise_of)
        self.target = Target(
            source=source,
            data=self.data,
            clients=list(self.simulation) if sites is None else [],
            architecture=self.architecture,
            seed=seed,
            job=self.plan.assembly.view,
            parts=self.parts,
            trust=self.job.trust,
        )

        if not (saved and saved.history):
            saved = State(seed, self.architecture.initial(self._setup_streams))
        self.state = self._with_all_memory(saved)
        numbers = [] if fold or source.folds is None else np.unique(source.folds).tolist()
        self.folds = [
            Run(job, source, _state_of_fold(saved, number), fold=Fold(self, number))
            for number in numbers
        ]

    def _simulate(self, job: Job, seed: int) -> SimulatedClients:
        if not self.fold:
            dealt = dealt_rows(job, self.source, self._setup_streams)
            return SimulatedClients(job, self.source, dealt, seed, self._setup_streams)
        whole, folds = self.fold.whole.simulation, np.asarray(self.source.folds)
        # Where rows were released with noise, only those rows may be used.
        dealt = [client.rows for client in whole] if whole.plan.parts.row_release else whole.dealt
        dealt = [rows[folds[rows] != self.fold.number] for rows in dealt]
        return SimulatedClients(job, self.source, dealt, seed, self._setup_streams, whole)

    def _smoother(self) -> Smoother | None:
        model, encoding = self.job.model, self.data.encoding
        if not isinstance(model, Additive) or not model.smoothing:
            return None
        curves = continuous_curves(encoding) if model.smoothing == "auto" else encoding.curves
        if not curves:
            return None
        weight = model.smoothing_for(self.plan.path / self.job.rounds)
        return Smoother(curves, self.data.width, weight)

    def _with_all_memory(self, state: State) -> State:
        """The state without its folds' memory, and with the first value of whatever it lacks."""
        first = self.server.first_memory(state.weights)
        first["audit"] = self.job.audit.init(self.target)
        first |= self.clients.memory
        memory = {part: kept for part, kept in state.memory.items() if not part.startswith(_FOLD)}
        for part, fresh in first.items():
            memory[part] = fresh | memory.get(part, {})
        return replace(state, memory=memory)

    @property
    def simulation(self) -> SimulatedClients:
        """Its backend, for what only a simulation can do, such as looking at a client's rows."""
        assert isinstance(self.clients, SimulatedClients)
        return self.clients

    @property
    def dealt(self) -> list[np.ndarray]:
        """Each simulated client's training rows."""
        return self.simulation.dealt

    @property
    def members(self) -> list["Run"]:
        """All the runs that train for this job: itself, and its folds."""
        return [self, *self.folds]

    @property
    def whole_memory(self) -> dict[str, Memory]:
        """What a checkpoint keeps beside the weights: its memory, and its folds' states."""
        memory = dict(self.state.memory)
        for member in self.folds:
            assert member.fold
            of_fold = member.state.memory | {_WEIGHTS: {_WEIGHTS: member.state.weights}}
            for part, arrays in of_fold.items():
                memory[f"{_FOLD}{member.fold.number} {part}"] = arrays
        return memory

    @cached_property
    def owners(self) -> np.ndarray:
        """The simulated client of each of `data.test`, or -1."""
        if self.fold:
            return self.fold.whole.owners
        generator = self._setup_streams.generator("held-out owners")
        return owners_of_test_rows(self.job.partition, self.source, self.dealt, generator)

    @cached_property
    def has_real_clients(self) -> bool:
        """Whether the table itself says which client each held-out row belongs to."""
        return self.job.partition.held_out_owners(self.source) is not None

    @property
    def has_trees(self) -> bool:
        """Whether its model is boosted trees, which need no engine."""
        return isinstance(self.architecture, Forest)

    @cached_property
    def _trees(self) -> FittedTrees:
        """The trees that its one client grows in its one round.

        They follow from the rows and the seed, so a resumed run grows the same ones again, and no
        checkpoint holds them.
        """
        assert isinstance(self.architecture, Forest)
        (client,) = self.simulation
        streams = Streams(self.state.seed, client.index, 1)
        return grow_trees(self.architecture, self.data.train, client.rows, streams)

    @property
    def rounds_done(self) -> int:
        """The number of rounds that are in its state."""
        return len(self.state.history)

    @property
    def ended(self) -> bool:
        """Whether it has finished or failed."""
        return bool(self.failure) or self.rounds_done == self.job.rounds

    def move_to(self, engine: Engine) -> None:
        """Put the weights, and all memory but the controllers', on the engine's device."""
        if self.engine is engine:
            return
        for member in self.folds:
            member.move_to(engine)
        weights, saved = fetch([self.state.weights, self.state.memory])
        on_host = {controller.key for controller in self.parts.controllers}
        memory = {
            part: {name: engine.put(np.asarray(array)) for name, array in saved[part].items()}
            for part in saved.keys() - on_host
        }
        self.state = replace(self.state, weights=engine.put(weights), memory=saved | memory)
        self.engine, self.target = engine, replace(self.target, engine=engine)
        self.clients.move_to(engine)
        self.clients.memory = {part: self.state.memory[part] for part in self.clients.memory}

    def broadcast(self) -> Broadcast:
        """The server's request for the next round."""
        return self.server.broadcast(self.state)

    def receive(
        self, broadcast: Broadcast, sent: Array, lanes: Sequence[Lane], trained: Trained
    ) -> State:
        """The next state, from the models that were sent. It holds once it is given to `advance`.

        After the last round, it has the recalibration and any models of the clients' own. Only the
        audit is shown the `lanes`, and what they had `trained` before any postprocessor.
        """
        number, statistics = broadcast.number, None
        if query := self.parts.query:
            statistics = self._ask(query, Public(number, broadcast.weights))
        round = self.server.round(self.state, broadcast)
        target = replace(self.target, lanes=lanes, trained=trained)
        observed = self.job.audit.observe(target, sent, round, self.state.memory["audit"])
        state = self.server.update(self.state, broadcast, sent, statistics)
        memory = state.memory | {"audit": observed}
        if number == self.job.rounds:
            model = self.models(state, number).shared
            if self.plan.assembly.calibration_share:
                memory[recalibration.KEY] = self._recalibration(model)
            if self.parts.finetuning:
                models = self.simulation.finetuned(model, broadcast.steering)
                memory[_FINETUNING] = {"models": models}
        return replace(state, memory=memory | self.clients.memory)

    def estimate(self) -> State:
        """The state after the one round of a job with an estimator, which is shown no row."""
        estimator, state = self.parts.estimator, self.state
        assert estimator
        weights, memory = estimator.fit(
            self.clients.ask,
            Public(1, state.weights),
            self.data.without_rows(),
            self.job.task,
            self.plan.assembly.unit == "person",
        )
        weights = beside(state.weights, weights)
        return replace(state, weights=weights, memory=state.memory | {_ESTIMATOR: memory})

    def effects(self) -> pd.DataFrame | None:
        """The table of effects of a finished job, or None if no estimator fitted it."""
        if not (estimator := self.parts.estimator):
            return None
        memory, private = fetch(self.state.memory[_ESTIMATOR]), self.plan.assembly.private
        return estimator.effects(memory, self.data.without_rows(), self.job.task, private)

    def ask_controllers(self, state: State) -> list[Answers]:
        """The answers to each controller, about the state that `receive` gave."""
        number = len(state.history) + 1
        return [
            self._ask(each, Public(number, state.weights, each.public(state.memory[each.key])))
            for each in self.parts.controllers
        ]

    def _ask(self, statistic: Query, public: Public) -> Answers:
        assembly = self.plan.assembly
        share = statistic.budget_share / assembly.statistics_share if assembly.private else 1.0
        return self.clients.ask(statistic, public, share)

    def _recalibration(self, model: Array) -> Memory:
        return recalibration.recalibrate(
            self.clients.ask,
            self.job.task,
            Public(self.job.rounds, model),
            self.plan.outputs,
            steepest=1.0 if self.plan.may_overfit else np.inf,
        )

    def models(self, state: State, rounds_done: int) -> Models:
        """The models that are scored and stored, in a state that has so many rounds."""
        if self.has_trees:
            return Models(self._trees, None, None, None)
        model, fit = self.server.model(state, rounds_done), state.memory.get(recalibration.KEY)
        if model.ndim > 1:
            sizes = np.array([client.size for client in self.plan.with_rows])
            return Models(self.job.algorithm.shared(model, sizes), fit, model, fit)
        finetuned = state.memory.get(_FINETUNING, {}).get("models")
        # Steps without clipping mend the risks by themselves.
        clipped = self.plan.assembly.clips and self.plan.assembly.covers_own_models
        return Models(model, fit, finetuned, fit if clipped else None)

    def fitted(self, trained: np.ndarray | FittedTrees, fit: Memory | None) -> Fitted:
        """Make a model that stands alone, from one of `models` and its recalibration on the host.

        It takes the table's features, without an audit's, and its scores are those after the task's
        link and the recalibration.
        """
        model: Fitted
        if isinstance(trained, FittedTrees):
            model = trained
        else:
            model = fitted_with(self.architecture, trained, self.source.width)
        if self.source.stretch is not None:
            assert isinstance(model, FittedNetwork)
            model = model.with_stretch(self.source.stretch)
        task = self.job.task
        if not fit and type(task).link is Task.link:
            return model
        outputs_of = partial(recalibration.outputs_of, task, fit=fit)
        return model.with_head(Head.of(outputs_of, self.plan.outputs))

    def advance(self, state: State, metrics: dict[str, float]) -> None:
        """Take this state as the run's, with one more round that had these metrics."""
        now = time.time_ns() // 1_000_000
        self.state = replace(state, history=(*state.history, metrics), times=(*state.times, now))


def _state_of_fold(whole: State, number: int) -> State:
    """One fold's state, from a state whose memory is a `Run.whole_memory`."""
    prefix = f"{_FOLD}{number} "
    memory = {
        part.removeprefix(prefix): arrays
        for part, arrays in whole.memory.items()
        if part.startswith(prefix)
    }
    weights = memory.pop(_WEIGHTS, {}).get(_WEIGHTS, whole.weights)
    return replace(whole, weights=weights, memory=memory)
