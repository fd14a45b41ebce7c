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
from fl_dp.reporting.runs.chance import influences
from fl_dp.tracking.runs import FAVOURABLE_TAG, METRICS_TAG, ROWS_TAG, StoredRun
from fl_dp.tracking.store import Store


class HeldOutRows(NamedTuple):
    held_out: int
    commonest_share: float | None  # None unless the target is a class
    groups: GroupSizes | None  # likewise
    bootstrap: Bootstrap

    def deviations(
        self, runs: Sequence[StoredRun], tables: Sequence[pd.DataFrame], seed: int
    ) -> dict[str, np.ndarray]:
        """For each metric, (runs, 1 + replicates), from each run's predictions."""
        each = [influences(run, table) for run, table in zip(runs, tables, strict=True)]
        found = {
            name: np.array([self.bootstrap.to_first_order(own[name]) for own in each])
            for name in each[0]
            if all(name in own and np.isfinite(own[name]).all() for own in each)
        }
        for declared in json.loads(runs[0].tags.get(METRICS_TAG, "[]")):  # it has its own meaning
            found.pop(declared["name"], None)
        if self.commonest_share is None:
            return found
        models = [
            # Runs stored by b20e0ed have no scores.
            Predictions(
                t["prediction"].to_numpy(np.int64), t["score"].to_numpy() if "score" in t else None
            )
            for t in tables
        ]
        return found | self.bootstrap.deviations(models, seed)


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
    of_classes, favourable = "accuracy" in run.metrics, int(FAVOURABLE_TAG not in run.tags)
    given = {run.params.get(f"dataset.{key}", "null") for key in ("positive", "favourable")}
    named = given != {"null"} and "macro_roc_auc" in run.metrics
    return HeldOutRows(
        len(labels),
        np.bincount(labels).max() / len(labels) if of_classes else None,
        GroupSizes.of(names, codes, labels) if names and of_classes else None,
        Bootstrap(labels, codes, names, privileged, favourable, named),
    )


def read_predictions(store: Store, runs: Sequence[StoredRun]) -> list[pd.DataFrame] | None:
    tables = [read_artifact(store, run, "predictions.parquet") for run in runs]
    return None if any(table is None for table in tables) else tables
