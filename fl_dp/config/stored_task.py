"""From a stored model's description back to its task."""

from typing import Any

from fl_dp.config.composing.construct import construct, locate
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task


def task_of(stored: dict[str, Any]) -> Task:
    if not (task := stored.get("task")):
        return Classification()
    return construct(locate("dataset.task", task["_target_"]), task)
