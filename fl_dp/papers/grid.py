"""Find a paper's grid among an experiment's runs, which overrides may have changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.config.jobs.names import run_name, varied
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.errors import FlDpError
from fl_dp.reporting.runs.cell import Cell, as_sample
from fl_dp.reporting.runs.grouping import split
from fl_dp.reporting.runs.study import Study
from fl_dp.tracking.params import label

_WHERE_THE_DATA_IS = ("dataset.path", "data.fingerprint")  # these are no change to a preset


@dataclass(frozen=True)
class Grid:
    """The cells that stand for a paper's grid. They differ only along the paper's axes."""

    cells: list[Cell]
    notes: list[str]  # sentences for the report, on how the runs depart from the preset
    missing: list[str]  # the names of the preset's jobs that have no result
    partial: frozenset[str] = frozenset()  # the datasets that lack jobs, or have other settings


def sample(cell: Cell | None, metric: str) -> pd.DataFrame:
    """Return a cell's sample of a metric, which is empty if the cell was not run."""
    return cell.sample(metric) if cell else as_sample(pd.Series())


def find_grid(study: Study, axes: Sequence[str]) -> Grid:
    """Pick the runs of a study that stand for its preset's grid, and note what they lack.

    For each dataset, they are the largest set of runs that made the same changes to the preset.
    """
    composer = Composer.standalone()
    preset = study.store.experiment
    chosen, notes, partial = [], [], set()
    for cells in split(study.cells, ["dataset"]):
        changes, kept = _commonest_variant(composer, preset, cells, axes)
        chosen += kept
        about = f"{preset}, {cells[0].label(['dataset'])}"
        shown = {key: text for key, text in changes.items() if key not in _WHERE_THE_DATA_IS}
        if shown:
            notes.append(f"{about}: these runs differ from the preset in {label(dict(shown))}.")
        if shown.keys() - {"engine"}:  # another engine gives the same results
            partial.add(cells[0]["dataset"])
        if others := sum(len(cell.runs) for cell in cells if cell not in kept):
            notes.append(
                f"{about}: {others:,} runs have other settings, and appear only under Results."
            )

    setups = plan_sweep(composer, {"experiment": [preset]})
    keys = [*axes, "seed"]
    names = varied(setups)
    missing = [run_name(setup, names) for setup in _without_a_run(setups, chosen, keys)]
    if missing:
        count = f"{len(missing):,} of the preset's {len(setups):,} jobs"
        notes.append(f"{preset}: {count} have no result.")

    # A dataset that the preset does not name is held to the grids of those that it does.
    other_keys = [key for key in keys if key != "dataset"]
    for cells in split(chosen, ["dataset"]):
        dataset = cells[0]["dataset"]
        expected = [setup for setup in setups if setup.params["dataset"] == dataset] or setups
        if _without_a_run(expected, cells, other_keys):
            partial.add(dataset)
    return Grid(chosen, notes, missing, frozenset(partial))


def _without_a_run(setups: Sequence[Setup], cells: list[Cell], keys: list[str]) -> list[Setup]:
    """List the jobs whose values of the settings `keys` no run in the cells has."""
    finished = {tuple(map(run.params.get, keys)) for cell in cells for run in cell.runs}
    return [setup for setup in setups if tuple(map(setup.params.get, keys)) not in finished]


def _commonest_variant(
    composer: Composer, preset: str, cells: list[Cell], axes: Sequence[str]
) -> tuple[dict[str, str], list[Cell]]:
    """Return the changes to the preset that the most runs made, and the cells that made them.

    In a tie, the variant with the fewest changes wins.
    """
    changes = {cell: _changes_to_preset(composer, preset, cell, axes) for cell in cells}
    variants = sorted({tuple(sorted(made.items())) for made in changes.values()}, key=len)
    groups = {
        variant: [cell for cell in cells if _fits_variant(cell, changes[cell], dict(variant))]
        for variant in variants
    }
    commonest = max(groups, key=lambda variant: sum(len(cell.runs) for cell in groups[variant]))
    return dict(commonest), groups[commonest]


def _changes_to_preset(
    composer: Composer, preset: str, cell: Cell, axes: Sequence[str]
) -> dict[str, str]:
    """Return the cell's settings that differ from the preset's at the same point of the grid."""
    keys = (*axes, "dataset.path", "dataset.target") if cell["dataset"] == "table" else axes
    point = {key: cell[key] for key in keys if cell[key] is not None}
    try:
        expected = build(composer, {"experiment": preset, **point}).params
    except FlDpError:  # the cell uses one of the user's own options, unknown here
        expected = {key: cell.settings.get(key, "null") for key in axes}
    changes = {
        name: text
        for name, text in cell.settings.items()
        if text not in ("null", expected.get(name))
    }
    if "tune" in axes:  # the preset has tuned jobs of its own
        return {
            name: text
            for name, text in changes.items()
            if not (name in cell.chosen or "tune." in name)
        }
    return changes


def _fits_variant(cell: Cell, changes: dict[str, str], variant: dict[str, str]) -> bool:
    """Whether a cell, which made these `changes` to the preset, made just those of the variant.

    A setting that the cell's jobs ignore always matches.
    """
    agrees = all(cell.settings.get(key, "null") in (text, "null") for key, text in variant.items())
    return agrees and changes.keys() <= variant.keys()
