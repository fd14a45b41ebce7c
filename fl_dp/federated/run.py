"""One job as a simulation: its plan, clients, server and auditor, in one process."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.arrays import Array, fetch
from fl_dp.data.dataset import Dataset
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import kept_together
from fl_dp.engines.lane import Engine
from fl_dp.federated import finetuning
from fl_dp.federated.assembly import assemble
from fl_dp.federated.audit import Target
from fl_dp.federated.clients import Clients
from fl_dp.federated.job import Job
from fl_dp.federated.messages import Broadcast, Reply
from fl_dp.federated.owners import owners_of_test_rows
from fl_dp.federated.plan import Sizes, plan
from fl_dp.federated.recalibration import KEY, STEPS, recalibrate
from fl_dp.federated.round import Memory
from fl_dp.federated.server import Server, State
from fl_dp.federated.statistics import key_of
from fl_dp.models.additive import Additive, Smoother
from fl_dp.streams import Secret, Streams

_ROWS_OF_A_PLANTED_PERSON = 4
_FOLD, _WEIGHTS = "fold ", "weights"  # in a checkpoint


def budgets_by_client(job: Job, data: Dataset) -> dict[int, float]:
    """`privacy.budgets`, with each client's number in place of its name."""
    budgets = job.privacy.budgets if "epsilon" in job.mechanism.reads else {}
    names = job.partition.names(data, job.nodes) if budgets else []
    return {
        names.index(cells.find(name, names, "privacy.budgets", "client")): epsilon
        for name, epsilon in budgets.items()
    }


def _people(source: Dataset, planted: int, copies: int) -> np.ndarray:
    """Whose each training row is, those that an audit planted too."""
    return np.concatenate([source.people, len(source.train) + np.tile(np.arange(planted), copies)])


def _units(rows: np.ndarray, people: np.ndarray | None) -> int:
    return len(rows if people is None else np.unique(people[rows]))


def _dealt(job: Job, source: Dataset, streams: Streams) -> list[np.ndarray]:
    """Each client's rows."""
    dealt = job.partition.deal(source, job.nodes, streams.generator("partition"))
    return kept_together(dealt, source.people) if source.person else dealt


def smoother_of(job: Job, data: Dataset) -> Smoother | None:
    if isinstance(job.model, Additive) and job.model.smoothing and data.encoding.curves:
        return Smoother(data.encoding.curves, data.width, job.model.smoothing)
    return None


def _outside(whole: "Run", fold: int) -> list[np.ndarray]:
    """Each client's rows outside a fold. Where rows were released, only those may be used."""
    assert whole.source.folds is not None
    dealt = [client.rows for client in whole.clients] if whole.parts.row_release else whole.dealt
    return [rows[whole.source.folds[rows] != fold] for rows in dealt]


def _state_of_fold(whole: State, fold: int) -> State:
    """The inverse of `Run.whole_memory`."""
    start = f"{_FOLD}{fold} "
    memory = {k.removeprefix(start): v for k, v in whole.memory.items() if k.startswith(start)}
    weights = memory.pop(_WEIGHTS, {}).get(_WEIGHTS, whole.weights)
    return replace(whole, weights=weights, memory=memory)


class Models(NamedTuple):
    """What a run has trained so far."""

    shared: Array
    fit: Memory | None  # its recalibration
    own: Array  # (clients with rows, weights); None unless each client has a model of its own
    own_fit: Memory | None


class Piece(NamedTuple):
    """A model, and the rows of `data.test` that it scores."""

    weights: Array
    fit: Memory | None  # its recalibration
    rows: np.ndarray


class Run:
    """With `dataset.folds` it trains on all the rows, and is scored by its `folds`: the same job,
    once without each fold's rows."""

    def __init__(
        self,
        job: Job,
        source: Dataset,
        saved: State | None = None,
        without: tuple["Run", int] | None = None,
    ) -> None:
        """`without` makes it a fold of another run."""
        self.source, self.failure = source, ""
        self.engine: Engine | None = None
        self.data: Dataset  # as it is trained on
        seed = Secret(secrets.randbits(256)) if job.seed is None else job.seed
        seed = saved.seed if saved else seed
        self._streams = streams = Streams(seed if job.setup_seed is None else job.setup_seed)
        self.dealt = dealt = _outside(*without) if without else _dealt(job, source, streams)
        outputs, loss = job.task.outputs(source.classes), job.task.loss
        self.architecture = job.model.build(source.inputs, outputs, loss)
        by_person = assemble(job).unit == "person"
        copies = _ROWS_OF_A_PLANTED_PERSON if by_person else 1
        data, rows = job.audit.plant(source, dealt, self.architecture, seed, copies)
        if data.width != source.width:
            self.architecture = job.model.build(data.width, outputs, loss)
        people = _people(source, data.train.canaries // copies, copies) if by_person else None
        counts = [_units(own, people) for own in dealt]
        planted = {index: _units(own, people) - counts[index] for index, own in enumerate(rows)}
        weights, budgets = len(self.architecture.order()), budgets_by_client(job, source)
        squared_norm = 1 + (source.encoding.squared_norm or source.width)
        sizes = Sizes(counts, outputs, weights, squared_norm, planted, budgets)
        self.plan = plan(job, sizes, streams)
        self.job, self.parts = self.plan.job, self.plan.parts
        if self.plan.assembly.steps_together:  # sorted, so that all partitions share their draws
            rows = [np.sort(np.concatenate(rows))]
        data = without[0].data if without else data
        self.clients = Clients(self.plan, data, dict(enumerate(rows)), seed, people, bool(without))
        self.server, self.data = (
            Server(self.plan, data.groups, smoother_of(job, data)),
            self.clients.data,
        )
        known = list(self.clients), self.architecture, seed, self.plan.assembly.view, self.parts
        self.target = Target(source, self.data, *known, self.job.trust)
        state = (
            saved if saved and saved.history else State(seed, self.architecture.initial(streams))
        )
        first = self.server.first_memory(state.weights) | {"audit": job.audit.init(self.target)}
        kept = {part: own for part, own in state.memory.items() if not part.startswith(_FOLD)}
        memory = {part: fresh | kept.get(part, {}) for part, fresh in first.items()}
        self.state = replace(state, memory=kept | memory)
        numbers = [] if without or source.folds is None else np.unique(source.folds).tolist()
        self.folds = [
            Run(job, source, _state_of_fold(state, number), (self, number)) for number in numbers
        ]
        self._whole, self._fold = without or (self, -1)

    @property
    def members(self) -> list["Run"]:
        """All that train for this job."""
        return [self, *self.folds]

    @property
    def whole_memory(self) -> dict[str, Memory]:
        """What a checkpoint keeps beside the weights: its memory, and its folds' states."""
        memory = dict(self.state.memory)
        for fold in self.folds:
            own = fold.state.memory | {_WEIGHTS: {_WEIGHTS: fold.state.weights}}
            memory |= {f"{_FOLD}{fold._fold} {part}": arrays for part, arrays in own.items()}
        return memory

    @cached_property
    def owners(self) -> np.ndarray:
        """The client of each of `data.test`, or -1."""
        if self._whole is not self:
            return self._whole.owners
        generator = self._streams.generator("held-out owners")
        return owners_of_test_rows(self.job.partition, self.source, self.dealt, generator)

    @cached_property
    def has_real_clients(self) -> bool:
        """Whether the table itself says which client each held-out row is of."""
        return self.job.partition.held_out_owners(self.source) is not None

    @property
    def rounds_done(self) -> int:
        return len(self.state.history)

    @property
    def ended(self) -> bool:
        return bool(self.failure) or self.rounds_done == self.job.rounds

    def move_to(self, engine: Engine) -> None:
        """Put the weights, and all memory but the controllers', on the engine's device."""
        if self.engine is engine:
            return
        for fold in self.folds:
            fold.move_to(engine)
        weights, saved = fetch([self.state.weights, self.state.memory])
        on_host = set(map(key_of, self.parts.controllers))
        memory = {
            part: {name: engine.put(np.asarray(array)) for name, array in saved[part].items()}
            for part in saved.keys() - on_host
        }
        self.state = replace(self.state, weights=engine.put(weights), memory=saved | memory)
        self.engine, self.target = engine, replace(self.target, engine=engine)
        self.clients.move_to(engine)

    def broadcast(self) -> Broadcast:
        return self.server.broadcast(self.state)

    def receive(self, broadcast: Broadcast, reply: Reply) -> State:
        """The server's next state, and the auditor's. It holds once it is passed to `advance`."""
        round, memory = self.server.round(self.state, broadcast.participants), self.state.memory
        round = replace(round, clip_norm=broadcast.steering.clip_norm)
        seen = self.job.audit.observe(self.target, reply.models, round, memory["audit"])
        state = self.server.update(self.state, broadcast, reply)
        return replace(state, memory=state.memory | {"audit": seen})

    def recalibrated(self, state: State, model: Array) -> State:
        """After the last round, the state with the model's recalibration, if it gets one."""
        if self.rounds_done + 1 < self.job.rounds or not self.plan.assembly.calibration_share:
            return state
        ask, steepest = self.clients.means(model, STEPS), 1.0 if self.plan.may_overfit else np.inf
        fit = recalibrate(self.job.task, ask, self.plan.outputs, model, steepest)
        return replace(state, memory=state.memory | {KEY: fit})

    def finetuned(self, state: State, model: Array, broadcast: Broadcast) -> State:
        """After the last round, the state with the clients' own models, if they make any."""
        if self.rounds_done + 1 < self.job.rounds or not self.parts.finetuning:
            return state
        given = self.plan, self.clients, self.dealt, model, broadcast.steering, state.seed
        own = {"models": finetuning.finetuned(*given)}
        return replace(state, memory=state.memory | {finetuning.KEY: own})

    def models(self, state: State, rounds_done: int) -> Models:
        model, fit = self.server.model(state, rounds_done), state.memory.get(KEY)
        if model.ndim > 1:
            sizes = np.array([client.size for client in self.plan.with_rows])
            return Models(self.job.algorithm.shared(model, sizes), fit, model, fit)
        own = state.memory.get(finetuning.KEY, {}).get("models")
        # Steps without clipping mend the risks by themselves.
        clipped = self.plan.assembly.clips and self.plan.assembly.covers_own_models
        return Models(model, fit, own, fit if clipped else None)

    def pieces(self, models: Mapping["Run", Models]) -> list[Piece]:
        """Who scores which rows: the model of each row's fold, and there its client's own."""
        folds = np.full(len(self.data.test), -1)
        if self.source.folds is not None:
            folds[: len(self.source.folds)] = self.source.folds
        return [
            piece
            for run in self.members
            for piece in run._pieces(models[run], np.flatnonzero(folds == run._fold))
            if len(piece.rows)
        ]

    def _pieces(self, models: Models, rows: np.ndarray) -> list[Piece]:
        if models.own is None:
            return [Piece(models.shared, models.fit, rows)]
        with_rows = np.flatnonzero(self.plan.sizes)
        places = pd.Index(with_rows).get_indexer(self.owners[rows])
        ends = np.cumsum(np.bincount(places + 1, minlength=len(with_rows) + 1))
        others, *each = np.split(rows[np.argsort(places, kind="stable")], ends[:-1])
        own = (Piece(w, models.own_fit, its) for w, its in zip(models.own, each, strict=True))
        return [Piece(models.shared, models.fit, others), *own]

    def advance(self, state: State, metrics: dict[str, float]) -> None:
        now = time.time_ns() // 1_000_000
        self.state = replace(state, history=(*state.history, metrics), times=(*state.times, now))
