"""The held-out rows that runs were scored on, and what they predicted for them.

A run's artifacts may be gone, which leaves the rest of a report as it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import PATHS
from fl_dp.errors import FlDpError
from fl_dp.evaluation.bootstrap import Bootstrap, Predictions
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.tracking.runs import FAVOURABLE_TAG, StoredRun
from fl_dp.tracking.store import Store


class Rows(NamedTuple):
    held_out: int
    commonest_share: float
    groups: GroupSizes | None
    bootstrap: Bootstrap


def rows_key(run: StoredRun) -> tuple[str, ...]:
    """Equal for runs that have the same held-out rows."""
    fingerprint = run.tags["data.fingerprint"]
    keys = (k for k in run.params if k.startswith("dataset") and not (fingerprint and k in PATHS))
    return fingerprint, *sorted(f"{key}={run.params[key]}" for key in keys)


def _read(store: Store, run: StoredRun, columns: list[str]) -> pd.DataFrame | None:
    try:
        with store.artifact(run.id, "predictions.parquet") as file:
            return pd.read_parquet(file, columns=columns)
    except FlDpError:
        return None


def read_rows(store: Store, run: StoredRun) -> Rows | None:
    if (table := _read(store, run, ["label", "group"])) is None:
        return None
    labels = table["label"].to_numpy(np.int64)
    codes, found = pd.factorize(table["group"], sort=True)
    names = list(found)
    privileged = names.index(run.tags["data.privileged"]) if names else 0
    return Rows(
        len(labels),
        np.bincount(labels).max() / len(labels),
        GroupSizes.of(names, codes, labels) if names else None,
        Bootstrap(labels, codes, names, privileged, int(FAVOURABLE_TAG not in run.tags)),
    )


def read_predictions(store: Store, runs: Sequence[StoredRun]) -> list[Predictions] | None:
    found = []
    for run in runs:
        ranked = "roc_auc" in run.metrics  # the first release kept neither that nor the scores
        if (table := _read(store, run, ["prediction", *["score"] * ranked])) is None:
            return None
        scores = table["score"].to_numpy() if ranked else None
        found.append(Predictions(table["prediction"].to_numpy(np.int64), scores))
    return found
