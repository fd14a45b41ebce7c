"""One job in progress: its clients, their plans, and the state that a checkpoint keeps."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Lane
from fl_dp.engines.schedule import ClientPlan, Schedule
from fl_dp.federated.job import Job
from fl_dp.streams import Streams


@dataclass
class State:
    """Everything else about a job follows from its settings and `seed`."""

    seed: int  # with `seed=null`, secret entropy
    weights: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    history: list[dict[str, float]] = field(default_factory=list)  # the metrics of each round
    times: list[int] = field(default_factory=list)  # when each round ended, in milliseconds
    memory: dict[str, Any] = field(default_factory=dict)  # arrays that hooks keep between rounds

    def advance(self, weights: np.ndarray, metrics: dict[str, float]) -> None:
        self.weights = weights
        self.history.append(metrics)
        self.times.append(time.time_ns() // 1_000_000)


class Federation:
    def __init__(self, job: Job, data: Dataset, state: State | None = None) -> None:
        self.job, self.source, self.data = job, data, data
        self.state = state or State(secrets.randbits(128) if job.seed is None else job.seed)
        self.failure = ""
        streams, classes = Streams(self.state.seed), len(data.classes)

        self.clients = job.partition.deal(data, job.nodes, streams.generator("partition"))
        self.sizes = np.array([len(rows) for rows in self.clients])  # without an audit's rows
        self.holders: list[int] = np.flatnonzero(self.sizes).tolist()  # the clients with rows
        self.architecture = job.model.build(data.width, classes)
        self.data, self.clients = job.audit.plant(self)
        if self.data.width != data.width:
            self.architecture = job.model.build(self.data.width, classes)

        idle = ClientPlan(Schedule(0, 0.0, 0), Ledger.unused(job.rounds))
        sizes = [len(rows) for rows in self.clients]
        by_size = {size: job.mechanism.plan(job, size, classes) for size in set(sizes) if size}
        self.plans = [by_size.get(size, idle) for size in sizes]
        self.statistics = job.algorithm.ledger(job)
        self.spent = np.max([plan.ledger.spent for plan in by_size.values()], axis=0)
        if self.statistics:
            self.spent += self.statistics.spent
        self.data = job.mechanism.prepare(self)
        if not self.state.history:
            self.state.weights = self.architecture.initial(streams)

    @property
    def rounds_done(self) -> int:
        return len(self.state.history)

    @property
    def ended(self) -> bool:
        return bool(self.failure) or self.rounds_done == self.job.rounds

    def streams(self, client: int = -1) -> Streams:
        """The random streams of the round in progress: a client's, or else the server's."""
        return Streams(self.state.seed, client, self.rounds_done + 1)

    def lanes(self) -> list[Lane]:
        """The local training of the round in progress."""
        job = self.job
        class_weights = job.training.weight_by_class(len(self.data.classes))
        return [
            Lane(
                start=self.state.weights,
                rows=self.clients[client],
                schedule=self.plans[client].schedule,
                streams=self.streams(client),
                lr=job.training.lr,
                l2=job.training.l2,
                proximal=job.algorithm.pull,
                class_weights=class_weights,
            )
            for client in job.mechanism.participants(self)
        ]
