"""One line of a ledger: a kind of noisy release, what it reads, and what it spends."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fl_dp.accounting.correlation import Cycle
from fl_dp.accounting.events import Releases, Term, from_plain

# "clients" are those that the trust lets collude. They see all that an outsider does, so theirs is
# the worst view that a run's guarantee must hold against.
Observer = Literal["outsider", "server", "clients"]
Rows = Literal["training", "validation", "held_out"]  # no row, or person, is in two of these

_OF_GAUSSIANS = "pld", "rdp", "prv", "gaussian"  # the accountants that count Gaussian releases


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
    repeats: int = 1  # the equal parts whose ε and δ were added up, under basic composition
    cycle: Cycle | None = None  # how its noise is correlated across steps, if it is
    stated: tuple[Term, ...] = ()  # the events that it costs, if its mechanism states them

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
    def threshold_delta(self) -> float:
        """The part of a sparse histogram's δ that is the chance that a rare key shows.

        It is half, unless the `details` state it. Any other entry has none.
        """
        if self.accountant != "sparse_histogram":
            return 0.0
        return self.details.get("threshold_delta", self.delta / 2)

    @property
    def steps_in_a_round(self) -> int:
        """The number of releases in each of its rounds."""
        return self.steps // len(self.spent)

    @property
    def is_gaussian(self) -> bool:
        """Whether it is `steps` Gaussian releases on Poisson samples, and nothing else."""
        return self.accountant in _OF_GAUSSIANS and not (self.cycle or self.stated)

    @property
    def releases(self) -> Releases | None:
        """The independent Gaussian releases that it is accounted as, if there are such."""
        if self.stated or self.accountant not in _OF_GAUSSIANS:
            return None
        return self._releases_of(self.steps)

    def releases_in(self, rounds: int) -> Releases:
        """The same for its first so many rounds, if it has `releases`."""
        return self._releases_of(self.steps_in_a_round * rounds)

    def _releases_of(self, steps: int) -> Releases:
        if self.cycle:
            return self.cycle.releases(self.noise_multiplier, steps)
        return Releases(self.noise_multiplier, self.sample_rate, steps)

    @property
    def counts_releases(self) -> bool:
        """Whether its ε follows from the number of its releases.

        If not, the mechanism has a proof of its own, which says what a round releases.
        """
        return self.accountant in (*_OF_GAUSSIANS, "sparse_histogram")

    def covers_round(self, round: int) -> bool:
        """Whether it allows a release in this round."""
        return round in (self.rounds or range(1, len(self.spent) + 1))

    def steps_before(self, round: int) -> int:
        """Count the releases that it allows in the rounds before this one."""
        earlier = bisect_left(self.rounds, round) if self.rounds else max(round - 1, 0)
        return earlier * self.steps_in_a_round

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

    def terms(self) -> tuple[Term, ...]:
        """The (ε, δ) that add up to its own, each with the event from which it follows."""
        if self.stated or not self.steps:
            return self.stated
        if self.accountant == "none":
            return (Term({"type": "NonPrivateDpEvent"}, math.inf, 0.0),)
        if exposed := self.threshold_delta:
            counts = Releases(self.noise_multiplier, 1.0, self.steps).event()
            return Term(counts, self.epsilon, self.delta - exposed), Term(None, 0.0, exposed)
        if not (releases := self.releases):
            return (Term(None, self.epsilon, self.delta),)
        times = self.repeats
        event = releases._replace(steps=releases.steps // times).event()
        accountant = "rdp" if self.accountant == "rdp" else "pld"
        return (Term(event, self.epsilon / times, self.delta / times, accountant, times=times),)

    def event(self) -> Any:
        """The same releases as one event of Google's `dp_accounting`, where there is one."""
        if releases := self.releases:
            return from_plain(releases.event())
        events = [term.event for term in self.terms()] or [{"type": "NoOpDpEvent"}]
        if len(events) > 1 or not events[0]:  # it has a proof of its own
            return from_plain({"type": "UnsupportedDpEvent"})
        return from_plain(events[0])
