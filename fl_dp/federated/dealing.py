"""Which simulated client each of a table's rows belongs to."""

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.partitions import Partition
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import kept_together
from fl_dp.federated.job import Job
from fl_dp.streams import Streams


def dealt_rows(job: Job, data: Dataset, streams: Streams) -> list[np.ndarray]:
    """Each client's training rows. All the rows of one person go to one client."""
    dealt = job.partition.deal(data, job.nodes, streams.generator("partition"))
    return kept_together(dealt, data.people) if data.person else dealt


def budgets_by_client(job: Job, data: Dataset) -> dict[int, float]:
    """`privacy.budgets`, with each client's index in place of its name."""
    budgets = job.privacy.budgets if "epsilon" in job.mechanism.reads else {}
    names = job.partition.names(data, job.nodes) if budgets else []
    return {
        names.index(cells.find(name, names, "privacy.budgets", "client")): epsilon
        for name, epsilon in budgets.items()
    }


def people_with_planted(data: Dataset, planted: int, copies: int) -> np.ndarray:
    """Whose each training row is, after an audit has planted people with `copies` rows each."""
    return np.concatenate([data.people, len(data.train) + np.tile(np.arange(planted), copies)])


def count_units(rows: np.ndarray, people: np.ndarray | None) -> int:
    """The number of these rows or, if `people` says whose each row is, of their people."""
    return len(rows if people is None else np.unique(people[rows]))


def training_owners(dealt: list[np.ndarray], rows: int) -> np.ndarray:
    """The client of each of so many training rows, or -1."""
    owners = np.full(rows, -1)
    owners[np.concatenate(dealt)] = np.repeat(np.arange(len(dealt)), list(map(len, dealt)))
    return owners


def owners_of_test_rows(
    partition: Partition, data: Dataset, dealt: list[np.ndarray], generator: np.random.Generator
) -> np.ndarray:
    """The client of each of `data.test`, or -1.

    A client whose training rows were dealt to it gets its share of each class and group, so that
    its held-out rows have its own mix.
    """
    owners, trained_by = np.full(len(data.test), -1), training_owners(dealt, len(data.train))
    if (named_owners := partition.held_out_owners(data)) is not None:
        owners[: len(named_owners)] = named_owners
    elif not data.kept_whole:
        train, test = (_strata(rows, partition, data) for rows in (data.train, data.test))
        for stratum in np.intersect1d(train, test):
            clients = np.sort(trained_by[train == stratum])
            rows = generator.permutation(np.flatnonzero(test == stratum))
            places = (np.arange(len(rows)) + generator.random()) * len(clients) / len(rows)
            owners[rows] = clients[places.astype(int)]
    if data.folds is not None:  # the held-out rows are the training rows
        owners[: len(trained_by)] = trained_by
    return owners


def _strata(rows: Split, partition: Partition, data: Dataset) -> np.ndarray:
    """A number for each row's class and group, or one for all if the partition reads neither."""
    if partition.blind:
        return np.zeros(len(rows), np.int64)
    return rows.labels * (len(data.groups) + 1) + rows.groups + 1
