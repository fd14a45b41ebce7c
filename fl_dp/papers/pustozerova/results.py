"""The second paper's grid on one dataset."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from fl_dp.papers.grid import Grid, sample
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import matching

SGD, OUTPUT = "dpsgd", "output_paper"
MECHANISMS = {OUTPUT: "output perturbation (nominal ε)", SGD: "DP-SGD"}


class GridPoint(NamedTuple):
    mechanism: str
    nodes: int
    rounds: int
    epsilon: float
    tight: bool = False

    @property
    def baseline(self) -> "GridPoint":
        return GridPoint("none", self.nodes, self.rounds, math.inf)


@dataclass(frozen=True)
class Results:
    grid: Grid
    dataset: str
    tune: str = "none"

    @cached_property
    def cells(self) -> dict[GridPoint, Cell]:
        """The cells by grid point. Over one round, tight and basic composition are the same."""
        found = {}
        for cell in matching(self.grid.cells, {"dataset": self.dataset, "tune": self.tune}):
            tight = cell["privacy.composition"] == "tight" and cell["rounds"] > 1
            point = GridPoint(
                cell["mechanism"], cell["nodes"], cell["rounds"], cell["epsilon"], tight
            )
            found[point] = cell
        return found

    @property
    def title(self) -> str:
        synthetic = next(iter(self.cells.values())).synthetic
        return f"{self.dataset}, synthetic data" if synthetic else self.dataset

    def values(self, field: str) -> list[Any]:
        """The values that a field of `GridPoint` takes among the private runs."""
        return sorted({getattr(p, field) for p in self.cells if p.epsilon < math.inf})

    def sample(self, point: GridPoint, metric: str = "accuracy") -> pd.DataFrame:
        return sample(self.cells.get(point), metric)

    def loss(self, point: GridPoint) -> pd.DataFrame:
        """Utility loss: 1 - accuracy / that without DP, on the same nodes, rounds and seed."""
        private, plain = self.sample(point).align(self.sample(point.baseline), join="inner")
        return 1 - private / plain

    def better(self, mechanism: str, nodes: int, epsilon: float) -> GridPoint:
        """The grid point at the number of rounds with the higher mean accuracy."""
        points = [GridPoint(mechanism, nodes, rounds, epsilon) for rounds in self.values("rounds")]
        run = [point for point in points if point in self.cells]
        default = GridPoint(mechanism, nodes, 1, epsilon)
        return max(run, key=lambda p: self.cells[p].values("accuracy").mean(), default=default)
