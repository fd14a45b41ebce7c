"""The server's half of a round. It sees the plan and the clients' noisy messages, and no row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fl_dp.arrays import Array, cast
from fl_dp.federated.backend import Broadcast
from fl_dp.federated.parts import Summing
from fl_dp.federated.plan import Plan
from fl_dp.federated.round import Memory, Round
from fl_dp.gate.client import Steering
from fl_dp.gate.private_sum import PrivateSum
from fl_dp.gate.query import Answers
from fl_dp.models.additive import Smoother


@dataclass(frozen=True, eq=False)
class State:
    """What a checkpoint stores. The rest of a job is rebuilt from its settings and seed."""

    seed: int  # with `seed=null`, secret entropy
    weights: Array
    memory: dict[str, Memory] = field(default_factory=dict)  # by the part that keeps it
    history: tuple[dict[str, float], ...] = ()  # the metrics of each round
    times: tuple[int, ...] = ()  # when each round ended, in milliseconds


@dataclass(frozen=True, eq=False)
class Server:
    """The server keeps nothing itself. Each method takes a state, and changes none."""

    plan: Plan
    groups: Sequence[str]
    smoother: Smoother | None = None  # of an additive model's curves
    noise_of: Callable[[int, int], PrivateSum] | None = None  # for a mechanism's parts here

    def first_memory(self, weights: np.ndarray) -> dict[str, Memory]:
        """The memory of each of the server's parts before the first round."""
        parts, clients = self.plan.parts, self.plan.clients
        return {
            "aggregator": parts.aggregator.init(np.array([client.size for client in clients])),
            "server_optimizer": parts.server_optimizer.init(weights),
            **{c.key: c.init(len(clients), len(self.groups)) for c in parts.controllers},
        }

    def round(self, state: State, broadcast: Broadcast | None = None) -> Round:
        """The round that follows this state, with the broadcast's choices once they are made."""
        number, plan = len(state.history) + 1, self.plan
        round = Round(
            number, plan.job.rounds, state.seed, state.weights, plan.clients, noise_of=self.noise_of
        )
        if not broadcast:
            return round
        clip_norm, lr = broadcast.steering.clip_norm, broadcast.steering.step.lr
        return replace(round, participants=broadcast.participants, clip_norm=clip_norm, lr=lr)

    def broadcast(self, state: State) -> Broadcast:
        """Who is to train in the next round, from which weights, and with which step."""
        parts, round = self.plan.parts, self.round(state)
        chosen = dict.fromkeys(parts.participation.sample(round))
        participants = [index for index in chosen if round.clients[index].joins(round.number)]
        steering = Steering(parts.step, self.plan.job.privacy.clip_norm)
        for controller in parts.controllers:
            steering = controller.steer(steering, state.memory[controller.key])
        step = self.plan.job.training.scheduled(steering.step, round.number, round.total)
        steering = replace(steering, step=step)
        drifts = None
        if parts.drift:
            round = replace(round, participants=participants, lr=step.lr)
            drifts = parts.drift(round, state.memory["aggregator"])
        return Broadcast(round.number, state.weights, participants, steering, drifts)

    def update(
        self, state: State, broadcast: Broadcast, models: Array, statistics: Answers | None
    ) -> State:
        """The state with the next global model.

        `models` are what the participants sent, and `statistics` answer the algorithm's query.
        """
        parts, memory = self.plan.parts, dict(state.memory)
        round = self.round(state, broadcast)
        if statistics:
            round = replace(round, statistics=statistics.values, statistics_noise=statistics.noise)
        aggregator, remembered = parts.aggregator, memory["aggregator"]
        if isinstance(aggregator, Summing) and isinstance(models, Iterator):
            chunks = (cast(chunk, "float64") - state.weights for chunk in models)
            update, memory["aggregator"] = aggregator.add_up(chunks, round, remembered)
        else:
            updates = cast(models, "float64") - state.weights
            update, memory["aggregator"] = aggregator.update(updates, round, remembered)
        if self.smoother:
            update = self.smoother(cast(state.weights + update, "float64")) - state.weights
        weights, memory["server_optimizer"] = parts.server_optimizer.update(
            state.weights, update, round, memory["server_optimizer"]
        )
        return replace(state, weights=cast(weights, "float32"), memory=memory)

    def control(self, state: State, answers: list[Answers]) -> tuple[State, dict[str, float]]:
        """The state with the controllers' new memory, and the metrics that they log."""
        memory, metrics = dict(state.memory), dict[str, float]()
        for controller, to_controller in zip(self.plan.parts.controllers, answers, strict=True):
            memory[controller.key] = controller.update(to_controller, memory[controller.key])
            metrics |= controller.metrics(memory[controller.key], self.groups)
        return replace(state, memory=memory), metrics

    def model(self, state: State, rounds_done: int) -> Array:
        """The weights that are evaluated and stored."""
        optimizer, memory = self.plan.parts.server_optimizer, state.memory["server_optimizer"]
        return cast(optimizer.model(state.weights, rounds_done, memory), "float32")
