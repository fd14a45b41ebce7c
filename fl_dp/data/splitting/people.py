"""Rows that belong together: a person's, or a client's."""

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.errors import require


def clients_in(column: pd.Series) -> np.ndarray:
    """Return each row's client, numbered from 0 in the order of their names."""
    return pd.factorize(cells.each(column, cells.fold), sort=True)[0]


def people_in(column: pd.Series) -> np.ndarray:
    """Return each row's person, numbered from 0. A row that names nobody is a person of its own."""
    names = cells.each(column, cells.name)
    codes = np.where(names == "", -1 - np.arange(len(names)), pd.factorize(names, sort=True)[0])
    return np.unique(codes, return_inverse=True)[1]


def spread_over(people: np.ndarray, clients: np.ndarray) -> int:
    """Count the people who have rows at several clients."""
    return int((pd.Series(clients).groupby(people).nunique() > 1).sum())


def kept_together(dealt: list[np.ndarray], people: np.ndarray) -> list[np.ndarray]:
    """Return each client's rows, once every person has gone to the client of their first row."""
    rows, sizes = np.concatenate(dealt), list(map(len, dealt))
    owners = np.full(len(people), -1)
    owners[rows] = np.repeat(np.arange(len(dealt)), sizes)
    first = pd.Series(rows).groupby(people[rows]).transform("min").to_numpy()
    order = np.argsort(owners[first], kind="stable")
    return np.split(rows[order], np.cumsum(np.bincount(owners[first], minlength=len(dealt)))[:-1])


def units_of(frame: pd.DataFrame, whole_clients: str | None, person: str | None) -> np.ndarray:
    """Return the unit that each row is held out with: its client, its person, or itself alone."""
    people = people_in(frame[person]) if person else np.arange(len(frame))
    if whole_clients is None:
        return people
    clients = clients_in(frame[whole_clients])
    spread = spread_over(people, clients) if person else 0
    advice = f"{spread:,} people have rows at several clients, so whole clients cannot be held out."
    require(not spread, "dataset.person", person, advice)
    return clients
