"""The second paper's grid on one dataset."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from fl_dp.papers.grid import Grid, sample
from fl_dp.reporting.runs.cell import Cell

SGD, OUTPUT = "dpsgd", "output_paper"
MECHANISMS = {OUTPUT: "output perturbation (nominal ε)", SGD: "DP-SGD"}
NODES, ROUNDS, BUDGETS = (2, 4, 8, 16, 32), (1, 5), (0.1, 1, 10, 100, 1000, 10000)


def rounds_text(rounds: int) -> str:
    return f"{rounds} round{'s' * (rounds > 1)}"


class Place(NamedTuple):
    mechanism: str
    nodes: int
    rounds: int
    epsilon: float
    tight: bool = False

    @property
    def baseline(self) -> "Place":
        return Place("none", self.nodes, self.rounds, math.inf)


@dataclass(frozen=True)
class Results:
    grid: Grid
    dataset: str
    tune: str = "none"

    @cached_property
    def cells(self) -> dict[Place, Cell]:
        """Over one round, the two kinds of composition are the same."""
        return {
            Place(
                *(cell["mechanism"], cell["nodes"], cell["rounds"], cell["epsilon"]),
                tight=cell["privacy.composition"] == "tight" and cell["rounds"] > 1,
            ): cell
            for cell in self.grid.where({"dataset": self.dataset, "tune": self.tune})
        }

    @property
    def title(self) -> str:
        return self.dataset + ", synthetic data" * next(iter(self.cells.values())).synthetic

    def values(self, field: str) -> list[Any]:
        """Those of a field of `Place` among the private runs."""
        return sorted({getattr(p, field) for p in self.cells if p.epsilon < math.inf})

    def sample(self, place: Place, metric: str = "accuracy") -> pd.DataFrame:
        return sample(self.cells.get(place), metric)

    def loss(self, place: Place) -> pd.DataFrame:
        """Utility loss: 1 - accuracy / that without DP, on the same nodes, rounds and seed."""
        private, plain = self.sample(place).align(self.sample(place.baseline), join="inner")
        return 1 - private / plain

    def better(self, mechanism: str, nodes: int, epsilon: float) -> Place:
        """At the number of rounds with the higher mean accuracy."""
        places = [Place(mechanism, nodes, rounds, epsilon) for rounds in self.values("rounds")]
        run = [place for place in places if place in self.cells]
        return max(
            run,
            key=lambda p: self.cells[p].values("accuracy").mean(),
            default=Place(mechanism, nodes, 1, epsilon),
        )
