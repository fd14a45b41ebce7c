"""The `privacy` settings."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from fl_dp.errors import require

_NEUTRAL = {"neutral": True}  # such a field is left out of a job's id while it has its default


def automatic_delta(rows: int) -> float:
    """Return the δ of `privacy.delta=auto`: the largest power of ten below 1/rows, up to 1e-5."""
    return float(f"1e-{max(len(str(rows)), 5)}")


@dataclass(frozen=True)
class Privacy:
    """A run's privacy budget, and how its releases are clipped and accounted."""

    epsilon: float  # of the whole run
    delta: float
    clip_norm: float
    accountant: Literal["pld", "rdp", "prv"]
    composition: Literal["tight", "basic"]
    # The clients that have an ε of their own, by name. Calibration never reads this.
    budgets: dict[str, float] = field(default_factory=dict, compare=False)
    noise_multiplier: float | None = field(default=None, metadata=_NEUTRAL)  # in place of ε
    clipping: Literal["fixed", "automatic", "adaptive"] = field(default="fixed", metadata=_NEUTRAL)
    clip_quantile: float = field(default=0.95, metadata=_NEUTRAL)
    unit: Literal["row", "person"] = field(default="row", metadata=_NEUTRAL)

    def __post_init__(self) -> None:
        advice = "give a positive number, or inf for no privacy."
        require(self.epsilon > 0, "epsilon", f"{self.epsilon:g}", advice)
        require(
            0 < self.delta < 1,
            "privacy.delta",
            self.delta,
            "give a number between 0 and 1, or auto.",
        )
        advice = "give a positive, finite number, or auto."
        require(0 < self.clip_norm < math.inf, "privacy.clip_norm", self.clip_norm, advice)
        sigma, quantile = self.noise_multiplier, self.clip_quantile
        advice = "give a number from 0.01 to 1e6, or null to have it follow from epsilon."
        require(sigma is None or 0.01 <= sigma <= 1e6, "privacy.noise_multiplier", sigma, advice)
        advice = "give a number between 0 and 1."
        require(0 < quantile < 1, "privacy.clip_quantile", quantile, advice)
        for name, client_epsilon in self.budgets.items():
            advice = "give a positive, finite ε."
            require(
                0 < client_epsilon < math.inf,
                f"privacy.budgets.{name}",
                f"{client_epsilon:g}",
                advice,
            )

    @property
    def noiseless(self) -> bool:
        """Whether the run has no DP, which an infinite ε stands for."""
        return self.epsilon == math.inf

    @property
    def composes_jointly(self) -> bool:
        """Whether training and statistics are calibrated together, and not each to its share."""
        return self.accountant == "pld" and self.composition == "tight"

    def share(self, part: float) -> "Privacy":
        """Return the fraction `part` of both ε and δ.

        By basic composition, parts that add up to one spend at most the whole budget.
        """
        return replace(self, epsilon=self.epsilon * part, delta=self.delta * part)
