"""`dataset.task=auto`: what a user's target is, as far as its column shows."""

from dataclasses import replace

import numpy as np

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.quantities import MANY, distinct_numbers, looks_like_codes
from fl_dp.data.reading import cells, meanings
from fl_dp.data.stages import Raw
from fl_dp.errors import FlDpError
from fl_dp.tasks.task import Task


def task_for(setup: Setup, raw: Raw) -> tuple[str, str]:
    """The task of a job that names none, and a note if there was reason to doubt."""
    source = setup.source
    if setup.schema.task != "auto" or source.synthetic:
        return setup.schema.task, ""
    target = cells.find(source.target, list(raw.frame), "dataset.target")
    declared = target in source.by_column(raw.frame, "categories")
    if declared or source.positive is not None or setup.schema.favourable is not None:
        return "auto", ""
    if target in source.by_column(raw.frame, "bounds"):
        return "regression", f"{target} has bounds, so this is a regression"
    counts = distinct_numbers(raw.frame[target])
    if len(counts) <= MANY or (source.published and looks_like_codes(counts)):
        return "auto", ""
    has = f"{target} has {len(counts):,} distinct numbers"
    if setup.schema.split == "coins" and setup.assembly.private:  # no row may decide the task
        raise FlDpError(f"{has}. Set dataset.task=regression, or else classification.")
    if meanings.names_a_code(target) or looks_like_codes(counts):
        return "auto", f"{has}, taken as classes; for a quantity, set dataset.task=regression"
    return "regression", f"{has}, so this is a regression; if not, set dataset.task=classification"


def encoded(data: Dataset, task: Task) -> Dataset:
    """With the values that the task's loss is given."""

    def split(rows: Split) -> Split:
        if rows.values is None:
            return rows
        return replace(rows, values=np.ascontiguousarray(task.encode(rows.values), np.float32))

    return replace(data, train=split(data.train), test=split(data.test))
