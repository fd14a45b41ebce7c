"""One line of a ledger: a kind of noisy release, what it reads, and what it spends."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

# "clients" are those that the trust lets collude. They see all that an outsider does, so theirs is
# the worst view that a run's guarantee must hold against.
Observer = Literal["outsider", "server", "clients"]
Rows = Literal["training", "validation", "held_out"]  # no row, or person, is in two of these


class Sharing(NamedTuple):
    """How the noise on a sum is made, when each of `clients` adds an equal share of it."""

    clients: int = 1
    honest: int = 1  # the shares that no insider knows; they make up the noise that is accounted
    senders: int = 1  # the shares that hide a row from an outsider, at the least

    @property
    def whole(self) -> float:
        """The standard deviation of all the shares together, over the one that is accounted."""
        return math.sqrt(self.clients / self.honest)

    def against(self, observer: Observer) -> float:
        """The noise that this observer cannot take away, over the noise that is accounted."""
        return 1.0 if observer == "clients" else math.sqrt(self.senders / self.honest)


@dataclass(frozen=True)
class Entry:
    """A run's noisy releases for one purpose.

    Calibration fills in the noise and what it spends. The plan fills in the rest.
    """

    sample_rate: float
    steps: int  # noisy releases in the whole run
    noise_multiplier: float  # the noise's standard deviation over the sensitivity
    delta: float
    accountant: str
    spent: tuple[float, ...]  # ε after each of its rounds
    details: Mapping[str, float] = field(default_factory=dict)
    # Where the earlier rounds of `spent` are loose bounds, this works out tight ones.
    trace: Callable[[], Sequence[float]] | None = field(default=None, compare=False, repr=False)
    covers: tuple[str, ...] = ()  # the purposes of other entries that its ε and δ include

    purpose: str = "training"
    rows: Rows = "training"
    client: int | None = None  # whose training rows it reads; 0 if all clients step together
    sharing: Sharing = field(default_factory=Sharing)
    unit: str = "record"
    seen_by: tuple[Observer, ...] = ("outsider", "server", "clients")
    # The rounds in which it releases, if not in the first so many. Round 0 comes before training,
    # and rounds of fine-tuning come after the run's last.
    rounds: tuple[int, ...] = ()
    trial: int | None = None  # the tuning trial that made it, if this run did not

    @classmethod
    def unprotected(cls, sample_rate: float, steps: int, rounds: int, **about: Any) -> "Entry":
        """The entry of releases that have no noise, and so an infinite ε."""
        return cls(sample_rate, steps, 0.0, 0.0, "none", (math.inf,) * rounds, **about)

    @classmethod
    def unused(cls) -> "Entry":
        """The entry of a client that has no rows or joins no round, and so releases nothing."""
        return cls(0.0, 0, 0.0, 0.0, "none", (0.0,))

    @property
    def epsilon(self) -> float:
        """What it has spent by the end of the run."""
        return self.spent[-1]

    @property
    def steps_in_a_round(self) -> int:
        """The number of releases in each of its rounds."""
        return self.steps // len(self.spent)

    @property
    def is_gaussian(self) -> bool:
        """Whether it is `steps` Gaussian releases on Poisson samples, and nothing else."""
        return self.accountant in ("pld", "rdp", "prv", "gaussian")

    @property
    def counts_releases(self) -> bool:
        """Whether its ε follows from the number of its releases.

        If not, the mechanism has a proof of its own, which says what a round releases.
        """
        return self.is_gaussian or self.accountant == "sparse_histogram"

    def covers_round(self, round: int) -> bool:
        """Whether it allows a release in this round."""
        return round in (self.rounds or range(1, len(self.spent) + 1))

    def traced(self) -> "Entry":
        """The same entry with tight figures for its earlier rounds."""
        if not self.trace:
            return self
        early = np.minimum(self.spent, self.trace())[:-1]
        return replace(self, spent=(*early.tolist(), self.epsilon), trace=None)

    def by_round(self, rounds: int) -> np.ndarray:
        """What it has spent after each round of a run. Fine-tuning counts with the last round."""
        releasing = np.minimum(self.rounds or range(1, len(self.spent) + 1), rounds)
        return np.array([0, *self.spent])[np.searchsorted(releasing, range(1, rounds + 1), "right")]

    def event(self) -> Any:
        """The same releases as an event of Google's `dp_accounting`."""
        import dp_accounting as events

        if self.accountant == "none":
            return events.NonPrivateDpEvent() if self.steps else events.NoOpDpEvent()
        if not self.is_gaussian:
            return events.UnsupportedDpEvent()  # it has a proof of its own
        once = events.GaussianDpEvent(self.noise_multiplier)
        if self.sample_rate < 1:
            once = events.PoissonSampledDpEvent(self.sample_rate, once)
        return events.SelfComposedDpEvent(once, self.steps)
