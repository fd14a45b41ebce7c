"""Where a job's task meets its table: which task a target calls for, and what its loss is given."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.quantities import distinct_numbers
from fl_dp.data.reading import cells, meanings
from fl_dp.data.stages import Raw
from fl_dp.errors import FlDpError
from fl_dp.tasks.task import Task

_MANY = 20  # more distinct numbers than this are seldom classes


def task_for(setup: Setup, raw: Raw) -> tuple[str, str]:
    """Return the value that `dataset.task` should have, and a note if there was reason to doubt.
    It stays `auto`, which means classes, unless the target's column shows a quantity."""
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
    if len(counts) <= _MANY or (source.published and _are_numbered_classes(counts)):
        return "auto", ""
    fact = f"{target} has {len(counts):,} distinct numbers"
    if setup.schema.split == "coins" and setup.assembly.private:  # no row may decide the task
        raise FlDpError(f"{fact}. Set dataset.task=regression, or else classification.")
    if meanings.names_a_code(target) or _are_numbered_classes(counts):
        return "auto", f"{fact}, taken as classes; for a quantity, set dataset.task=regression"
    return "regression", f"{fact}, so this is a regression; if not, set dataset.task=classification"


def _are_numbered_classes(counts: pd.Series) -> bool:
    """Whether numbers run through 0 or 1, 2, 3 and so on, with counts that follow no curve."""
    values = counts.index.to_numpy()
    if values[0] not in (0, 1) or (np.diff(values) != 1).any():
        return False
    return counts.nunique() == 1 or not counts.autocorr() > 0.5


def encoded(data: Dataset, task: Task) -> Dataset:
    """Replace the values that were read with those that the task's loss is given."""

    def split(rows: Split) -> Split:
        if rows.values is None:
            return rows
        return replace(rows, values=np.ascontiguousarray(task.encode(rows.values), np.float32))

    return replace(data, train=split(data.train), test=split(data.test))
