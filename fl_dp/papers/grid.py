"""Find a paper's grid among an experiment's runs, which overrides may have changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.config.jobs.names import run_name, varied
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.errors import FlDpError
from fl_dp.reporting.runs.cell import Cell, as_sample
from fl_dp.reporting.runs.grouping import split
from fl_dp.reporting.runs.study import Study
from fl_dp.tracking.params import label


@dataclass(frozen=True)
class Grid:
    """Cells that differ only along the paper's axes."""

    cells: list[Cell]
    notes: list[str]
    missing: list[str]
    partial: frozenset[str] = frozenset()  # the datasets that lack jobs, or have other settings


def sample(cell: Cell | None, metric: str) -> pd.DataFrame:
    return cell.sample(metric) if cell else as_sample(pd.Series())


def find_grid(study: Study, axes: Sequence[str]) -> Grid:
    """For each dataset, the largest set of runs that made the same changes to the preset."""
    composer, preset = Composer.standalone(), study.store.experiment
    chosen, notes, partial = [], [], set()
    for cells in split(study.cells, ["dataset"]):
        changes = {cell: _changes(composer, preset, cell, axes) for cell in cells}
        variants = sorted({tuple(sorted(made.items())) for made in changes.values()}, key=len)
        groups = {v: [c for c in cells if _follows(c, changes[c], dict(v))] for v in variants}
        variant = max(groups, key=lambda v: sum(len(cell.runs) for cell in groups[v]))
        chosen += groups[variant]
        about = f"{preset}, {cells[0].label(['dataset'])}"
        if shown := {k: v for k, v in variant if k not in ("dataset.path", "data.fingerprint")}:
            notes.append(f"{about}: these runs differ from the preset in {label(dict(shown))}.")
            partial |= {cells[0]["dataset"]} if shown.keys() - {"engine"} else set()
        if others := sum(len(cell.runs) for cell in cells if cell not in groups[variant]):
            notes.append(
                f"{about}: {others:,} runs have other settings, and appear only under Results."
            )

    keys, setups = [*axes, "seed"], plan_sweep(composer, {"experiment": [preset]})
    have = {tuple(r.params.get(key) for key in keys) for cell in chosen for r in cell.runs}
    named = varied(setups)
    absent = [run_name(s, named) for s in setups if tuple(map(s.params.get, keys)) not in have]
    if absent:
        count = f"{len(absent):,} of the preset's {len(setups):,} jobs"
        notes.append(f"{preset}: {count} have no result.")
    places = [key for key in keys if key != "dataset"]
    for cells in split(chosen, ["dataset"]):
        own = [s for s in setups if s.params["dataset"] == cells[0]["dataset"]] or setups
        run = {tuple(map(r.params.get, places)) for cell in cells for r in cell.runs}
        if any(tuple(map(s.params.get, places)) not in run for s in own):
            partial.add(cells[0]["dataset"])
    return Grid(chosen, notes, absent, frozenset(partial))


def _changes(composer: Composer, preset: str, cell: Cell, axes: Sequence[str]) -> dict[str, str]:
    """The cell's settings that differ from the preset's at the same values of the axes."""
    named = (*axes, "dataset.path", "dataset.target") if cell["dataset"] == "table" else axes
    place = {key: cell[key] for key in named if cell[key] is not None}
    try:
        expected = build(composer, {"experiment": preset, **place}).params
    except FlDpError:  # an option of the user's own
        expected = {key: cell.settings.get(key, "null") for key in axes}
    found = {k: text for k, text in cell.settings.items() if text not in ("null", expected.get(k))}
    if "tune" in axes:  # the preset has tuned jobs of its own
        return {k: text for k, text in found.items() if not (k in cell.chosen or "tune." in k)}
    return found


def _follows(cell: Cell, own: dict[str, str], variant: dict[str, str]) -> bool:
    """Whether a cell made just the variant's changes. A setting that it ignores always matches."""
    agrees = all(cell.settings.get(key, "null") in (text, "null") for key, text in variant.items())
    return agrees and own.keys() <= variant.keys()
