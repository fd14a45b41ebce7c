"""Where a job's task meets its table: which task a target calls for, and what its loss is given."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.entry import holds_dates
from fl_dp.data.events import plain_competing_events
from fl_dp.data.names import first_few
from fl_dp.data.quantities import distinct_numbers
from fl_dp.data.reading import cells, meanings
from fl_dp.data.settings import listed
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
    if _rows_may_not_decide(setup):
        raise FlDpError(f"{fact}. Set dataset.task=regression, or else classification.")
    if meanings.names_a_code(target) or _are_numbered_classes(counts):
        return "auto", f"{fact}, taken as classes; for a quantity, set dataset.task=regression"
    return "regression", f"{fact}, so this is a regression; if not, set dataset.task=classification"


def follow_up_for(setup: Setup, raw: Raw) -> tuple[Schema, str]:
    """Return the schema with what a survival table shows and the settings left open, and a note.

    That is whether the entries are dates, and which events compete. In a release no row may decide
    either.
    """
    source, schema = setup.source, setup.schema
    if schema.enters_late:
        entries = raw.frame[cells.find(schema.entry, list(raw.frame), "dataset.entry")]
        if not _rows_may_not_decide(setup) and holds_dates(entries):
            schema = replace(schema, dates=(*listed(schema.dates), schema.entry))  # type: ignore[arg-type]
        elif np.isnan(cells.any_numbers(entries)).all():  # so that no row could be used
            raise FlDpError(
                f"dataset.entry={entries.name}: it holds no numbers. If it holds dates, list it in "
                "dataset.dates too."
            )
    is_open = schema.event is not None and schema.competing is None and source.positive is not None
    if not is_open or _rows_may_not_decide(setup):
        return schema, ""
    if not (competing := plain_competing_events(source.prepared(raw, schema))):
        return schema, ""
    return replace(schema, competing=tuple(competing)), (
        f"{schema.event} also holds {first_few(competing)}, taken as competing events; if any is "
        "censoring, list only the others in dataset.competing"
    )


def _rows_may_not_decide(setup: Setup) -> bool:
    return setup.schema.split == "coins" and setup.assembly.private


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
