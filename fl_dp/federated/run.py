"""One job as a simulation: its plan, clients, server and auditor, in one process."""

import secrets
import time
from dataclasses import replace

import numpy as np

from fl_dp.arrays import Array, fetch
from fl_dp.data.dataset import Dataset
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import kept_together
from fl_dp.engines.lane import Engine
from fl_dp.federated.assembly import assemble
from fl_dp.federated.audit import Target
from fl_dp.federated.clients import Clients
from fl_dp.federated.job import Job
from fl_dp.federated.messages import Broadcast, Reply
from fl_dp.federated.plan import Sizes, plan
from fl_dp.federated.recalibration import KEY, STEPS, recalibrate
from fl_dp.federated.server import Server, State
from fl_dp.federated.statistics import key_of
from fl_dp.streams import Secret, Streams

_ROWS_OF_A_PLANTED_PERSON = 4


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


class Run:
    def __init__(self, job: Job, source: Dataset, saved: State | None = None) -> None:
        self.source, self.failure = source, ""
        self.engine: Engine | None = None
        seed = Secret(secrets.randbits(256)) if job.seed is None else job.seed
        seed = saved.seed if saved else seed
        streams = Streams(seed if job.setup_seed is None else job.setup_seed)
        dealt = job.partition.deal(source, job.nodes, streams.generator("partition"))
        if source.person:
            dealt = kept_together(dealt, source.people)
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
        squared_norm = 1 + (len(source.encoding.features) or source.width)
        sizes = Sizes(counts, outputs, weights, squared_norm, planted, budgets)
        self.plan, self._outputs = plan(job, sizes, streams), outputs
        self.job, self.parts = self.plan.job, self.plan.parts
        self.dealt = dealt  # each real client's rows, without an audit's
        if self.plan.assembly.steps_together:  # sorted, so that all partitions share their draws
            rows = [np.sort(np.concatenate(rows))]
        self.clients = Clients(self.plan, data, dict(enumerate(rows)), seed, people)
        self.server, self.data = Server(self.plan, data.groups), self.clients.data
        self.owners = job.partition.held_out_owners(source)
        known = list(self.clients), self.architecture, seed, self.plan.assembly.view, self.parts
        self.target = Target(source, self.data, *known, self.job.trust)
        state = (
            saved if saved and saved.history else State(seed, self.architecture.initial(streams))
        )
        first = self.server.first_memory(state.weights) | {"audit": job.audit.init(self.target)}
        memory = {part: fresh | state.memory.get(part, {}) for part, fresh in first.items()}
        self.state = replace(state, memory=state.memory | memory)

    @property
    def rounds_done(self) -> int:
        return len(self.state.history)

    @property
    def ended(self) -> bool:
        return bool(self.failure) or self.rounds_done == self.job.rounds

    @property
    def largest(self) -> int:
        """The largest client's place among those with rows."""
        return int(np.argmax([client.size for client in self.plan.with_rows]))

    def move_to(self, engine: Engine) -> None:
        """Put the weights, and all memory but the controllers', on the engine's device."""
        if self.engine is engine:
            return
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
        fit = recalibrate(self.job.task, ask, self._outputs, model, steepest)
        return replace(state, memory=state.memory | {KEY: fit})

    def one_model(self, model: Array) -> Array:
        """Where each client has its own, the largest client's is the one stored and audited."""
        return model if model.ndim == 1 else model[self.largest]

    def advance(self, state: State, metrics: dict[str, float]) -> None:
        now = time.time_ns() // 1_000_000
        self.state = replace(state, history=(*state.history, metrics), times=(*state.times, now))
