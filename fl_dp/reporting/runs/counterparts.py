"""Pairs each private cell with the one that shows what its privacy costs."""

from collections.abc import Sequence

from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import matching, split


def counterparts(cells: Sequence[Cell], axes: Sequence[str]) -> dict[Cell, Cell]:
    """Pair each private cell with the same setting without DP, or else at its largest ε.

    `axes` names the settings that were varied. A cell with neither counterpart is left out.
    """
    private = [cell for cell in cells if cell.private]
    without_dp = [c for c in cells if c["mechanism"] == "none" and c["model"] != "trees"]
    without_dp += [c for c in cells if not c.private and c["mechanism"] == "dpsgd"]
    pairs = {cell: base for cell in private if (base := _without_dp(cell, without_dp, axes))}
    unmatched = [cell for cell in private if cell not in pairs]
    for alike in split(unmatched, [key for key in axes if key != "epsilon"]):
        loosest = max(alike, key=lambda cell: cell.claimed_epsilon)
        pairs |= {cell: loosest for cell in alike if cell.claimed_epsilon < loosest.claimed_epsilon}
    return pairs


def differences(cell: Cell, base: Cell) -> dict[str, str]:
    """Find the settings, besides privacy's, in which a counterpart differs, as by a default."""
    return {
        key: text
        for key, text in base.as_run.items()
        if not _is_about_privacy(key) and cell.as_run.get(key) != text
    }


def _is_about_privacy(key: str) -> bool:
    """Tell whether a setting may differ between a private cell and its counterpart without DP."""
    prefixes = "mechanism", "privacy.", "audit", "job.code"
    return key in ("epsilon", "method") or key.startswith(prefixes)


def _without_dp(cell: Cell, candidates: list[Cell], axes: Sequence[str]) -> Cell | None:
    """Find the cell without DP that matches on the other axes and differs least elsewhere."""
    keys = [key for key in (*axes, "data.fingerprint") if not _is_about_privacy(key)]
    # The trust need not match, though a cell with the same one differs least and so is preferred.
    keys = [key for key in keys if not key.startswith("trust")]
    alike = matching(candidates, {key: cell[key] for key in keys})
    return min(alike, key=lambda base: len(differences(cell, base)), default=None)
