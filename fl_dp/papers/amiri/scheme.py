"""The first paper's grid under one way to partition and average: distributions by budgets."""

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
    return "no DP" if epsilon == NO_DP else f"ε = {epsilon:g}"


def skew_of(cell: Cell) -> str:
    return f"α = {cell['partition.alpha']:g}" if cell["partition.alpha"] else IID


@dataclass(frozen=True)
class Scheme:
    grid: Grid
    partition: str
    weighting: str
    decision: str | None = None  # any, by default
    utility: str = "f1"  # what the claims about F1 are tested on

    @cached_property
    def cells(self) -> dict[tuple[str, float], Cell]:
        """The cells by distribution and ε, from the least skewed to the most."""
        own = matching(self.grid.cells, {"algorithm.weighting": self.weighting})
        own = [cell for cell in own if cell["mechanism"] in ("none", "dpsgd")]
        own = [cell for cell in own if self.decision in (None, cell["decision"])]
        federated = Counter(cell["nodes"] for cell in own if cell["nodes"] > 1)
        nodes = 15 if 15 in federated else max(federated, key=federated.__getitem__, default=0)
        found = {}
        for cell in sorted(own, key=lambda c: (c["nodes"], -(c["partition.alpha"] or math.inf))):
            if cell["partition"] == "iid" and cell["nodes"] in (1, nodes):
                found[CENTRAL if cell["nodes"] == 1 else IID, cell["epsilon"]] = cell
            elif cell["partition"] == self.partition and cell["nodes"] == nodes:
                found[skew_of(cell), cell["epsilon"]] = cell
        return found

    @property
    def distributions(self) -> list[str]:
        return list(dict.fromkeys(distribution for distribution, _ in self.cells))

    @property
    def budgets(self) -> list[float]:
        return sorted({epsilon for _, epsilon in self.cells}, reverse=True)

    def sample(self, metric: str, distribution: str, epsilon: float) -> pd.DataFrame:
        return sample(self.cells.get((distribution, epsilon)), metric)
