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
from fl_dp.evaluation.bootstrap import Bootstrap
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.evaluation.metric import influences_of
from fl_dp.evaluation.risks import BRIER, OBSERVED_TO_EXPECTED
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.reporting.runs.stored_task import (
    computable_metrics,
    declared_by,
    predicted_rows,
    task_of,
)
from fl_dp.tracking.runs import FAVOURABLE_TAG, ROWS_TAG, StoredRun
from fl_dp.tracking.store import Store


class HeldOutRows(NamedTuple):
    """What all the runs that were scored on the same rows have in common."""

    held_out: int  # the number of rows
    commonest_share: float | None  # the share of the commonest class, if the target is a class
    groups: GroupSizes | None  # None unless there are groups, and the target is a class
    bootstrap: Bootstrap

    def deviations(
        self, run: StoredRun, models: Sequence[PredictedRows], seed: int
    ) -> dict[str, np.ndarray]:
        """Find how far the bootstrap moves each metric, as (models, 1 + replicates).

        The models are the seeds of one setting, and `run` is any of their runs.
        """
        deviations = self.bootstrap.of_classifiers(models, seed) if task_of(run).has_classes else {}
        # A declared metric has its own meaning, even if it takes the name of a built-in one.
        declared = declared_by(run)
        taken_names = {*deviations, *(metric.name for metric in declared)}
        by_influence = [
            metric
            for metric in computable_metrics(run, models[0])
            if metric in declared or metric.name not in taken_names
        ]
        if BRIER.name in run.metrics and OBSERVED_TO_EXPECTED.applies_to(models[0]):
            by_influence.append(OBSERVED_TO_EXPECTED)
        influences = [influences_of(by_influence, rows) for rows in models]
        for name in influences[0]:
            by_model = [of_model[name] for of_model in influences]
            if np.isfinite(by_model).all():
                deviations[name] = np.array(list(map(self.bootstrap.to_first_order, by_model)))
        return deviations


def rows_key(run: StoredRun) -> tuple[str, ...]:
    """Return a key that is equal for runs with the same held-out rows."""
    fingerprint = run.tags["data.fingerprint"]
    keys = [key for key in run.params if key.startswith("dataset")]
    if fingerprint:  # it identifies the table, wherever that was read from
        keys = [key for key in keys if key not in PATHS]
    return (
        fingerprint,
        run.tags.get(ROWS_TAG, ""),
        *sorted(f"{key}={run.params[key]}" for key in keys),
    )


def read_artifact(store: Store, run: StoredRun, name: str, columns: list[str] | None = None) -> Any:
    """Read a run's JSON or Parquet file, or return None if the file is gone."""
    try:
        with store.artifact(run.id, name) as file:
            if name.endswith(".json"):
                return json.loads(file.read_bytes())
            return pd.read_parquet(file, columns=columns)
    except FlDpError:
        return None


def read_rows(store: Store, run: StoredRun) -> HeldOutRows | None:
    """Read the labels and groups of a run's held-out rows, or return None if they are gone."""
    if (table := read_artifact(store, run, "predictions.parquet", ["label", "group"])) is None:
        return None
    labels = table["label"].to_numpy(np.int64)
    groups, distinct = pd.factorize(table["group"], sort=True)
    names = list(distinct)
    privileged = run.tags.get("data.privileged")
    bootstrap = Bootstrap(
        labels,
        groups,
        names,
        privileged=names.index(privileged) if privileged in names else 0,
        favourable=0 if FAVOURABLE_TAG in run.tags else 1,
    )
    if not task_of(run).has_classes:
        return HeldOutRows(len(labels), None, None, bootstrap)
    sizes = GroupSizes.of(names, groups, labels) if names else None
    return HeldOutRows(len(labels), np.bincount(labels).max() / len(labels), sizes, bootstrap)


def read_predictions(store: Store, run: StoredRun) -> PredictedRows | None:
    """Read what a run predicted for its held-out rows, or return None if that is gone."""
    table = read_artifact(store, run, "predictions.parquet")
    return None if table is None else predicted_rows(run, table)
