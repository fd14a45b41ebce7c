"""The clients' half of a round. Only this reads their rows, and only messages leave it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from fl_dp.accounting.private_sum import PrivateSum
from fl_dp.arrays import Array, beside, cast, fetch, namespace
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine, Lane
from fl_dp.errors import FlDpError
from fl_dp.federated.client import Client, People
from fl_dp.federated.messages import Broadcast, Question, Reply
from fl_dp.federated.plan import Plan
from fl_dp.federated.recalibration import KEY, Ask, sensitivity
from fl_dp.federated.round import Round
from fl_dp.federated.statistics import Answers, ScoredRows, Statistic, key_of
from fl_dp.streams import Streams


class Clients:
    """The clients that one process holds. In a simulation that is all of them.

    A round is `reply(broadcast, engine.train(lanes(broadcast)))`, in three calls so that the lanes
    of many jobs can share the one in the middle.
    """

    engine: Engine

    def __init__(
        self,
        plan: Plan,
        data: Dataset,
        rows: Mapping[int, np.ndarray],
        seed: int,
        people: np.ndarray | None = None,
        released: bool = False,
    ) -> None:
        """`rows` has each one's indices into the training rows, by its index in the plan. Where ε
        protects people, `people` says whose each training row is. `released` data has been through
        the mechanism's row release already."""
        self._plan, self._parts, self._seed, self._held = plan, plan.parts, seed, {}
        for index, own in rows.items():
            by_person = None if people is None else People.of(own, people, data.train)
            own = by_person.one_row_each(Streams(seed, index)) if by_person else own
            # Only DP-SGD may go on to a person's other rows: other noise is for these alone.
            redrawn = by_person if plan.assembly.clips and not plan.parts.row_release else None
            self._held[index] = Client(**vars(plan.clients[index]), rows=own, people=redrawn)
        release, with_rows = self._parts.row_release, [client for client in self if client.size]
        self.data = release(data, with_rows, seed) if release and not released else data
        self._on_device: dict[int, list[Array]] = {}
        self._statistics: dict[int, tuple[int, PrivateSum]] = {}  # with the round that each is for

    def __getitem__(self, index: int) -> Client:
        return self._held[index]

    def __iter__(self) -> Iterator[Client]:
        return iter(self._held.values())

    def __len__(self) -> int:
        return len(self._held)

    def move_to(self, engine: Engine) -> None:
        self.engine, self._on_device = engine, {}

    def _training(self, broadcast: Broadcast) -> Iterator[tuple[int, Client, Streams]]:
        """The participants held here, each with its place among all of them."""
        for place, index in enumerate(broadcast.participants):
            if index in self._held:
                if not self[index].joins(broadcast.number):
                    raise RuntimeError(f"client {index}'s ledger does not cover this round")
                yield place, self[index], Streams(self._seed, index, broadcast.number)

    def lanes(self, broadcast: Broadcast) -> list[Lane]:
        """The local steps for an engine to take; none if a solver takes their place."""
        weights, drifts, lanes = broadcast.weights, broadcast.drifts, []
        for place, client, streams in () if self._parts.solver else self._training(broadcast):
            start = weights if weights.ndim == 1 else weights[place]
            drift = None if drifts is None else drifts[place]
            lanes.append(client.lane(start, broadcast.steering, streams, drift, self.data))
        return lanes

    def reply(self, broadcast: Broadcast, trained: Array) -> Reply:
        """What the participants send, given the models that their lanes ended with."""
        number, weights, plan, query = *broadcast[:2], self._plan, self._parts.query
        own = [client.index for _, client, _ in self._training(broadcast)]
        round = Round(number, plan.job.rounds, self._seed, weights, plan.clients, own)
        round = replace(round, clip_norm=broadcast.steering.clip_norm)
        models = self._send(self._solve(broadcast) if self._parts.solver else trained, round)
        answers = self._ask(query, query.answer, weights, number, "counts") if query else None
        return Reply(models, answers)

    def answer(self, question: Question) -> list[Answers]:
        number, weights, memories = question
        return [
            self._ask(each, partial(each.answer, memory=memory), weights, number, key_of(each))
            for each, memory in zip(self._parts.controllers, memories, strict=True)
        ]

    def means(self, weights: Array, steps: int) -> Ask:
        """For recalibration, `steps` noisy means of terms whose norm for a row is at most 1."""
        plan, put = self._plan, self.engine.put
        clients = [client for client in self if client.size and client.plain_steps.steps]
        rows, size = list(map(self._usable, clients)), sum(client.size for client in clients)
        order, ends = put(np.concatenate(rows)), np.cumsum([0, *map(len, rows)]).tolist()
        scores = self.engine.scores(weights[None], held_out=False)[0]
        xp, targets = namespace(scores), put(self.data.train.targets(scores.shape[-1]))
        # Each client's rows come together. They stay the fast axis, along which NumPy is quick.
        scores, targets = (xp.stack([own[order] for own in a.T]).T for a in (scores, targets))
        most, sums = sensitivity(plan.job.mechanism.neighbours), []
        for client in clients if plan.assembly.private else ():
            entry = client.ledger.find(KEY)
            assert entry
            streams = Streams(self._seed, client.index, plan.job.rounds)
            sums.append(PrivateSum(entry, streams, one_client=client.members == 1))
        std = float(np.linalg.norm([private.std(most, 1 / steps) for private in sums]))

        def ask(terms: Callable[[Array, Array], Array]) -> tuple[Array, float]:
            each = terms(scores, targets)
            totals = [each[a:b].sum(axis=0, dtype=xp.float64) for a, b in pairwise(ends)]
            for place, private in enumerate(sums):
                totals[place] = private.release(totals[place], most, 1 / steps, KEY)
            return sum(totals) / size, std / size

        return ask

    def _send(self, trained: Array, round: Round) -> Array:
        models = trained
        for postprocessor in self._parts.postprocessors:
            models = cast(postprocessor(models, round), "float32")
            if models.shape != trained.shape:
                raise FlDpError(
                    f"a postprocessor returned {tuple(models.shape)}, and not (participants, "
                    "weights)"
                )
        checked = round.number == 1 and self._plan.assembly.noise_is_in_postprocessors
        if checked and bool((models == trained).all(axis=1).any()):
            raise FlDpError("the mechanism's postprocessors sent a model without noise")
        return models

    def _solve(self, broadcast: Broadcast) -> Array:
        assert self._parts.solver
        weights, train = fetch(broadcast.weights), self.data.train
        models = [
            self._parts.solver(
                train[client.rows], weights if weights.ndim == 1 else weights[place], client, own
            )
            for place, client, own in self._training(broadcast)
        ]
        stacked = np.array(models, np.float32).reshape(len(models), weights.shape[-1])
        return beside(broadcast.weights, stacked)

    def _ask(
        self,
        statistic: Statistic,
        answer: Callable[[ScoredRows], Array],
        weights: Array,
        number: int,
        stream: str,
    ) -> Answers:
        """Nothing here waits for the device."""
        scores = cache(lambda: self.engine.scores(weights[None], held_out=False)[0])
        clients = [client for client in self if client.joins(number)]
        values = [answer(self._scored(client, weights, scores)) for client in clients]
        if len({getattr(value, "shape", None) for value in values} - {None}) != 1:
            name = type(statistic).__name__
            raise FlDpError(f"{name}.answer must return an array of one shape for every client")
        stds = np.zeros(len(clients))
        if self._plan.assembly.private:
            most = statistic.sensitivity(self._plan.job.mechanism.neighbours)
            share = statistic.budget_share / self._plan.assembly.statistics_share
            for place, private in enumerate(self._private_sum(c, number) for c in clients):
                values[place] = private.release(values[place], most, share, stream)
                stds[place] = private.std(most, share)
        plans: Sequence = [self._plan.clients[client.index] for client in clients]
        return Answers(plans, cast(namespace(values[0]).stack(values), "float64"), stds)

    def _private_sum(self, client: Client, number: int) -> PrivateSum:
        """One for all the statistics of a round, so that together they cannot overspend it."""
        if self._statistics.get(client.index, (0,))[0] != number:
            entry, streams = (
                client.ledger.find("statistics"),
                Streams(self._seed, client.index, number),
            )
            assert entry
            self._statistics[client.index] = number, PrivateSum(entry, streams)
        return self._statistics[client.index][1]

    def _usable(self, client: Client, stride: int = 1) -> np.ndarray:
        """Every `stride`-th of its rows, without an audit's and without blanks."""
        places, blank = client.rows[: client.size : stride], self.data.train.blank
        return places if blank is None else places[~blank[places]]

    def _rows(self, client: Client) -> list[Array]:
        """Its usable rows, their labels and their groups, on the device."""
        if client.index not in self._on_device:
            own, train = self._usable(client), self.data.train
            arrays = own, train.labels[own], train.groups[own]
            self._on_device[client.index] = [self.engine.put(array) for array in arrays]
        return self._on_device[client.index]

    def _scored(self, client: Client, weights: Array, scores: Callable[[], Array]) -> ScoredRows:
        rows, labels, groups = self._rows(client)

        def norms(stride: int) -> Array:
            return self.engine.gradient_norms(weights, self._usable(client, stride))

        return ScoredRows(
            labels,
            groups,
            self.data.privileged,
            client.size,
            lambda: scores()[rows],
            norms,
            client.members,
        )
