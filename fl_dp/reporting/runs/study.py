"""An experiment's runs, sorted into cells, and the settings that tell those apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from fl_dp.config import COMPONENTS
from fl_dp.config.jobs.setup import PATHS
from fl_dp.config.report_options import ReportOptions
from fl_dp.config.sweeps.baselines import baseline_name
from fl_dp.errors import require
from fl_dp.reporting.options import wanted_rows
from fl_dp.reporting.runs.cell import SPLIT, Cell, chosen_by_tuning
from fl_dp.reporting.runs.predictions import Rows, read_rows, rows_key
from fl_dp.reporting.runs.results import own_runs, table_of
from fl_dp.tracking.runs import BASELINE_TAG, METHOD_TAG, StoredRun
from fl_dp.tracking.store import Store

_LEADING = (*COMPONENTS, "partition.alpha", "nodes", "rounds", "epsilon")
_OF_THE_BUDGET = ("rounds", "epsilon", "privacy.noise_multiplier", "privacy.delta")
_POOLED = ("seed", "device")
_TASK = ("dataset", "dataset.target", "data.fingerprint")
IDENTIFYING_TAGS = ("data.fingerprint", "job.code")


@dataclass(frozen=True)
class Study:
    store: Store
    table: pd.DataFrame  # every run, finished or not
    cells: list[Cell]
    axes: list[str]  # the settings that were varied; `method` stands for a named method's own
    never_started: list[str]

    @classmethod
    def load(cls, store: Store, options: ReportOptions | None = None) -> "Study":
        store, options = store.open(), options or ReportOptions()
        runs = own_runs(store)
        cells = _with_roles(list(_cells(store, runs, options.pool_splits)))
        keys = {key for cell in cells for key in cell.settings}
        for key, values in wanted_rows(options, keys).items() if cells else ():
            kept = [cell for cell in cells if cell[key] in values]
            require(kept, "rows", key, "no finished run has any of those values.")
            # A baseline stays unless another of its name fits better.
            fitting = {cell.baseline for cell in kept} | {""}
            cells = [cell for cell in cells if cell in kept or cell.baseline not in fitting]
        axes = _telling_apart(cells)
        cells.sort(key=lambda cell: [in_order(cell[axis]) for axis in axes])
        cells.sort(key=lambda cell: bool(cell.baseline) and "method" in axes)
        table = table_of(runs)
        started = set(table.get("job.id", ()))
        missing = [name for job, name in store.planned().items() if job not in started]
        return cls(store, table, cells, axes, sorted(missing))

    @property
    def metrics(self) -> set[str]:
        return {metric for cell in self.cells for metric in cell.metrics}

    @property
    def keys(self) -> set[str]:
        return {key for cell in self.cells for key in cell.settings}

    @property
    def axes_without_names(self) -> list[str]:
        """The settings that were varied, the named methods' own among them."""
        return _telling_apart(self.cells, by_name=False)

    def titles(self, cells: Sequence[Cell], keys: Sequence[str]) -> dict[Cell, str]:
        """Of many keys, each cell names only those in which it leaves the commonest value."""
        if len(keys) <= 2:
            return {cell: cell.title(keys) for cell in cells}
        usual = {k: Counter(cell[k] for cell in cells).most_common(1)[0][0] for k in keys}
        return {
            cell: cell.title(k for k in keys if k == "method" or cell[k] != usual[k]) or "plain"
            for cell in cells
        }


def _cells(store: Store, runs: Sequence[StoredRun], pool_splits: bool) -> Iterator[Cell]:
    alike: dict[tuple, dict[object, StoredRun]] = defaultdict(dict)
    paths: dict[str, dict[str, str]] = {}  # a table goes by the path that it was first read from
    finished = [run for run in runs if run.finished]
    by_split = pool_splits and len({run.params.get(SPLIT) for run in finished}) > 1
    for run in finished:
        pooled = _POOLED + (SPLIT,) * by_split
        settings = {key: text for key, text in run.params.items() if key not in pooled}
        settings |= {key: run.tags.get(key, "null") for key in IDENTIFYING_TAGS}
        if fingerprint := settings["data.fingerprint"]:
            own = {key: settings[key] for key in PATHS if key in settings}
            settings |= paths.setdefault(fingerprint, own)
        # The first release ran a job once for each device. A seed counts once.
        seed = run.id if run.params["seed"] == "null" else run.params["seed"]
        alike[tuple(sorted(settings.items()))][run.params.get(SPLIT), seed] = run
    rows: dict[tuple[str, ...], Rows | None] = {}
    for key, by_seed in alike.items():
        same = tuple(sorted(by_seed.values(), key=lambda run: run.params.get(SPLIT, "")))
        if (scored_on := rows_key(same[0])) not in rows:
            rows[scored_on] = read_rows(store, same[0])
        settings = dict(key) | dict.fromkeys(chosen_by_tuning(same[0]), "tuned")
        yield Cell(store, settings, same, rows[scored_on], by_split=by_split)


def _with_roles(cells: list[Cell]) -> list[Cell]:
    """A cell for each name that a study gave its runs. One without a name is a baseline if it
    lacks what others on its table have: DP, several clients, or aggregation."""

    def names(cell: Cell, tag: str) -> list[str]:
        return list(
            dict.fromkeys(n for run in cell.runs for n in run.tags.get(tag, "").splitlines())
        )

    named = any(names(cell, METHOD_TAG) for cell in cells)
    found = []
    for on_task in split(cells, _TASK):
        lacks = [(not c.private, c["nodes"] == 1, c["algorithm"] == "local") for c in on_task]
        common = [all(column) for column in zip(*lacks, strict=True)]
        roles = []
        for cell, own in zip(on_task, lacks, strict=True):
            plain, *rest = (has and not by_all for has, by_all in zip(own, common, strict=True))
            given = [(name, "") for name in names(cell, METHOD_TAG)]
            given += [(name, name) for name in names(cell, BASELINE_TAG)]
            guess = baseline_name(not plain, *rest)
            roles += [(cell, *role) for role in given or [(guess or "(no name)", guess)]]
        any_competes = any(not baseline for _, _, baseline in roles)
        for cell, method, baseline in roles:
            settings = cell.settings | ({"method": method} if named else {})
            found.append(replace(cell, settings=settings, baseline=baseline * any_competes))
    return found


def of_clients(key: str) -> bool:
    return key.startswith("partition") or key == "nodes"


def of_place(key: str) -> bool:
    """Whether a setting says where methods are compared, and is no part of a method."""
    return of_clients(key) or key.startswith(("dataset", "data.")) or key in _OF_THE_BUDGET


def varying(cells: Sequence[Cell], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len(split(cells, [key])) > 1]


def in_order(value: object) -> tuple[int, Any]:
    """Sorts nothing before numbers, and numbers before text."""
    return (0, 0) if value is None else (1, value) if isinstance(value, int | float) else (2, value)


def _telling_apart(cells: Sequence[Cell], by_name: bool = True) -> list[str]:
    """The settings that differ, but for the defaults that follow an option or the use of noise."""
    others = sorted({key for c in cells for key in c.settings} - {*_LEADING, *IDENTIFYING_TAGS})
    others = [key for key in others if by_name or key != "method"]
    private = [cell for cell in cells if cell.private]
    plain = [cell for cell in cells if not cell.private]
    same_defaults = [*split(private, COMPONENTS), *split(plain, COMPONENTS)]
    axes = [key for key in _LEADING if len({cell[key] for cell in cells} - {None}) > 1]
    axes += [key for key in others if any(len(split(alike, [key])) > 1 for alike in same_defaults)]
    if "method" in others:
        methods = split(cells, ["method"])
        within = {key for own in methods for key in varying(own, axes)}
        axes = ["method", *(key for key in axes if key in within or key == "epsilon")]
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
    for on_task in split(cells, _TASK):
        private = [cell for cell in on_task if cell.private]
        for unit in sorted({cell.tag("privacy.unit") for cell in private} or {""}, reverse=True):
            groups.append([c for c in on_task if c not in private or c.tag("privacy.unit") == unit])
    return groups


def caveats(cells: Sequence[Cell]) -> str:
    """What a figure of these cells must say about them."""
    flags = {flag for cell in cells for flag in cell.flags} & {"synthetic data", "ε per client"}
    return ", ".join(sorted(flags))


def about(cells: Sequence[Cell]) -> str:
    """The dataset of comparable cells, with their caveats."""
    return ", ".join(filter(None, [str(cells[0]["dataset"]), caveats(cells)]))
