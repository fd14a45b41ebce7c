"""An experiment's runs, sorted into cells, and the settings that tell those apart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fl_dp.config import COMPONENTS
from fl_dp.reporting.cell import Cell, chosen_by_tuning
from fl_dp.reporting.results import own_runs, table_of
from fl_dp.reporting.rows import Rows, read_rows, rows_key
from fl_dp.tracking.runs import StoredRun
from fl_dp.tracking.store import Store

_LEADING = (*COMPONENTS, "partition.alpha", "nodes", "rounds", "epsilon")
_POOLED = ("seed", "device")
IDENTIFYING_TAGS = ("data.fingerprint", "job.code")


@dataclass(frozen=True)
class Study:
    store: Store
    table: pd.DataFrame  # every run, finished or not
    cells: list[Cell]
    axes: list[str]  # the settings that were varied
    never_started: list[str]

    @classmethod
    def load(cls, store: Store) -> "Study":
        store = store.open()
        runs = own_runs(store)
        alike: dict[tuple, dict[str, StoredRun]] = defaultdict(dict)
        for run in (run for run in runs if run.finished):
            tags = {key: run.tags.get(key, "null") for key in IDENTIFYING_TAGS}
            settings = {key: text for key, text in run.params.items() if key not in _POOLED} | tags
            # The first release ran a job once for each device. A seed counts once.
            seed = run.id if run.params["seed"] == "null" else run.params["seed"]
            alike[tuple(sorted(settings.items()))][seed] = run
        cells = []
        rows: dict[tuple[str, ...], Rows | None] = {}
        for key, by_seed in alike.items():
            same = tuple(by_seed.values())
            if (scored_on := rows_key(same[0])) not in rows:
                rows[scored_on] = read_rows(store, same[0])
            settings = dict(key) | dict.fromkeys(chosen_by_tuning(same[0]), "tuned")
            cells.append(Cell(store, settings, same, rows[scored_on]))
        axes = _telling_apart(cells)
        cells.sort(key=lambda cell: [in_order(cell[axis]) for axis in axes])
        table = table_of(runs)
        started = set(table.get("job.id", ()))
        missing = [name for job, name in store.planned().items() if job not in started]
        return cls(store, table, cells, axes, sorted(missing))


def in_order(value: object) -> tuple[int, Any]:
    """Sorts nothing before numbers, and numbers before text."""
    return (0, 0) if value is None else (1, value) if isinstance(value, int | float) else (2, value)


def _telling_apart(cells: Sequence[Cell]) -> list[str]:
    """The settings that differ, but for the defaults that follow an option or the use of noise."""
    others = sorted({key for c in cells for key in c.settings} - {*_LEADING, *IDENTIFYING_TAGS})
    private = [cell for cell in cells if cell.private]
    plain = [cell for cell in cells if not cell.private]
    same_defaults = [*split(private, COMPONENTS), *split(plain, COMPONENTS)]
    axes = [key for key in _LEADING if len({cell[key] for cell in cells} - {None}) > 1]
    axes += [key for key in others if any(len(split(alike, [key])) > 1 for alike in same_defaults)]
    for key in (*others, *IDENTIFYING_TAGS):
        if len(split(cells, [*axes, key])) > len(split(cells, axes)):
            axes.append(key)
    return sorted(axes, key=lambda axis: axis == "epsilon")  # ε reads best as the last column


def split(cells: Iterable[Cell], keys: Sequence[str]) -> list[list[Cell]]:
    """The cells, grouped by their values of `keys`."""
    groups = defaultdict(list)
    for cell in cells:
        groups[tuple(cell.settings.get(key, "null") for key in keys)].append(cell)
    return list(groups.values())


def comparable(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Groups that may share a figure: those on one task, whose ε protects the same unit."""
    groups = []
    for on_task in split(cells, ["dataset", "dataset.target", "data.fingerprint"]):
        private = [cell for cell in on_task if cell.private]
        for unit in sorted({cell.tag("privacy.unit") for cell in private} or {""}, reverse=True):
            groups.append([c for c in on_task if c not in private or c.tag("privacy.unit") == unit])
    return groups


def caveats(cells: Sequence[Cell]) -> str:
    """What a figure of these cells must say about them."""
    flags = {flag for cell in cells for flag in cell.flags} & {"synthetic data", "ε per client"}
    return ", ".join(sorted(flags))
