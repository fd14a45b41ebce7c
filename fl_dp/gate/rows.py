"""The private rows that a gate holds, and the view of them that it gives to a query."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import Engine
from fl_dp.gate.client import Client, ClientPlan
from fl_dp.gate.moments import MOST_ROWS_OF_A_PERSON, Moment
from fl_dp.gate.query import Public, Query


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Some private rows, as a released model sees them. Its arrays are on the engine's device."""

    column: Callable[[str], Any]  # gives each of the properties below, when it is first needed
    count: int
    privileged: int  # the index of the privileged group
    group_count: int
    class_count: int = 2
    size: int = 0  # the public size of the client whose rows these are

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> "ScoredRows":
        def column(name: str) -> Any:
            return self.column(name)[span]

        return replace(self, column=column, count=len(range(self.count)[span]))

    @property
    def labels(self) -> Array:
        """Each row's class."""
        return self.column("labels")

    @property
    def groups(self) -> Array:
        """Each row's group, or -1 for a row of no known group."""
        return self.column("groups")

    @property
    def features(self) -> Array:
        """The model's inputs, as (rows, features)."""
        return self.column("features")

    @property
    def scores(self) -> Array:
        """The model's scores, as (rows, outputs). For classes, these are the logits."""
        return self.column("scores")

    @property
    def targets(self) -> Array:
        """What the loss compares each row's scores with."""
        return self.column("targets")

    @property
    def on_host(self) -> Split:
        """The rows in NumPy's arrays, without their scores."""
        return self.column("on_host")

    def gradient_norms(self) -> Array:
        """The norm of each row's gradient, before clipping."""
        return self.column("gradient_norms")


class Selection(NamedTuple):
    """The rows that one query reads. There is one for each unit that ε protects, unless the
    query is a `Moment`, which reads several of a person's."""

    clients: Sequence[ClientPlan]
    rows: Any  # each client's in turn, as anything that has a length and can be sliced
    ends: Sequence[int]  # the first is 0, and the others are where each client's rows end
    blank: Array = None  # whether each row must add nothing; None if no row can be blank
    starts: np.ndarray | None = None  # where each person's rows begin, if they may have several


class PrivateRows(Protocol):
    """One of the ledger's sets of rows: the training, the validation or the held-out ones."""

    def select(self, query: Query, public: Public) -> Selection:
        """The rows of the clients that answer this query. It computes nothing from them yet."""


@dataclass(frozen=True, eq=False)
class FixedRows:
    """One party's rows, where they need no engine: a table's cells, or rows that are scored."""

    index: int  # of the party
    rows: Any
    blank: np.ndarray | None = None

    def select(self, query: Query, public: Public) -> Selection:
        """All the rows."""
        party = ClientPlan.without_training(self.index, len(self.rows))
        return Selection([party], self.rows, [0, len(self.rows)], self.blank)


class EncodedRows:
    """The clients' training or held-out rows, which an engine scores when a query needs it."""

    def __init__(
        self, data: Dataset, clients: Sequence[Client], engine: Engine, held_out: bool = False
    ) -> None:
        self._data, self._clients, self._engine, self._held_out = data, clients, engine, held_out
        self._split = data.test if held_out else data.train
        self._last_places: dict[object, _Places] = {}
        self._last_scored: tuple[_Places, Array, ScoredRows] | None = None

    def select(self, query: Query, public: Public) -> Selection:
        """The answering clients' rows. Their scores are kept for as long as the weights stay."""
        clients = [client for client in self._clients if query.is_asked_of(client, public.round)]
        key = query.most_rows, isinstance(query, Moment), *(client.index for client in clients)
        if key not in self._last_places:
            self._last_places = {key: self._places(clients, query)}
        places, last = self._last_places[key], self._last_scored
        if not (last and last[0] is places and last[1] is public.weights):
            last = self._last_scored = places, public.weights, self._scored(places, public.weights)
        blank = None if self._split.blank is None else places.column("blank")
        return Selection(clients, last[2], places.ends, blank, places.starts)

    def _places(self, clients: Sequence[Client], query: Query) -> "_Places":
        """The clients' rows, without those that an audit planted."""
        by_client = [c.rows[: c.size : c.stride(query.most_rows)] for c in clients]
        people = [c.whole_people.first(c.size) for c in clients if c.whole_people]
        starts = None
        if people and isinstance(query, Moment):
            people = [of_client.at_most(MOST_ROWS_OF_A_PERSON) for of_client in people]
            by_client = [of_client.rows for of_client in people]
            offsets = np.cumsum([0, *map(len, by_client)])
            starts = np.concatenate([p.starts + at for p, at in zip(people, offsets, strict=False)])
        indices, split, put = np.concatenate(by_client), self._split, self._engine.put
        makers = {
            "indices": lambda: put(indices),
            "labels": lambda: put(split.labels[indices]),
            "groups": lambda: put(split.groups[indices]),
            "blank": lambda: put(np.asarray(split.blank)[indices]),
            "features": lambda: put(np.asarray(split.features[indices])),
            "on_host": lambda: replace(split[indices], blank=None),
        }
        ends = np.cumsum([0, *map(len, by_client)]).tolist()
        return _Places(indices, ends, _lazily(makers), starts)

    def _scored(self, places: "_Places", weights: Array) -> ScoredRows:
        engine = self._engine

        def scores() -> Array:
            of_all_rows = engine.scores(weights[None], held_out=self._held_out)[0]
            return _gathered(of_all_rows, places.column("indices"))

        def targets() -> Array:
            of_all_rows = engine.put(self._split.targets(column("scores").shape[-1]))
            return _gathered(of_all_rows, places.column("indices"))

        makers = {
            "scores": scores,
            "targets": targets,
            "gradient_norms": lambda: engine.gradient_norms(weights, places.indices),
        }
        column, data = _lazily(makers, otherwise=places.column), self._data
        classes = max(len(data.classes), 1)
        return ScoredRows(column, len(places.indices), data.privileged, len(data.groups), classes)


class _Places(NamedTuple):
    """Which rows a query reads, with those of their columns that depend on no model."""

    indices: np.ndarray
    ends: list[int]
    column: Callable[[str], Any]
    starts: np.ndarray | None


def _lazily(
    makers: Mapping[str, Callable[[], Any]], otherwise: Callable[[str], Any] | None = None
) -> Callable[[str], Any]:
    """A function from a column's name to the column, which is made once, when it is asked for."""

    @cache
    def column(name: str) -> Any:
        return otherwise(name) if otherwise and name not in makers else makers[name]()

    return column


def _gathered(array: Array, indices: Array) -> Array:
    """`array[indices]`, stored with the rows as the fast axis, along which NumPy is quick."""
    return namespace(array).stack([column[indices] for column in array.T]).T
