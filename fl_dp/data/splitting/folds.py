"""`dataset.folds`: every row is scored once, by a model that was trained without its fold."""

from typing import Literal

import numpy as np

from fl_dp.errors import require

MOST_FOLDS = 50


def folds_of(
    setting: int | Literal["clients"], strata: np.ndarray, units: np.ndarray, seed: int
) -> np.ndarray:
    """Return each row's fold, from 0. `units` are what stays together: clients, people or rows."""
    _, first, unit, sizes = np.unique(
        units, return_index=True, return_inverse=True, return_counts=True
    )
    if setting == "clients":
        require(len(sizes) > 1, "dataset.folds", setting, "the rows are all of one client.")
        return _by_size(sizes)[unit]
    advice = f"there are only {len(sizes):,} rows, people or clients to divide."
    require(setting <= len(sizes), "dataset.folds", setting, advice)
    # Dealt out in the order of their strata, every fold gets the same mix. Otherwise a fold with
    # more events would be scored by a model that saw fewer, and a small site's AUC would sink.
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), strata[first]))
    return (np.argsort(order) % setting)[unit]


def _by_size(sizes: np.ndarray) -> np.ndarray:
    """Give each client a fold. Beyond the limit, each further one joins the smallest fold so
    far."""
    folds, loads = np.empty(len(sizes), np.int64), np.zeros(min(len(sizes), MOST_FOLDS))
    for client in np.argsort(-sizes, kind="stable"):
        folds[client] = fold = loads.argmin()
        loads[fold] += sizes[client]
    return folds
