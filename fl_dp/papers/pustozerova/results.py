"""Pustozerova et al.'s grid of mechanisms, nodes, rounds and budgets, on one dataset."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from fl_dp.papers.grid import Grid, sample
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import matching
from fl_dp.reporting.text import joined
from fl_dp.reporting.words import value_name

SGD, OUTPUT = "dpsgd", "output_paper"
MECHANISMS = {OUTPUT: "output perturbation\n(nominal ε)", SGD: "DP-SGD"}


class GridPoint(NamedTuple):
    """One combination of the paper's settings. `tight` says if rounds are composed tightly."""

    mechanism: str
    nodes: int
    rounds: int
    epsilon: float
    tight: bool = False

    @property
    def baseline(self) -> "GridPoint":
        """The point without DP that has the same nodes and rounds."""
        return GridPoint("none", self.nodes, self.rounds, math.inf)


@dataclass(frozen=True)
class Results:
    """The part of a grid that has one dataset and one value of `tune`."""

    grid: Grid
    dataset: str
    tune: str = "none"

    @cached_property
    def cells(self) -> dict[GridPoint, Cell]:
        """The cells by grid point. Over one round, tight and basic composition are the same."""
        cells = {}
        for cell in matching(self.grid.cells, {"dataset": self.dataset, "tune": self.tune}):
            tight = cell["privacy.composition"] == "tight" and cell["rounds"] > 1
            point = GridPoint(
                cell["mechanism"], cell["nodes"], cell["rounds"], cell["epsilon"], tight
            )
            cells[point] = cell
        return cells

    @property
    def title(self) -> str:
        """The dataset's name in figures, with its `caveat`."""
        return joined(value_name("dataset", self.dataset), self.caveat)

    @property
    def caveat(self) -> str:
        """The words "synthetic data" if its rows are that, and otherwise nothing."""
        return "synthetic data" if next(iter(self.cells.values())).synthetic else ""

    def values(self, field: str) -> list[Any]:
        """List the values that a field of `GridPoint` takes among the private runs, in order."""
        return sorted({getattr(point, field) for point in self.cells if point.epsilon < math.inf})

    def sample(self, point: GridPoint, metric: str = "accuracy") -> pd.DataFrame:
        """Return a metric's sample at one point of the grid, which is empty if it was not run."""
        return sample(self.cells.get(point), metric)

    def loss(self, point: GridPoint) -> pd.DataFrame:
        """Return the sample of the utility loss at a point: 1 − accuracy / accuracy without DP.

        Both accuracies are for the same nodes, rounds and seed.
        """
        private, plain = self.sample(point).align(self.sample(point.baseline), join="inner")
        return 1 - private / plain

    def better(self, mechanism: str, nodes: int, epsilon: float) -> GridPoint:
        """Return the grid point at the number of rounds that gave the highest mean accuracy."""
        points = [GridPoint(mechanism, nodes, rounds, epsilon) for rounds in self.values("rounds")]
        finished = [point for point in points if point in self.cells]
        default = GridPoint(mechanism, nodes, 1, epsilon)
        return max(finished, key=lambda p: self.cells[p].values("accuracy").mean(), default=default)
