"""An experiment's runs, sorted into cells, and the settings that tell those apart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from fl_dp.config import COMPONENTS
from fl_dp.config.jobs.setup import PATHS
from fl_dp.config.report_options import ReportOptions
from fl_dp.config.sweeps.baselines import TREES, baseline_name
from fl_dp.errors import require
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.reporting.options import wanted_rows
from fl_dp.reporting.runs.cell import SPLIT, Cell, chosen_by_tuning
from fl_dp.reporting.runs.estimates import OF_THE_RUN, Result, counterparts, result_of
from fl_dp.reporting.runs.grouping import (
    TASK,
    group_by,
    in_order,
    line_label,
    setting_keys,
    split,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.paths import ShortPaths
from fl_dp.reporting.runs.predictions import HeldOutRows, read_rows, rows_key
from fl_dp.reporting.runs.results import own_runs, table_of
from fl_dp.reporting.text import joined
from fl_dp.reporting.words import value_name
from fl_dp.tracking.experiment import kept_warnings
from fl_dp.tracking.forecasts import as_released
from fl_dp.tracking.runs import BASELINE_TAG, METHOD_TAG, StoredRun
from fl_dp.tracking.store import Store

# Where these settings vary, they come before the others in tables and titles.
_LEADING = (*COMPONENTS, "partition.alpha", "nodes", "rounds", "epsilon")
_TABLE = ("dataset", *PATHS)
_SEARCH = "tune.space"
_POOLED = ("seed", "device")  # runs that differ only in these belong to one cell
# Runs with equal settings are still kept apart if their data or the user's code differed.
IDENTIFYING_TAGS = ("data.fingerprint", "job.code")


@dataclass(frozen=True)
class Study:
    """All that a report is about."""

    store: Store
    table: pd.DataFrame  # every run, finished or not
    cells: list[Cell]
    axes: list[str]  # the settings that were varied; `method` replaces those that a name implies
    never_started: list[str]  # the names of the jobs that were planned and have no run
    warnings: list[str]  # those that its sweeps gave

    @classmethod
    def load(cls, store: Store, options: ReportOptions | None = None) -> "Study":
        """Read an experiment's runs, and keep the cells that the options ask for."""
        store = store.open()
        options = options or ReportOptions()
        runs = [run for run in as_released(*own_runs(store)) if not run.lost]
        paths = ShortPaths(runs)
        runs = list(map(paths.run, runs))
        cells = _with_roles(list(_cells(store, runs, options.pool_splits)))
        cells = _selected(cells, options) if cells else []
        axes = _varied_settings(cells)
        cells.sort(key=lambda cell: [in_order(cell[axis]) for axis in axes])
        if "method" in axes:
            cells.sort(key=lambda cell: bool(cell.baseline))
        table = table_of(runs)
        started = set(table.get("job.id", ()))
        missing = [paths.text(name) for job, name in store.planned().items() if job not in started]
        warnings = list(map(paths.text, kept_warnings(store)))
        return cls(store, table, cells, axes, sorted(missing), warnings)

    @property
    def metrics(self) -> set[str]:
        """The names of the metrics that any cell has."""
        return {metric for cell in self.cells for metric in cell.metrics}

    @cached_property
    def counterparts(self) -> dict[Cell, Cell]:
        """The cell that each private one is compared with. A method's name plays no part in it."""
        return counterparts(self.cells, _varied_settings(self.cells, by_name=False))

    @cached_property
    def results(self) -> dict[tuple[Cell, str], Result]:
        """Every metric of every cell, by the two, with its change from the cell's counterpart."""
        results = {}
        for cell in self.cells:
            for metric in cell.metrics:
                base = None if metric.startswith(OF_THE_RUN) else self.counterparts.get(cell)
                results[cell, metric] = result_of(cell, metric, base)
        return results

    def results_in(self, cells: Iterable[Cell], metric: str) -> list[Result]:
        """Return a metric's result in each of these cells. It is undefined where they lack it."""
        return [self.results.get((cell, metric)) or result_of(cell, metric) for cell in cells]

    @cached_property
    def lines(self) -> list[list[Cell]]:
        """The cells that are no baselines, in groups that differ only in their budget.

        Each is in the order of its budgets, and those with the most budgets come first. Of those,
        the plainest comes first, which has IID clients.
        """
        keys = [key for key in self.axes if key not in ("epsilon", "privacy.noise_multiplier")]
        lines = split(without_baselines(self.cells), keys)
        by_budget = [sorted(line, key=lambda cell: cell.claimed_epsilon) for line in lines]
        return sorted(by_budget, key=lambda line: (-len(line), line[0]["partition"] != "iid"))

    def with_counterparts(self, cells: Sequence[Cell]) -> list[Cell]:
        """List these cells, and after them any others that they are compared with."""
        return list(dict.fromkeys([*cells, *filter(None, map(self.counterparts.get, cells))]))

    @cached_property
    def _naming_keys(self) -> dict[tuple[object, ...], list[str]]:
        """The settings that name a line, for each table.

        A table's name stands for the settings that all the lines on that table share.
        """
        varied = varying(without_baselines(self.cells), (k for k in self.axes if k != "epsilon"))
        by_table = {}
        for on_table in group_by(self.cells, _source_of):
            within = varying(without_baselines(on_table), varied)
            by_table[_source_of(on_table[0])] = [key for key in varied if key in (*_TABLE, *within)]
        return by_table

    def name_of(self, line: Sequence[Cell]) -> str:
        """Name what tells one of its `lines` from the others. It is empty if there are none."""
        return line_label(line, self._naming_keys[_source_of(line[0])])

    def full_name(self, cell: Cell) -> str:
        """Name a cell by its line and its budget, as in "FedProx, ε = 1"."""
        name = self.name_of([cell])
        return name if cell.budget in name.split(", ") else joined(name, cell.budget)


def _source_of(cell: Cell) -> tuple[object, ...]:
    """Return the settings that say which table a cell was trained on."""
    return tuple(cell[key] for key in _TABLE)


def _selected(cells: list[Cell], options: ReportOptions) -> list[Cell]:
    """Keep the cells that `rows` asks for. A baseline stays unless another of its name matches."""
    for key, values in wanted_rows(options, setting_keys(cells)).items():
        kept = [cell for cell in cells if cell[key] in values]
        require(kept, "rows", key, "no finished run has any of those values.")
        matched = {cell.baseline for cell in kept} | {""}
        cells = [cell for cell in cells if cell in kept or cell.baseline not in matched]
    if not without_baselines(cells):  # then the report is about the baselines themselves
        return [replace(cell, baseline="") for cell in cells]
    return cells


def _cells(store: Store, runs: Sequence[StoredRun], pool_splits: bool) -> Iterator[Cell]:
    """Gather the finished runs that differ only in what is pooled."""
    by_settings: dict[tuple, dict[object, StoredRun]] = defaultdict(dict)
    paths: dict[str, dict[str, str]] = {}  # a table goes by the path that it was first read from
    finished = [run for run in runs if run.finished]
    by_split = pool_splits and len({run.params.get(SPLIT) for run in finished}) > 1
    pooled = (*_POOLED, SPLIT) if by_split else _POOLED
    for run in finished:
        settings = {key: text for key, text in run.params.items() if key not in pooled}
        settings |= {key: run.tags.get(key, "null") for key in IDENTIFYING_TAGS}
        if fingerprint := settings["data.fingerprint"]:
            run_paths = {key: settings[key] for key in PATHS if key in settings}
            settings |= paths.setdefault(fingerprint, run_paths)
        # The oldest stores may have a job twice, on two devices. A seed counts once.
        seed = run.id if run.params["seed"] == "null" else run.params["seed"]
        by_settings[tuple(sorted(settings.items()))][run.params.get(SPLIT), seed] = run
    rows: dict[tuple[str, ...], HeldOutRows | None] = {}
    kept: dict[str, PredictedRows] = {}
    for key, by_seed in by_settings.items():
        cell_runs = tuple(sorted(by_seed.values(), key=lambda run: run.params.get(SPLIT, "")))
        if (scored_on := rows_key(cell_runs[0])) not in rows:
            rows[scored_on] = read_rows(store, cell_runs[0])
        settings = dict(key) | dict.fromkeys(chosen_by_tuning(cell_runs[0]), "tuned")
        yield Cell(store, settings, cell_runs, rows[scored_on], by_split=by_split, kept=kept)


def _with_roles(cells: list[Cell]) -> list[Cell]:
    """Name the methods and baselines, with a copy of a cell for each name that its runs have."""
    has_named_methods = any(_names(cell, METHOD_TAG) for cell in cells)
    with_roles = []
    for on_task in split(cells, TASK):
        roles = []  # each is a cell, its name as a method, and its name as a baseline if it is one
        for cell, inferred in zip(on_task, _inferred_baselines(on_task), strict=True):
            stated = [(cell, name, "") for name in _names(cell, METHOD_TAG)]
            stated += [
                (cell, name, value_name("method", name)) for name in _names(cell, BASELINE_TAG)
            ]
            roles += stated or [(cell, inferred or "(no name)", inferred)]
        if all(baseline for _, _, baseline in roles):  # then they compete with each other
            roles = [(cell, method, "") for cell, method, _ in roles]
        for cell, method, baseline in roles:
            settings = cell.settings | ({"method": method} if has_named_methods else {})
            with_roles.append(replace(cell, settings=settings, baseline=baseline))
    return with_roles


def _names(cell: Cell, tag: str) -> list[str]:
    """List the distinct names in a tag of the cell's runs, which has one on each line."""
    names = (name for run in cell.runs for name in run.tags.get(tag, "").splitlines())
    return list(dict.fromkeys(names))


def _inferred_baselines(cells: Sequence[Cell]) -> Iterator[str]:
    """Yield the name that each cell of one task would have as a baseline, or "" if it is none.

    Boosted trees are a baseline. So is a cell that lacks what some others have: DP, several
    clients, or aggregation.
    """
    any_private = any(cell.private for cell in cells)
    any_federated = any(cell["nodes"] != 1 for cell in cells)
    any_aggregated = any(cell["algorithm"] != "local" for cell in cells)
    for cell in cells:
        if cell["model"] == "trees":
            yield TREES
        else:
            yield baseline_name(
                private=cell.private or not any_private,
                centralised=any_federated and cell["nodes"] == 1,
                alone=any_aggregated and cell["algorithm"] == "local",
            )


def _varied_settings(cells: Sequence[Cell], by_name: bool = True) -> list[str]:
    """Find the settings that the user varied. Together, they tell the cells apart.

    A setting is left out if it only follows a component, a search or the use of DP, as a default
    does. With `by_name`, the name of a method stands for the settings that only follow that name.
    """
    others = sorted(setting_keys(cells) - {*_LEADING, *IDENTIFYING_TAGS})
    others = [key for key in others if by_name or key != "method"]
    private = [cell for cell in cells if cell.private]
    without_dp = [cell for cell in cells if not cell.private]
    followed = (*COMPONENTS, _SEARCH)
    same_defaults = [*split(private, followed), *split(without_dp, followed)]
    axes = [key for key in _LEADING if len({cell[key] for cell in cells} - {None}) > 1]
    axes += [key for key in others if any(varying(alike, [key]) for alike in same_defaults)]
    if "method" in others:
        methods = split(cells, ["method"])
        within_a_method = {key for alike in methods for key in varying(alike, axes)}
        axes = ["method", *(key for key in axes if key in within_a_method or key == "epsilon")]
    for key in (_SEARCH, *others, *IDENTIFYING_TAGS):  # whatever else tells cells apart
        if len(split(cells, [*axes, key])) > len(split(cells, axes)):
            axes.append(key)
    return sorted(axes, key=lambda axis: axis == "epsilon")  # ε reads best as the last column
