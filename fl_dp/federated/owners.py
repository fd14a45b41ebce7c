"""Which client each held-out or validation row belongs to."""

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.partitions import Partition


def training_owners(dealt: list[np.ndarray], rows: int) -> np.ndarray:
    owners = np.full(rows, -1)
    owners[np.concatenate(dealt)] = np.repeat(np.arange(len(dealt)), list(map(len, dealt)))
    return owners


def owners_of_test_rows(
    partition: Partition, data: Dataset, dealt: list[np.ndarray], generator: np.random.Generator
) -> np.ndarray:
    """For each of `data.test`, its client or -1. A client whose training rows were dealt to it gets
    its share of each class and group, so that its held-out rows have its own mix."""
    owners, trained_by = np.full(len(data.test), -1), training_owners(dealt, len(data.train))
    if (own := partition.held_out_owners(data)) is not None:
        owners[: len(own)] = own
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
    if partition.blind:
        return np.zeros(len(rows), np.int64)
    return rows.labels * (len(data.groups) + 1) + rows.groups + 1
