"""The `privacy` settings."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from fl_dp.errors import require


@dataclass(frozen=True)
class Privacy:
    epsilon: float  # of the whole run
    delta: float
    clip_norm: float
    accountant: Literal["rdp", "prv"]
    composition: Literal["tight", "basic"]

    def __post_init__(self) -> None:
        advice = "give a positive number, or inf for no privacy."
        require(self.epsilon > 0, "epsilon", f"{self.epsilon:g}", advice)
        require(0 < self.delta < 1, "privacy.delta", self.delta, "give a number between 0 and 1.")
        advice = "give a positive, finite number, or auto."
        require(0 < self.clip_norm < math.inf, "privacy.clip_norm", self.clip_norm, advice)

    @property
    def noiseless(self) -> bool:
        return self.epsilon == math.inf

    def share(self, part: float) -> "Privacy":
        """A part of the budget. Parts that add up to one compose to the whole."""
        return replace(self, epsilon=self.epsilon * part, delta=self.delta * part)
