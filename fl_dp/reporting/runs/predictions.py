"""The held-out rows that runs were scored on, and what they predicted for them.

A run's artifacts may be gone, which leaves the rest of a report as it is.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import PATHS
from fl_dp.errors import FlDpError
from fl_dp.evaluation.bootstrap import Bootstrap, Predictions
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.tracking.runs import FAVOURABLE_TAG, ROWS_TAG, StoredRun
from fl_dp.tracking.store import Store


class HeldOutRows(NamedTuple):
    held_out: int
    commonest_share: float
    groups: GroupSizes | None
    bootstrap: Bootstrap


def rows_key(run: StoredRun) -> tuple[str, ...]:
    """A key that is equal for runs with the same held-out rows."""
    fingerprint = run.tags["data.fingerprint"]
    keys = (k for k in run.params if k.startswith("dataset") and not (fingerprint and k in PATHS))
    return (
        fingerprint,
        run.tags.get(ROWS_TAG, ""),
        *sorted(f"{key}={run.params[key]}" for key in keys),
    )


def read_artifact(store: Store, run: StoredRun, name: str, columns: list[str] | None = None) -> Any:
    """The content of a run's JSON or Parquet file, or None if the file is gone."""
    try:
        with store.artifact(run.id, name) as file:
            if name.endswith(".json"):
                return json.loads(file.read_bytes())
            return pd.read_parquet(file, columns=columns)
    except FlDpError:
        return None


def read_rows(store: Store, run: StoredRun) -> HeldOutRows | None:
    if (table := read_artifact(store, run, "predictions.parquet", ["label", "group"])) is None:
        return None
    labels = table["label"].to_numpy(np.int64)
    codes, found = pd.factorize(table["group"], sort=True)
    names = list(found)
    privileged = names.index(own) if (own := run.tags.get("data.privileged")) in names else 0
    return HeldOutRows(
        len(labels),
        np.bincount(labels).max() / len(labels),
        GroupSizes.of(names, codes, labels) if names else None,
        Bootstrap(labels, codes, names, privileged, int(FAVOURABLE_TAG not in run.tags)),
    )


def read_predictions(store: Store, runs: Sequence[StoredRun]) -> list[Predictions] | None:
    found = []
    for run in runs:
        ranked = "roc_auc" in run.metrics  # runs stored by b20e0ed have no AUC and no scores
        columns = ["prediction", "score"] if ranked else ["prediction"]
        if (table := read_artifact(store, run, "predictions.parquet", columns)) is None:
            return None
        scores = table["score"].to_numpy() if ranked else None
        found.append(Predictions(table["prediction"].to_numpy(np.int64), scores))
    return found
