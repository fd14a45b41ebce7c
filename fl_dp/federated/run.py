"""One job in progress: its clients, and its way from one round's state to the next."""

import math
import secrets
import time
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fl_dp.accounting.composition import Spending
from fl_dp.accounting.ledger import most_spent
from fl_dp.arrays import Array, beside, cast, fetch
from fl_dp.data.dataset import Dataset
from fl_dp.data.splitting.people import kept_together
from fl_dp.engines.lane import Engine, Lane
from fl_dp.federated.audit import Target
from fl_dp.federated.automatic import Descent
from fl_dp.federated.context import Client, Memory, Round
from fl_dp.federated.job import Job
from fl_dp.federated.parts import Controller
from fl_dp.federated.planning import attendance, plan_clients
from fl_dp.federated.queries import Answers, Asker
from fl_dp.streams import Secret, Streams

# Release b20e0ed kept one memory for all parts, under this name. Its hooks still do.
SHARED_MEMORY = "memory"


def _name(controller: Controller) -> str:
    """Of its memory, and of its noise."""
    return "=".join(controller.setting)


@dataclass(frozen=True, eq=False)
class State:
    """What a checkpoint stores. The rest of a job is rebuilt from its settings and seed."""

    seed: int  # with `seed=null`, secret entropy
    weights: Array
    memory: dict[str, Memory] = field(default_factory=dict)  # by the part that keeps it
    history: tuple[dict[str, float], ...] = ()  # the metrics of each round
    times: tuple[int, ...] = ()  # when each round ended, in milliseconds


class Run:
    def __init__(self, job: Job, source: Dataset, saved: State | None = None) -> None:
        self.job, self.source, self.parts, self.failure = job, source, job.parts, ""
        self.engine: Engine | None = None
        seed = Secret(secrets.randbits(128)) if job.seed is None else job.seed
        seed = saved.seed if saved else seed
        streams = Streams(seed if job.setup_seed is None else job.setup_seed)
        classes = len(source.classes)

        dealt = job.partition.deal(source, job.nodes, streams.generator("partition"))
        if source.person:
            dealt = kept_together(dealt, source.people)
        self.architecture = job.model.build(source.inputs, classes)
        self.data, rows = job.audit.plant(source, dealt, self.architecture, seed)
        if self.data.width != source.width:
            self.architecture = job.model.build(self.data.width, classes)
        sizes = [len(real) for real in dealt]
        joined = attendance(job, sizes, streams)
        self.clients = plan_clients(job, source, rows, sizes, joined)
        if job.automatic_metrics:
            weights = len(self.architecture.order())
            self.job = job.with_automatic(
                Descent.of(self.clients, joined, self.parts.aggregator, weights)
            )
            self.parts = self.job.parts
            # Planned again, so that what runs is what is accounted.
            self.clients = plan_clients(self.job, source, rows, sizes, joined)
        self.spent = most_spent((c.ledger for c in self.holders), joined[np.flatnonzero(sizes)])

        self.owners = job.partition.held_out_owners(source)
        resumed = saved if saved and saved.history else None
        self.state = resumed or State(seed, self.architecture.initial(streams))
        self.data = self._release_rows()
        self.target = Target(source, self.data, self.clients, self.architecture, seed, self.job)
        self.state = replace(self.state, memory=self._first_memory())

    @property
    def holders(self) -> list[Client]:
        return [client for client in self.clients if client.size]

    def _release_rows(self) -> Dataset:
        release = self.parts.row_release
        return release(self.data, self.holders, self.state.seed) if release else self.data

    def _first_memory(self) -> dict[str, Memory]:
        saved, shared = self.state.memory, self.state.memory.get(SHARED_MEMORY, {})
        fresh = {
            "aggregator": self.parts.aggregator.init(np.array([c.size for c in self.clients])),
            "server_optimizer": self.parts.server_optimizer.init(self.state.weights),
            "audit": self.job.audit.init(self.target),
        }
        for controller in self.parts.controllers:
            fresh[_name(controller)] = controller.init(len(self.clients), len(self.data.groups))
        return saved | {
            part: saved.get(part) or {name: shared.get(name, array) for name, array in new.items()}
            for part, new in fresh.items()
        }

    @property
    def rounds_done(self) -> int:
        return len(self.state.history)

    @property
    def ended(self) -> bool:
        return bool(self.failure) or self.rounds_done == self.job.rounds

    def move_to(self, engine: Engine) -> None:
        """Put the weights, and the memory of the server's parts, on the engine's device."""
        if self.engine is engine:
            return
        on_host = SHARED_MEMORY, *map(_name, self.parts.controllers)
        weights, saved = fetch([self.state.weights, self.state.memory])
        memory = {
            part: {name: engine.put(np.asarray(array)) for name, array in kept.items()}
            for part, kept in saved.items()
            if part not in on_host
        }
        self.state = replace(self.state, weights=engine.put(weights), memory=saved | memory)
        self.engine, self.target = engine, replace(self.target, engine=engine)
        self._asker = Asker(self.data, engine, self.job.mechanism.neighbours, self.job.query_share)

    def begin_round(self) -> Round:
        state = self.state
        round = Round(
            self.rounds_done + 1, self.job.rounds, state.seed, state.weights, self.clients
        )
        return replace(round, participants=self._participants(round))

    def _participants(self, round: Round) -> list[int]:
        chosen = self.parts.participation.sample(round)
        return [index for index in chosen if self.clients[index].joins(round.number)]

    def lanes(self, round: Round) -> list[Lane]:
        parts, memory, lanes = self.parts, self.state.memory, []
        drifts = parts.drift(round, memory["aggregator"]) if parts.drift else None
        for place, client in enumerate(self.clients[index] for index in round.participants):
            start, streams = round.start(place), round.streams(client.index)
            drift = None if drifts is None else drifts[place]
            lane = Lane(start, client.rows, client.schedule, streams, parts.step, drift)
            for controller in parts.controllers:
                lane = controller.steer(lane, memory[_name(controller)])
            lanes.append(lane)
        return lanes

    def solve(self, round: Round) -> Array:
        """The participants' models, from the solver."""
        assert self.parts.solver
        train, on_host = self.data.train, replace(round, weights=fetch(round.weights))
        models = np.empty((len(round.participants), round.weights.shape[-1]), np.float32)
        for place, index in enumerate(round.participants):
            client, start = self.clients[index], on_host.start(place)
            models[place] = self.parts.solver(
                train[client.rows], start, client, round.streams(index)
            )
        return beside(round.weights, models)

    def send(self, models: Array, round: Round) -> Array:
        """What the participants send, from what they trained."""
        for postprocessor in self.parts.postprocessors:
            models = cast(postprocessor(models, round), "float32")
        return models

    def serve(self, models: Array, round: Round) -> State:
        """The server's side of the round. It holds only once it is passed to `advance`."""
        memory = dict(self.state.memory)
        memory["audit"] = self.job.audit.observe(self.target, models, round, memory["audit"])
        round = self._with_statistics(round)
        update, memory["aggregator"] = self._aggregate(models, round, memory["aggregator"])
        weights, memory["server_optimizer"] = self.parts.server_optimizer.update(
            round.weights, update, round, memory["server_optimizer"]
        )
        return replace(self.state, weights=cast(weights, "float32"), memory=memory)

    def _aggregate(self, models: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        return self.parts.aggregator.update(cast(models, "float64") - round.weights, round, memory)

    def _with_statistics(self, round: Round) -> Round:
        if not (query := self.parts.query):
            return round
        answers = self._asker.ask(query, query.answer, round.weights, round, "counts")
        return replace(round, statistics=answers.values, statistics_noise=answers.noise)

    def ask_for_controllers(self, state: State, round: Round) -> list[Answers]:
        """About the model that the round has made."""
        return [
            self._asker.ask(
                each,
                partial(each.answer, memory=state.memory[_name(each)]),
                state.weights,
                round,
                _name(each),
            )
            for each in self.parts.controllers
        ]

    def control(self, state: State, answers: list[Answers]) -> tuple[State, dict[str, float]]:
        """With the answers on the host: the controllers' new memory, and what they log."""
        memory = dict(state.memory)
        metrics: dict[str, float] = {}
        for controller, own in zip(self.parts.controllers, answers, strict=True):
            kept = memory[_name(controller)] = controller.update(own, memory[_name(controller)])
            metrics |= controller.metrics(kept, self.data.groups)
        return replace(state, memory=memory), metrics

    def model(self, state: State, rounds_done: int) -> Array:
        """The weights that are evaluated and stored."""
        memory = state.memory["server_optimizer"]
        return cast(
            self.parts.server_optimizer.model(state.weights, rounds_done, memory), "float32"
        )

    @property
    def largest(self) -> int:
        """The largest client's place among those with rows."""
        return int(np.argmax([client.size for client in self.holders]))

    def one_model(self, model: Array) -> Array:
        """Where each client has its own, the largest client's is the one stored and audited."""
        return model if model.ndim == 1 else model[self.largest]

    @property
    def decision_budget(self) -> tuple[float, float] | None:
        """(ε, δ) for a decision that is charged: the least of any client, since a validation row
        may be anyone's."""
        privacy = self.job.privacy
        if not self.job.decision.charged or self.job.budget.noiseless:
            return None
        spent = [float(c.ledger.spent[-1]) for c in self.holders if c.schedule.steps]
        targets = [privacy.epsilon, *privacy.budgets.values()] * ("epsilon" in self.job.reads)
        return max(min([*spent, *targets]), 1e-9), privacy.delta

    def privacy_metrics(self) -> dict[str, float]:
        """For the round in progress."""
        found, trials = {"privacy/epsilon": self.spent[self.rounds_done]}, self.job.tuning
        if trials and self.rounds_done + 1 == self.job.rounds:
            if math.isfinite(trials.epsilon):
                trials += Spending.of(client.ledger for client in self.holders)
            epsilon, delta = trials.bound(self.job.privacy.delta)
            found |= {"privacy/epsilon_with_tuning": epsilon, "privacy/delta_with_tuning": delta}
        return found

    def advance(self, state: State, metrics: dict[str, float]) -> None:
        now = time.time_ns() // 1_000_000
        self.state = replace(state, history=(*state.history, metrics), times=(*state.times, now))
