"""One client's privacy account for a whole run."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

_MOST_TRACED = (
    4  # tracing a ledger's ε over the rounds takes several times as long as calibrating it
)


@dataclass(frozen=True)
class Charge:
    """One kind of release, with the noise that was calibrated for it and what that spends."""

    sample_rate: float
    steps: int  # noisy releases in the whole run
    noise_multiplier: float  # the noise's standard deviation over the sensitivity
    delta: float
    accountant: str
    spent: tuple[float, ...]  # ε after each round
    details: Mapping[str, float] = field(default_factory=dict)
    # Where the earlier rounds of `spent` are loose bounds, this works out tight ones.
    trace: Callable[[], Sequence[float]] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def unprotected(cls, sample_rate: float, steps: int, rounds: int) -> "Charge":
        return cls(sample_rate, steps, 0.0, 0.0, "none", (math.inf,) * rounds)

    @classmethod
    def unused(cls, rounds: int) -> "Charge":
        """The charge to a client that has no rows, and so releases nothing."""
        return cls(0.0, 0, 0.0, 0.0, "none", (0.0,) * rounds)

    @property
    def is_gaussian(self) -> bool:
        """Whether it is `steps` Gaussian releases on Poisson samples, and nothing else."""
        return self.accountant in ("pld", "rdp", "prv", "gaussian")

    def traced(self) -> "Charge":
        if not self.trace:
            return self
        early = np.minimum(self.spent, self.trace())[:-1]
        return replace(self, spent=(*early.tolist(), self.spent[-1]), trace=None)

    def event(self) -> Any:
        """The same releases for Google's `dp_accounting`."""
        import dp_accounting as events

        if self.accountant == "none":
            return events.NonPrivateDpEvent() if self.steps else events.NoOpDpEvent()
        if not self.is_gaussian:
            return events.UnsupportedDpEvent()  # it has a proof of its own
        once = events.GaussianDpEvent(self.noise_multiplier)
        if self.sample_rate < 1:
            once = events.PoissonSampledDpEvent(self.sample_rate, once)
        return events.SelfComposedDpEvent(once, self.steps)


@dataclass(frozen=True)
class Ledger:
    """Everything that reads one client's rows."""

    training: Charge
    statistics: Charge | None = None  # for the answers to an algorithm's query
    joint: bool = False  # whether the ε and δ of `training` cover both; otherwise theirs add up

    @property
    def charges(self) -> list[Charge]:
        return [self.training, *filter(None, [self.statistics])]

    @property
    def _added(self) -> list[Charge]:
        return [self.training] if self.joint else self.charges

    @property
    def spent(self) -> np.ndarray:
        """ε after each round."""
        return np.sum([charge.spent for charge in self._added], axis=0)

    @property
    def delta(self) -> float:
        return sum(charge.delta for charge in self._added)

    def event(self) -> Any:
        """All the releases as one `dp_accounting` event, for an independent accountant."""
        import dp_accounting as events

        return events.ComposedDpEvent([charge.event() for charge in self.charges])


def most_spent(ledgers: Iterable[Ledger], joined: np.ndarray | None = None) -> np.ndarray:
    """The worst client's ε after each round. `joined` is (clients, rounds), and true at the rounds
    that each ledger is of; without it, each is of all."""
    keyed = [((*each.spent, each.training.noise_multiplier), each) for each in ledgers]
    distinct = dict(keyed)
    if len(distinct) <= _MOST_TRACED:
        distinct = {k: replace(x, training=x.training.traced()) for k, x in distinct.items()}
    curves = {key: ledger.spent for key, ledger in distinct.items()}
    if joined is None:
        return np.max(list(curves.values()), axis=0)
    pairs = zip(keyed, joined.cumsum(axis=1), strict=True)
    return np.max([np.append(0, curves[key])[done] for (key, _), done in pairs], axis=0)
