"""Deal the training rows to clients. Each row goes to exactly one; a client may get none."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset
from fl_dp.data.names import spellings
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import clients_in, spread_over
from fl_dp.errors import require

MOST_COLUMN_CLIENTS = 10_000


@dataclass(frozen=True)
class Partition:
    """A way to deal the training rows to clients. A subclass gives `owners`."""

    def count(self, data: Dataset, nodes: int) -> int:
        """Return the number of clients, given the `nodes` setting."""
        return nodes

    def names(self, data: Dataset, nodes: int) -> list[str]:
        """Return the names by which settings refer to the clients."""
        return list(map(str, range(nodes)))

    def describe(self, data: Dataset) -> str:
        """Return what the user should see of the clients before training, if anything."""
        return ""

    def owners(self, data: Dataset, nodes: int, generator: np.random.Generator) -> np.ndarray:
        """Return the client of each training row."""
        raise NotImplementedError

    def held_out_owners(self, data: Dataset) -> np.ndarray | None:
        """Return the client of each held-out row, and perhaps then of each validation row, with -1
        for none. The result is None if clients have no such rows."""
        return None

    @property
    def blind(self) -> bool:
        """Whether, with `dataset.split=coins`, no row has a say in where any other goes."""
        return type(self) in (Iid, Quantity, Column)

    def deal(self, data: Dataset, nodes: int, generator: np.random.Generator) -> list[np.ndarray]:
        """Return each client's rows, in random order."""
        owners = self.owners(data, nodes, generator)
        shuffled = generator.permutation(len(owners))
        rows = shuffled[np.argsort(owners[shuffled], kind="stable")]
        return np.split(rows, np.cumsum(np.bincount(owners, minlength=nodes))[:-1])


@dataclass(frozen=True)
class Iid(Partition):
    """Rows go to clients at random: in equal numbers, or with coins each by a draw of its own."""

    def owners(self, data: Dataset, nodes: int, generator: np.random.Generator) -> np.ndarray:
        if data.coins is not None:
            return generator.integers(nodes, size=len(data.train))
        return generator.permutation(len(data.train)) % nodes


@dataclass(frozen=True)
class Dirichlet(Partition):
    """Each class is dealt over the clients in shares from Dir(α) (Yurochkin et al. 2019)."""

    alpha: float

    def __post_init__(self) -> None:
        require(0 < self.alpha < math.inf, "partition.alpha", self.alpha, "give a positive number.")

    def strata(self, data: Dataset) -> np.ndarray:
        """Return the number of each row's class, or of whatever else is dealt apart."""
        return data.train.labels

    def counts(self, totals: np.ndarray, nodes: int, generator: np.random.Generator) -> np.ndarray:
        """Return how many rows of each stratum each client gets, as (strata, clients). Each
        stratum's counts add up to its entry in `totals`."""
        shares = generator.dirichlet(np.full(nodes, self.alpha), len(totals))
        ends = np.round(np.cumsum(shares, axis=1) * totals[:, None]).astype(int)
        return np.diff(ends, axis=1, prepend=0)

    def owners(self, data: Dataset, nodes: int, generator: np.random.Generator) -> np.ndarray:
        labels = self.strata(data)
        owners = np.empty(len(labels), np.int64)
        for label, counts in enumerate(self.counts(np.bincount(labels), nodes, generator)):
            owners[labels == label] = generator.permutation(np.repeat(np.arange(nodes), counts))
        return owners


@dataclass(frozen=True)
class Quantity(Dirichlet):
    """Clients get random rows, in shares from Dir(α), so only their sizes differ (Li et al.
    2022)."""

    def strata(self, data: Dataset) -> np.ndarray:
        return np.zeros(len(data.train), np.int64)

    def owners(self, data: Dataset, nodes: int, generator: np.random.Generator) -> np.ndarray:
        if data.coins is None:
            return super().owners(data, nodes, generator)
        shares = generator.dirichlet(np.full(nodes, self.alpha))
        return generator.choice(nodes, len(data.train), p=shares)


@dataclass(frozen=True)
class Group(Dirichlet):
    """Each protected group is dealt in shares from Dir(α) (Ezzeldin et al. 2023)."""

    def count(self, data: Dataset, nodes: int) -> int:
        require(data.groups, "partition", "group", "it deals by group; set dataset.protected.")
        return nodes

    def strata(self, data: Dataset) -> np.ndarray:
        return data.train.groups % (len(data.groups) + 1)  # the last is for rows of no group


@dataclass(frozen=True)
class DirichletMix(Dirichlet):
    """Clients of equal size draw their label mix from Dir(αq), q being the whole's (Hsu et al.
    2019). When a class runs out, a client fills up from those that are left."""

    def counts(self, totals: np.ndarray, nodes: int, generator: np.random.Generator) -> np.ndarray:
        counts, left = np.zeros((len(totals), nodes), int), totals.copy()
        prior = np.maximum(self.alpha * totals / totals.sum(), 1e-300)
        for client in range(nodes):
            mix, size = generator.dirichlet(prior), left.sum() // (nodes - client)
            while wanted := size - counts[:, client].sum():  # each pass fills up or empties a class
                odds = mix * (left > 0) if mix[left > 0].sum() > 1e-100 else left
                drawn = np.minimum(generator.multinomial(wanted, odds / odds.sum()), left)
                counts[:, client] += drawn
                left -= drawn
        return counts


@dataclass(frozen=True)
class Column(Partition):
    """Each value of a column, such as a hospital, is a client."""

    column: str | int | None

    def _column(self, data: Dataset) -> pd.Series:
        require(self.column is not None, "partition.column", "null", "name the clients' column.")
        return data.cells[cells.find(self.column, list(data.cells), "partition.column")]

    def count(self, data: Dataset, nodes: int) -> int:
        clients = spellings(self._column(data), []).nunique()
        advice = f"it makes {clients:,} clients, and the limit is {MOST_COLUMN_CLIENTS:,}."
        require(clients <= MOST_COLUMN_CLIENTS, "partition.column", self.column, advice)
        return clients

    def names(self, data: Dataset, nodes: int) -> list[str]:
        spelt = spellings(self._column(data), []).unique()
        return [name or "(missing)" for name in sorted(spelt, key=cells.fold)]

    def describe(self, data: Dataset) -> str:
        sizes = spellings(self._column(data), []).replace("", "(missing)").value_counts()
        listed = ", ".join(f"{value} {rows:,}" for value, rows in sizes.head(12).items())
        text = f"{len(sizes):,} clients, with rows: {listed}"
        if len(sizes) > 12:
            text += ", ..."
        if data.person and (count := spread_over(data.people, clients_in(self._column(data)))):
            text += f". {count:,} people are at several, and go to that of their first row"
        return text

    def owners(self, data: Dataset, nodes: int, generator: np.random.Generator) -> np.ndarray:
        return clients_in(self._column(data))

    def held_out_owners(self, data: Dataset) -> np.ndarray | None:
        column = self._column(data)
        # A dataset that a user's own `load` made may lack the cells.
        if column.name not in data.held_out_cells or data.kept_whole == column.name:
            return None
        clients = pd.factorize(cells.each(column, cells.fold), sort=True)[1]
        tables = [table for table in (data.held_out_cells, data.validation_cells) if len(table)]
        held_out = np.concatenate([cells.each(table[column.name], cells.fold) for table in tables])
        return pd.Index(clients).get_indexer(held_out).astype(np.int64)
