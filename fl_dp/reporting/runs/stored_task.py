"""A stored run's task and metrics, as far as they can be known without importing a user's code."""

import json

import pandas as pd

from fl_dp.evaluation.metric import Metric, recomputable
from fl_dp.evaluation.metrics import ACCURACY
from fl_dp.evaluation.ranking import MACRO_ROC_AUC
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.stored_metrics import StoredMetric
from fl_dp.tasks.built_in import built_in_tasks
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task
from fl_dp.tracking.runs import METRICS_TAG, StoredRun


def task_of(run: StoredRun) -> Task:
    """Return the task that a run's settings name, or what stands in for a user's own."""
    name = run.params.get("dataset.task", "auto")
    if name == "auto":  # a run whose target turned out to be no class names its task
        return Classification()
    kind = built_in_tasks().get(name) or _stand_in(run)
    return kind.from_logged(run.metrics)


def _stand_in(run: StoredRun) -> type[Task]:
    """Find the built-in task that a user's task was measured as, since it may be a subclass."""
    for kind in built_in_tasks().values():
        if kind.metrics and all(metric.name in run.metrics for metric in kind.metrics):
            return kind
    return Classification if ACCURACY in run.metrics else Task


def has_positive(run: StoredRun) -> bool:
    """Tell whether one class is the positive one. Of more than two, the settings must name it."""
    named = any(
        run.params.get(f"dataset.{key}", "null") != "null" for key in ("positive", "favourable")
    )
    return named or MACRO_ROC_AUC.name not in run.metrics


def declared_by(run: StoredRun) -> list[StoredMetric]:
    """Return the metrics that the run's evaluator declared."""
    return [
        StoredMetric.from_json(fields) for fields in json.loads(run.tags.get(METRICS_TAG, "[]"))
    ]


def predicted_rows(run: StoredRun, table: pd.DataFrame) -> PredictedRows:
    """Read a run's predictions.parquet as the rows that its metrics take."""
    columns = {str(name): values.to_numpy() for name, values in table.items()}
    return task_of(run).predicted_rows(columns, has_positive(run))


def computable_metrics(run: StoredRun, rows: PredictedRows) -> list[Metric]:
    """Pick the run's metrics, ours or the user's, that its stored rows can give again."""
    return recomputable([*task_of(run).metrics, *declared_by(run)], run.metrics, rows)
