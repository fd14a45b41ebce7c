"""What several runs on the same rows spend together.

Rényi divergences add up (Mironov 2017), whatever each run was chosen by. Each run counts with its
worst client at every order, so for a row it does not matter which client holds it. Where a run has
no Rényi curve, ε and δ add up instead. Either way, the runs' noise must be independent.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fl_dp.accounting.ledger import Ledger


@dataclass(frozen=True, eq=False)
class Spending:
    epsilon: float
    delta: float
    divergences: np.ndarray  # at each of the accountant's orders; infinite if unknown

    @classmethod
    def of(cls, ledgers: Iterable[Ledger]) -> "Spending":
        """One run's, from its clients' ledgers."""
        distinct = {id(ledger): ledger for ledger in ledgers}.values()
        return cls(
            max(float(ledger.spent[-1]) for ledger in distinct),
            max(ledger.delta for ledger in distinct),
            np.max([_divergences(ledger) for ledger in distinct], axis=0),
        )

    def __add__(self, other: "Spending") -> "Spending":
        both = self.divergences + other.divergences
        return Spending(self.epsilon + other.epsilon, self.delta + other.delta, both)

    def bound(self, delta: float) -> tuple[float, float]:
        """(ε, δ): at the given δ if the Rényi curves are known, and otherwise the plain sums."""
        if not np.isfinite(self.divergences).any():
            return self.epsilon, self.delta
        from fl_dp.accounting import rdp

        return rdp.to_epsilon(self.divergences, delta), delta


UNBOUNDED = Spending(math.inf, 0.0, np.array(math.inf))


def _divergences(ledger: Ledger) -> np.ndarray:
    from fl_dp.accounting import rdp

    if not all(charge.is_gaussian for charge in ledger.charges):
        return np.full(len(rdp.CURVE_ORDERS), math.inf)
    each = [rdp.curve(c.noise_multiplier, c.sample_rate, c.steps) for c in ledger.charges]
    return np.sum(each, axis=0)
