"""The server's half of a round. It sees the plan and the clients' messages, and no row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fl_dp.arrays import Array, cast
from fl_dp.federated.messages import Broadcast, Question, Reply
from fl_dp.federated.parts import Summing
from fl_dp.federated.plan import Plan
from fl_dp.federated.round import Memory, Round
from fl_dp.federated.statistics import Answers, Steering, key_of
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
    """It keeps nothing itself: each method takes a state, and changes none."""

    plan: Plan
    groups: Sequence[str]
    smoother: Smoother | None = None  # of an additive model's curves

    def first_memory(self, weights: np.ndarray) -> dict[str, Memory]:
        parts, clients = self.plan.parts, self.plan.clients
        return {
            "aggregator": parts.aggregator.init(np.array([client.size for client in clients])),
            "server_optimizer": parts.server_optimizer.init(weights),
            **{key_of(c): c.init(len(clients), len(self.groups)) for c in parts.controllers},
        }

    def round(self, state: State, participants: Sequence[int] = ()) -> Round:
        """The round that follows this state."""
        number, plan = len(state.history) + 1, self.plan
        return Round(number, plan.job.rounds, state.seed, state.weights, plan.clients, participants)

    def broadcast(self, state: State) -> Broadcast:
        parts, round = self.plan.parts, self.round(state)
        chosen = [
            i for i in parts.participation.sample(round) if round.clients[i].joins(round.number)
        ]
        round = replace(round, participants=list(dict.fromkeys(chosen)))
        steering = Steering(parts.step, self.plan.job.privacy.clip_norm)
        for controller in parts.controllers:
            steering = controller.steer(steering, state.memory[key_of(controller)])
        drifts = parts.drift(round, state.memory["aggregator"]) if parts.drift else None
        return Broadcast(round.number, state.weights, round.participants, steering, drifts)

    def update(self, state: State, broadcast: Broadcast, reply: Reply) -> State:
        """The state with the next global model."""
        parts, memory = self.plan.parts, dict(state.memory)
        round = self.round(state, broadcast.participants)
        round = replace(round, clip_norm=broadcast.steering.clip_norm)
        if answers := reply.statistics:
            round = replace(round, statistics=answers.values, statistics_noise=answers.noise)
        aggregator, own = parts.aggregator, memory["aggregator"]
        if isinstance(aggregator, Summing) and isinstance(reply.models, Iterator):
            chunks = (cast(models, "float64") - state.weights for models in reply.models)
            update, memory["aggregator"] = aggregator.add_up(chunks, round, own)
        else:
            updates = cast(reply.models, "float64") - state.weights
            update, memory["aggregator"] = aggregator.update(updates, round, own)
        if self.smoother:
            update = self.smoother(cast(state.weights + update, "float64")) - state.weights
        weights, memory["server_optimizer"] = parts.server_optimizer.update(
            state.weights, update, round, memory["server_optimizer"]
        )
        return replace(state, weights=cast(weights, "float32"), memory=memory)

    def question(self, state: State) -> Question:
        """What the controllers ask about the state that `update` gave."""
        memory = [state.memory[key_of(each)] for each in self.plan.parts.controllers]
        return Question(len(state.history) + 1, state.weights, memory)

    def control(self, state: State, answers: list[Answers]) -> tuple[State, dict[str, float]]:
        """The state with the controllers' new memory, and what they log."""
        memory, metrics = dict(state.memory), dict[str, float]()
        for controller, own in zip(self.plan.parts.controllers, answers, strict=True):
            key = key_of(controller)
            memory[key] = controller.update(own, memory[key])
            metrics |= controller.metrics(memory[key], self.groups)
        return replace(state, memory=memory), metrics

    def model(self, state: State, rounds_done: int) -> Array:
        """The weights that are evaluated and stored."""
        optimizer, memory = self.plan.parts.server_optimizer, state.memory["server_optimizer"]
        return cast(optimizer.model(state.weights, rounds_done, memory), "float32")
