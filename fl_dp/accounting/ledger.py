"""One client's privacy account for a whole run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Ledger:
    sample_rate: float
    steps: int  # noisy releases in the whole run
    noise_multiplier: float  # the noise's standard deviation over the sensitivity
    delta: float
    accountant: str
    spent: tuple[float, ...]  # ε after each round
    details: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def unprotected(cls, sample_rate: float, steps: int, rounds: int) -> "Ledger":
        return cls(sample_rate, steps, 0.0, 0.0, "none", (math.inf,) * rounds)

    @classmethod
    def unused(cls, rounds: int) -> "Ledger":
        """The account of a client that has no rows, and so releases nothing."""
        return cls(0.0, 0, 0.0, 0.0, "none", (0.0,) * rounds)
