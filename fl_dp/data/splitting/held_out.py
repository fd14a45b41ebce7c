"""Which rows are held out.

A split gives each row a place, which is from 0 to 1 if the row trains, and from 0 to -1 if it is
held out. The rows nearest to 0 are those that a smaller sample keeps.
"""

import numpy as np

from fl_dp.errors import FlDpError, require

_TOO_FEW = "too few clients, or people, are left to set one aside."


def by_class(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return the places of a random split that holds out the same share of each label."""
    places, draws = np.empty(len(labels)), np.random.default_rng(seed).random(len(labels))
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        rows = rows[np.argsort(draws[rows])]
        held = _share_of(len(rows), fraction)
        for side, sign in ((rows[:held], -1), (rows[held:], 1)):
            places[side] = sign * (np.arange(len(side)) + 0.5) / len(side)
    return places


def by_client(clients: np.ndarray, fraction: float, seed: int | list[int]) -> np.ndarray:
    """Return places that hold out whole clients, given each row's client, numbered from 0."""
    count, generator = clients.max() + 1, np.random.default_rng(seed)
    require(count > 1, "dataset.hold_out", "clients", _TOO_FEW)
    held = generator.permutation(count) < _share_of(count, fraction)
    return np.where(held[clients], -1, 1) * (1 - generator.random(len(clients)))


def by_coins(
    units: np.ndarray, held_out: float | np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return places that each unit's own coin decides, whatever its rows hold. `held_out` is the
    share to hold out, or a mask of the rows of a given split."""
    side, place = generator.random((2, units.max() + 1))[:, units]
    held = held_out if isinstance(held_out, np.ndarray) else side < held_out
    return np.where(held, -1, 1) * (1 - place)


def rows_by_coins(places: np.ndarray, expected: float, most: int | None) -> np.ndarray:
    """Return about `most` of the rows with a positive place. Unlike in `first_rows`, no row can
    push another out."""
    share = 1.0 if most is None else most / max(expected, 1)
    return first_rows(np.where((places > 0) & (places <= share), places, np.inf), None)


def as_given(held_out: np.ndarray, seed: int) -> np.ndarray:
    """Return the places of a published split. The seed decides which rows a smaller sample
    keeps."""
    return np.where(held_out, -1, 1) * (1 - np.random.default_rng(seed).random(len(held_out)))


def as_in_two_files(held_out: np.ndarray, units: np.ndarray, seed: int) -> np.ndarray:
    """Return the places of a split into two files, and refuse a unit that is in both."""
    if held_out.all() or not held_out.any():
        empty = "dataset.path" if held_out.all() else "dataset.test_path"
        raise FlDpError(f"{empty} has no row with a label.")
    if both := len(np.intersect1d(units[held_out], units[~held_out])):
        raise FlDpError(
            f"dataset.test_path: {both:,} client(s) or people have rows in both files, and these "
            "settings hold each of them out whole."
        )
    return as_given(held_out, seed)


def _share_of(count: int, fraction: float) -> int:
    return min(max(round(fraction * count), 1), count - 1)


def first_rows(places: np.ndarray, most: int | None) -> np.ndarray:
    """Return the rows with the `most` lowest finite places, in the table's order."""
    rows = np.argsort(places, kind="stable")[: np.isfinite(places).sum()][:most]
    if not len(rows):
        raise FlDpError("Too few usable rows are left to train on and to hold out.")
    return np.sort(rows)
