"""`model=additive`: a linear model in which each number's effect is a piecewise-linear curve."""

import math
from dataclasses import dataclass
from typing import Literal

from fl_dp.errors import require
from fl_dp.models.dense import Logistic

_MOST_KNOTS, _MOST_BY_DEFAULT = 64, 16


@dataclass(frozen=True)
class Additive(Logistic):
    """The curves are inputs, which the encoding adds. Training is that of a linear model."""

    knots: int | Literal["auto"]

    def __post_init__(self) -> None:
        valid = self.knots == "auto" or 2 <= self.knots <= _MOST_KNOTS
        require(valid, "model.knots", self.knots, f"give 2 to {_MOST_KNOTS}, or auto.")

    def knots_for(self, rows: int, noise: float) -> int:
        """`noise` is the standard deviation on a count over all the rows, at the job's whole
        budget. Two knots make a straight line."""
        if self.knots != "auto":
            return self.knots
        signal = rows / math.hypot(noise, math.sqrt(rows) / 8)  # against noise and chance together
        return min(max(round(signal ** (1 / 3)), 2), _MOST_BY_DEFAULT)
