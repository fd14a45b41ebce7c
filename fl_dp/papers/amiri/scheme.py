"""Amiri et al.'s grid of data distributions and budgets, under one reading of their setup."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fl_dp.papers.grid import Grid, sample
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import matching

GROUPS = ("Black", "Asian", "Other")
CENTRAL, IID, SKEWED = "centralised", "IID", "α = 0.1"
FEDERATED = (IID, "α = 100", "α = 1", SKEWED)
NO_DP = math.inf


def level(epsilon: float) -> str:
    """Name a level of privacy, as "ε = 1" or "no DP"."""
    return "no DP" if epsilon == NO_DP else f"ε = {epsilon:g}"


def skew_of(cell: Cell) -> str:
    """Name the distribution of a federated cell's rows, as "α = 0.1" or "IID"."""
    return f"α = {cell['partition.alpha']:g}" if cell["partition.alpha"] else IID


@dataclass(frozen=True)
class Scheme:
    """The part of a grid that has one partition, one weighting of clients and one decision rule."""

    grid: Grid
    partition: str
    weighting: str
    decision: str | None = None  # None accepts any rule
    utility: str = "f1"  # the metric that the claims about F1 are tested on

    @cached_property
    def cells(self) -> dict[tuple[str, float], Cell]:
        """The cells by distribution and ε, from the least skewed to the most.

        The federated ones have the paper's 15 nodes, or else the commonest number that was run.
        """
        candidates = matching(self.grid.cells, {"algorithm.weighting": self.weighting})
        candidates = [cell for cell in candidates if cell["mechanism"] in ("none", "dpsgd")]
        candidates = [cell for cell in candidates if self.decision in (None, cell["decision"])]
        node_counts = Counter(cell["nodes"] for cell in candidates if cell["nodes"] > 1)
        nodes = (
            15 if 15 in node_counts else max(node_counts, key=node_counts.__getitem__, default=0)
        )
        cells = {}
        for cell in sorted(
            candidates, key=lambda c: (c["nodes"], -(c["partition.alpha"] or math.inf))
        ):
            if cell["partition"] == "iid" and cell["nodes"] in (1, nodes):
                cells[CENTRAL if cell["nodes"] == 1 else IID, cell["epsilon"]] = cell
            elif cell["partition"] == self.partition and cell["nodes"] == nodes:
                cells[skew_of(cell), cell["epsilon"]] = cell
        return cells

    @property
    def distributions(self) -> list[str]:
        """The names of the distributions that were run, from the least skewed to the most."""
        return list(dict.fromkeys(distribution for distribution, _ in self.cells))

    @property
    def budgets(self) -> list[float]:
        """The values of ε that were run, from the largest to the smallest."""
        return sorted({epsilon for _, epsilon in self.cells}, reverse=True)

    def sample(self, metric: str, distribution: str, epsilon: float) -> pd.DataFrame:
        """Return a metric's sample at one point of the grid, which is empty if it was not run."""
        return sample(self.cells.get((distribution, epsilon)), metric)
