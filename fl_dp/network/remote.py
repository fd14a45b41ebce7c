"""The coordinator's side of a round: the simulation's loop and server, with clients elsewhere."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from fl_dp.accounting.private_sum import PrivateSum
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine, Lane
from fl_dp.errors import FlDpError
from fl_dp.federated import recalibration
from fl_dp.federated.messages import Broadcast, Question, Reply
from fl_dp.federated.round import ClientPlan, Memory
from fl_dp.federated.run import Models, Run, smoother_of
from fl_dp.federated.server import Server, State
from fl_dp.federated.statistics import Answers
from fl_dp.network import scores
from fl_dp.network.masks import unmasked
from fl_dp.network.terms import SCORES, Study
from fl_dp.network.wire import Message
from fl_dp.streams import Streams


class Link(Protocol):
    greeting: bytes  # what a site is sent first, whenever it connects

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        """Each site's answer. It waits for a site that is away, and asks it again."""


def ask(link: Link, requests: Mapping[str, Message]) -> list[Message]:
    answers = link.exchange({site: message.packed() for site, message in requests.items()})
    replies = {site: Message.of(answers[site]) for site in requests}
    if refusals := {k: m.head["refusal"] for k, m in replies.items() if "refusal" in m.head}:
        raise FlDpError("\n".join(f"{site} refused. {why}" for site, why in refusals.items()))
    return list(replies.values())


class RemoteClients:
    """It stands where `Clients` does. Under a secure sum, all the sites are one client."""

    def __init__(self, study: Study, link: Link) -> None:
        self._study, self._link, self._plan = study, link, study.plan

    def __iter__(self) -> Iterator[ClientPlan]:
        return iter(self._plan.clients)

    def __len__(self) -> int:
        return len(self._plan.clients)

    def released(
        self, head: tuple[str, int, int], shape: tuple[int, ...], drifts: Any = None, **arrays: Any
    ) -> np.ndarray:
        """(clients, ...): what they send for a purpose, round and step."""
        sites, named = (
            self._study.terms.sites,
            dict(zip(("purpose", "round", "step"), head, strict=True)),
        )
        each = [{}] * len(sites) if drifts is None else [{"drift": own} for own in drifts]
        requests = {s: Message(named, arrays | own) for s, own in zip(sites, each, strict=True)}
        values = [reply.array("values", shape) for reply in ask(self._link, requests)]
        if self._study.together:
            return unmasked(values, self._study.bound(head[0], arrays["weights"]))[None]
        return np.array(values)

    def stds(self, purpose: str, sensitivity: float, share: float) -> np.ndarray:
        """Of the noise in each client's release."""
        entries = (own.ledger.find(purpose) or self._plan.ledger.find(purpose) for own in self)
        return np.array([PrivateSum(e, Streams(0)).std(sensitivity, share) for e in entries if e])

    def lanes(self, broadcast: Broadcast) -> list[Lane]:
        return []

    def reply(self, broadcast: Broadcast, trained: np.ndarray) -> Reply:
        number, weights, _, steering, drifts = broadcast
        given = np.array(steering.step.group_weights)
        further = {"group_weights": given} if given.size else {}
        for step in range(self._study.steps):
            head = "training", number, step
            sent = self.released(head, weights.shape, drifts, weights=weights, **further)
            if not self._study.together:
                return Reply(sent, None)
            weights = (weights + sent[0]).astype(np.float32)
        return Reply(weights[None], None)

    def answer(self, question: Question) -> list[Answers]:
        """A constraint is the one controller that sites take."""
        found = []
        for each, memory in zip(self._plan.parts.controllers, question.memory, strict=True):
            head, shape = ("statistics", question.number, 0), (*memory["tilts"].shape, 2)
            values = self.released(head, shape, weights=question.weights).astype(float)
            stds = self.stds("statistics", each.sensitivity(self._plan.job.mechanism.neighbours), 1)
            found.append(Answers(self._plan.clients, values, stds))
        return found

    def means(self, weights: np.ndarray, steps: int) -> recalibration.Ask:
        plan, size, turns = self._plan, sum(self._plan.sizes), iter(range(steps))
        most = recalibration.sensitivity(plan.job.mechanism.neighbours)
        std = float(np.linalg.norm(self.stds(recalibration.KEY, most, 1 / steps)))

        def mean(terms: Any) -> tuple[np.ndarray, float]:
            head, shape = (recalibration.KEY, plan.job.rounds, next(turns)), (3 * plan.outputs + 2,)
            sums = self.released(head, shape, weights=weights, centre=terms.centre, **terms.fit)
            return sums.sum(axis=0, dtype=float) / size, std / size

        return mean


class RemoteRun(Run):
    """It is its own scorer, and has metrics of the held-out rows after the last round alone."""

    clients: Any

    def __init__(
        self, study: Study, link: Link, data: Dataset, seed: int, saved: State | None
    ) -> None:
        self._study, self.plan, self.architecture = study, study.plan, study.architecture
        self.job, self.parts, self.clients = (
            study.plan.job,
            study.plan.parts,
            RemoteClients(study, link),
        )
        self.source, self.data, self.failure, self.folds = data, data, "", []
        self.server = Server(self.plan, data.groups, smoother_of(self.job, data))
        self.target: Any = None
        state = (
            saved
            if saved and saved.history
            else State(seed, self.architecture.initial(Streams(seed)))
        )
        first: dict[str, Memory] = self.server.first_memory(state.weights) | {"audit": {}}
        memory = {part: fresh | state.memory.get(part, {}) for part, fresh in first.items()}
        self.state = replace(state, memory=state.memory | memory)

    def move_to(self, engine: Engine) -> None:
        """The coordinator trains nothing, and has no engine."""

    def chunks(self, runs: Sequence[Run]) -> list[Sequence[Run]]:
        return [runs]

    def summarise(
        self, runs: Sequence[Run], models: Mapping[Run, Models]
    ) -> list[scores.Histograms]:
        if self.rounds_done + 1 < self.job.rounds:
            return [{}]
        shapes = {name: own.shape for name, own in self._study.histograms.items()}
        ends, model = np.cumsum(list(map(math.prod, shapes.values()))), models[self]
        head, arrays = (SCORES, self.job.rounds, 0), {"weights": model.shared, **(model.fit or {})}
        counts = self.clients.released(head, (int(ends[-1]),), **arrays).sum(axis=0, dtype=float)
        each = zip(shapes, np.split(counts, ends[:-1]), strict=True)
        return [{name: own.reshape(shapes[name]) for name, own in each}]

    def metrics(self, counts: scores.Histograms, run: Run) -> dict[str, float]:
        if not counts:
            return {}
        std = float(np.linalg.norm(self.clients.stds(SCORES, 1, 1 / len(counts))))
        return scores.metrics_of(self.job.task, self.data, counts, std)
