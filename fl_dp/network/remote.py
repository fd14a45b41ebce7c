"""Real sites as a backend: each query is a message to all of them, and their gates answer it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from fl_dp.accounting.ledger import Ledger
from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine, Lane, Trained
from fl_dp.engines.step_parts import Memory
from fl_dp.errors import FlDpError
from fl_dp.federated.backend import Broadcast, Traffic
from fl_dp.gate.client import ClientPlan
from fl_dp.gate.private_sum import noise_std
from fl_dp.gate.query import Answers, Arrays, KeyCounts, Public, Query
from fl_dp.gate.sums import sensitivity_of
from fl_dp.gate.training import GRADIENTS
from fl_dp.network.masks import unmasked
from fl_dp.network.terms import Study, Terms
from fl_dp.network.wire import PUBLIC, Message, Request, steering_arrays

_Keys = TypeAdapter(dict[str, list[str] | list[int] | list[float]])


class Link(Protocol):
    """The coordinator's connection to all the sites."""

    greeting: bytes  # what a site is sent first, whenever it connects

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        """Each site's answer. It waits for a site that is away, and asks it again."""

    def tell(self, request: bytes) -> None:
        """Send a notice to the sites that are connected, without waiting for any other."""


def exchange(link: Link, messages: Mapping[str, Message], traffic: Traffic) -> list[Message]:
    """Each site's reply to its message, in the same order. Any refusal is an error."""
    requests = {site: message.packed() for site, message in messages.items()}
    answers = link.exchange(requests)
    traffic.exchanges += 1
    traffic.bytes += sum(map(len, [*requests.values(), *answers.values()]))
    replies = {site: Message.of(answers[site]) for site in messages}
    if refusals := {k: m.head["refusal"] for k, m in replies.items() if "refusal" in m.head}:
        raise FlDpError("\n".join(f"{site} refused. {why}" for site, why in refusals.items()))
    return list(replies.values())


class SiteQueries:
    """Asks the sites queries. By itself it serves before there is a plan, to find the schema."""

    def __init__(self, terms: Terms, link: Link) -> None:
        self._terms, self._link = terms, link
        self._ledger = Ledger((terms.schema_entry,))
        self._clients: Sequence[ClientPlan] = [
            ClientPlan.without_training(index, size) for index, size in enumerate(terms.sizes)
        ]
        self._traffic = Traffic()
        # How often each query has been asked in a round. A coordinator that starts again asks in
        # the same order, so each request gets the same number, and the site's stored answer.
        self._steps: Counter[tuple[str, int]] = Counter()

    def ask(self, query: Query, public: Public, share: float = 1.0) -> Answers:
        """Each site's noisy answer or, under a secure sum, the one sum of theirs."""
        arrays = {PUBLIC + name: np.asarray(array) for name, array in public.arrays.items()}
        if public.weights is not None:
            arrays["weights"] = public.weights
        replies = self._request(query.key, public.round, share, [arrays] * len(self._terms.sites))

        sensitivity = sensitivity_of(query, self._terms.setup.job.mechanism.neighbours)
        stds = []
        for client in self._clients:
            entry = client.ledger.find(query.purpose) or self._ledger.find(query.purpose)
            assert entry
            stds.append(noise_std(entry, sensitivity, share, one_client=False))
        if isinstance(query, KeyCounts):
            tables = [pd.DataFrame(_Keys.validate_python(each.head["keys"])) for each in replies]
            return Answers(self._clients, tables, np.array(stds))
        values = self._values(replies, query.purpose, sensitivity, share)
        return Answers(self._clients, values, np.array(stds))

    def _request(
        self, key: str, round: int, share: float, arrays_by_site: Sequence[Arrays]
    ) -> list[Message]:
        head = Request(query=key, round=round, step=self._steps[key, round], share=share)
        self._steps[key, round] += 1
        pairs = zip(self._terms.sites, arrays_by_site, strict=True)
        messages = {site: Message(head.model_dump(), arrays) for site, arrays in pairs}
        return exchange(self._link, messages, self._traffic)

    def _values(
        self, replies: list[Message], purpose: str, sensitivity: float, share: float
    ) -> np.ndarray:
        """The numbers that the sites sent, as float64 of (clients, ...)."""
        return np.array(arrays_in(replies), float)


class RealSites(SiteQueries):
    """The backend of a study on real sites. Under a secure sum, all the sites are one client."""

    def __init__(self, study: Study, link: Link, data: Dataset) -> None:
        """`data` is the study's, and has no rows."""
        super().__init__(study.terms, link)
        self._study, self._ledger, self._clients = study, study.plan.ledger, study.plan.clients
        self.plan, self.architecture, self.data = study.plan, study.architecture, data
        self.memory: dict[str, Memory] = {}

    def __iter__(self) -> Iterator[ClientPlan]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)

    def move_to(self, engine: Engine) -> None:
        """The coordinator holds no rows, and has no use for an engine."""

    def lanes(self, broadcast: Broadcast) -> list[Lane]:
        """None, since each site takes its own steps."""
        return []

    def remember(self, lanes: Sequence[Lane], trained: Trained) -> None:
        """There is nothing to keep, since there were no lanes."""

    def send(self, broadcast: Broadcast, trained: Array) -> Array:
        """The sites' models after their local steps, or the one model of their joint steps."""
        number, weights, _, steering, drifts = broadcast
        arrays = {"weights": weights}
        clip_norm = steering.clip_norm
        if self.plan.parts.controllers:
            arrays |= steering_arrays(steering, self.plan.parts.step)
            clip_norm = float(np.float32(clip_norm))  # as the sites receive it
        if not self._study.together:
            by_site = [arrays] * len(self)
            if drifts is not None:
                by_site = [arrays | {"drift": drift} for drift in drifts]
            return np.array(arrays_in(self._request(GRADIENTS, number, 1.0, by_site)))

        # The secure sum carries only the noisy sum of the gradients. The step is taken here.
        schedule, step = self.plan.clients[0].schedule, steering.step
        for _ in range(schedule.steps):
            by_site = [arrays | {"weights": weights}] * len(self._terms.sites)
            replies = self._request(GRADIENTS, number, 1.0, by_site)
            (total,) = self._values(replies, "training", clip_norm, 1.0)
            gradient = total / schedule.batch_size + step.l2 * weights
            weights = (weights - step.lr * gradient).astype(np.float32)
        return weights[None]

    def require_drawn(self, broadcast: Broadcast) -> None:
        """A site sends nothing but what its own gate has drawn noise for."""

    def close(self, round: int) -> Traffic:
        """The round's traffic is that of the messages themselves, without TLS."""
        traffic, self._traffic = self._traffic, Traffic()
        self._steps.clear()
        return traffic

    def _values(
        self, replies: list[Message], purpose: str, sensitivity: float, share: float
    ) -> np.ndarray:
        if not self._study.together:
            return super()._values(replies, purpose, sensitivity, share)
        return unmasked(arrays_in(replies), self._study.sum_limit(purpose, sensitivity, share))[
            None
        ]


def arrays_in(replies: list[Message]) -> list[np.ndarray]:
    """The array in each site's reply."""
    values = [reply.arrays.get("values", np.zeros(0)) for reply in replies]
    if len({array.shape for array in values}) > 1 or not values[0].size:
        raise FlDpError("the sites' answers do not have one shape")
    if not np.isfinite(values).all():
        raise ArithmeticError("the weights diverged; lower training.lr")
    return values
