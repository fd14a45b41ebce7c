"""The built-in tasks, for reading what was stored without importing code that it names."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

import fl_dp.tasks
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task


@cache
def built_in_tasks() -> dict[str, type[Task]]:
    """Find the task in each module of this package. Its YAML file has the module's name."""
    tasks = {}
    for _, name, _ in pkgutil.iter_modules(fl_dp.tasks.__path__):
        module = importlib.import_module(f"fl_dp.tasks.{name}")
        for member in vars(module).values():
            is_task = isinstance(member, type) and issubclass(member, Task) and member is not Task
            if is_task and member.__module__ == module.__name__:
                tasks[name] = member
    return tasks


def task_of_model(stored: Mapping[str, Any]) -> Task:
    """Return the task in a model.json. A plain `Task` stands in for a user's own."""
    if not (described := stored.get("task")):
        return Classification()
    for kind in built_in_tasks().values():
        if described["_target_"] == f"{kind.__module__}.{kind.__qualname__}":
            return kind.from_json(described)
    return Task()


def task_of_export(about: Mapping[str, Any]) -> Task:
    """Return the task in an export's encoding.json. A plain `Task` stands in for a user's own."""
    for kind in built_in_tasks().values():
        if kind.export_key and kind.export_key in about:
            return kind.from_json(about[kind.export_key])
    return Classification() if about["classes"] else Task()
