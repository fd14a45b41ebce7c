"""The noise that one entry of a ledger allows one client in one round."""

import hashlib
import math
from collections import Counter
from dataclasses import replace

import numpy as np

from fl_dp.accounting.correlation import Cycle
from fl_dp.accounting.entry import Entry
from fl_dp.arrays import Array, beside, fetch
from fl_dp.engines.recurrence import correlate, recurrence_of
from fl_dp.errors import FlDpError
from fl_dp.streams import LastingSecret, Streams

_ROUNDING = 1e-9  # in a sum of shares


class UnchargedError(FlDpError):
    """A release was asked for that the ledger does not cover. No row has a part in this error."""


def noise_std(entry: Entry, sensitivity: float, share: float, one_client: bool) -> float:
    """The standard deviation of the noise in a release that takes `share` of one of the entry's.

    Where clients share the noise, it is that of all their shares together. With `one_client`, it
    is that of one share.
    """
    if not entry.noise_multiplier:
        return 0.0
    of_sharing = entry.sharing.honest**-0.5 if one_client else entry.sharing.whole
    return entry.noise_multiplier * of_sharing * sensitivity / math.sqrt(share)


class CorrelatedStream:
    """The correlated unit noise of one released value, which is a pure function of its step.

    It goes on from the last step that was asked for, so a resumed run draws the earlier ones again.
    """

    def __init__(self, cycle: Cycle, streams: Streams, name: str, size: int) -> None:
        self._cycle, self._streams, self._name = cycle, replace(streams, round=0), name
        self._kept = np.zeros((1, recurrence_of(cycle.correlation, cycle.steps).slots, size))
        self._next_step = 0

    def at(self, step: int) -> np.ndarray:
        """Return a step's noise. Steps must be asked for in order, and only once."""
        if step < self._next_step:
            raise UnchargedError(f"the correlated noise of step {step} has been passed")
        for number in range(self._next_step, step + 1):
            generator = self._streams.generator(f"{self._name} {number}")
            fresh = generator.normal(size=(1, self._kept.shape[-1]))
            noise = correlate(fresh, self._kept, [(self._cycle, number)])
        self._next_step = step + 1
        return noise[0]


class RoundsDraws:
    """What a gate's accounts share within one round, so that no noise or release serves twice."""

    def __init__(self, correlated: dict[tuple[int, str], CorrelatedStream] | None = None) -> None:
        self.correlated = {} if correlated is None else correlated  # shared with the other rounds
        # By client and stream. Purposes that name the same stream draw from it in turn.
        self.generators: dict[tuple[int, str], np.random.Generator] = {}
        self.at_server: dict[str, bool] = {}  # by purpose, whether the server drew or the clients


class PrivateSum:
    """The releases that a ledger's entry allows one client in one round.

    A gate makes one for each entry, client and round, and no more. It counts its releases, and
    each of them goes on in the random stream where the last one stopped, so no noise is used
    twice. The sampling rate, the noise multiplier and the number of releases are the entry's.

    A mechanism whose sensitivity follows from a proof, and not from clipping each row, releases
    through it directly. The gate takes that proof on trust.
    """

    def __init__(self, entry: Entry, streams: Streams, draws: RoundsDraws | None = None) -> None:
        if not isinstance(draws, RoundsDraws):
            raise FlDpError(
                "A part cannot make a PrivateSum, since two of them would draw the same noise. Use "
                "`round.private_sum(client)` or, in a solver or a row release, "
                "`client.private_sum`."
            )
        self.entry, self.round, self._streams = entry, streams.round, streams
        self.used = 0.0  # how many releases have been made, with shares as fractions
        self._samples = 0
        self._shares_by_step: Counter[int] = Counter()  # how many totals each step has released
        self._draws = draws

    @property
    def is_drawn(self) -> bool:
        """Whether all the releases that the entry charges for this round have been made."""
        if not self.entry.counts_releases:
            return self.used > 0
        return self.used > self.entry.steps_in_a_round - _ROUNDING

    def require_left(self, releases: float) -> None:
        """Refuse so many further releases, unless the entry has them left in this round."""
        if not releases > 0:
            raise UnchargedError(f"a release's share must be above 0, and is {releases:g}")
        left = self.entry.steps_in_a_round - self.used
        if self.entry.counts_releases and releases > left + _ROUNDING:
            raise UnchargedError(f"the ledger's entry for {self.entry.purpose} is used up")

    def take(self, releases: float) -> None:
        """Count so many releases as made."""
        self.require_left(releases)
        at_server = self._streams.client < 0
        if self._draws.at_server.setdefault(self.entry.purpose, at_server) != at_server:
            raise UnchargedError(
                f"the ledger's entry for {self.entry.purpose} pays for each client's release or "
                "for one of their sum, and not for both"
            )
        self.used += releases

    def sample(self, count: int) -> np.ndarray:
        """Whether each of `count` units is in the sample of the next release.

        It is a Poisson sample of them all or, with correlated noise, of the group that is due.
        """
        step = self.entry.steps_before(self.round) + self._samples
        self._samples += 1
        coins = self._generator("participants").random(count)
        if not (cycle := self.entry.cycle):
            return coins < self.entry.sample_rate
        is_due = cycle.groups_of(count, self._streams) == step % cycle.groups
        return is_due & (coins < cycle.rate_in_group)

    def std(self, sensitivity: float, share: float = 1.0, *, one_client: bool = False) -> float:
        """The standard deviation of the noise that `release` adds, given the same arguments.

        That of correlated noise differs between steps, and is given for the round's first.
        """
        std = noise_std(self.entry, sensitivity, share, one_client)
        if not (cycle := self.entry.cycle):
            return std
        first = np.arange(cycle.steps) == self.entry.steps_before(self.round)
        return std * math.sqrt(cycle.covariance(first[None].astype(float)).item())

    def release(
        self,
        total: Array,
        sensitivity: float,
        share: float = 1.0,
        stream: str = "release",
        *,
        one_client: bool = False,
    ) -> Array:
        """`total` with Gaussian noise, given how far in L2 norm one unit can move it.

        Several totals can make one release together. Each then takes a `share` of it, and gets
        1/√share times the noise. With `one_client`, only one client's share of a shared noise is
        added, and the result must be seen only within the sum over all the clients.
        """
        self.take(share)
        if self.entry.sample_rate < 1 and self._samples < self.used - _ROUNDING:
            raise UnchargedError(
                f"the ledger's entry for {self.entry.purpose} counts on a new Poisson sample for "
                "each release. Take it from `sample`, or let `cost` return Gaussian()"
            )
        std = noise_std(self.entry, sensitivity, share, one_client)
        if self.entry.cycle:
            unit_noise = self._correlated(self.entry.cycle, tuple(total.shape), share, stream)
            return total + beside(total, std * unit_noise)
        if isinstance(self._streams.seed, LastingSecret):
            stream = f"{stream} {self.used!r} {_digest(fetch(total), std)}"
        return total + beside(total, self._generator(stream).normal(0, std, tuple(total.shape)))

    def respond(
        self, labels: np.ndarray, classes: int, unknown: np.ndarray, stream: str = "release"
    ) -> np.ndarray:
        """Randomised response (Warner 1965), which keeps a label with the entry's `label_kept`.

        A label that is `unknown` is first drawn at random, so that its row looks like any other.
        """
        guesses = self._generator(f"{stream} guesses").integers(classes, size=len(labels))
        generator = self._generator(stream)
        changed = generator.random(len(labels)) >= self.entry.details["label_kept"]
        shifts = changed * generator.integers(1, classes, len(labels))
        return (np.where(unknown, guesses, labels) + shifts) % classes

    def _correlated(
        self, cycle: Cycle, shape: tuple[int, ...], share: float, stream: str
    ) -> np.ndarray:
        """Return the unit noise of the total that has just taken `share` of a step's release.

        It is correlated with that of the total which had the same place in the earlier steps.
        """
        step = math.floor(self.used - share + _ROUNDING)
        if self.used > step + 1 + _ROUNDING:
            raise UnchargedError("with correlated noise, each step's shares must add up to 1")
        if isinstance(self._streams.seed, LastingSecret):
            raise UnchargedError("correlated noise needs a secret that no other job has")
        name = f"correlated {stream} {self._shares_by_step[step]} {shape}"
        self._shares_by_step[step] += 1
        streams = self._draws.correlated
        if (key := (self._streams.client, name)) not in streams:
            streams[key] = CorrelatedStream(cycle, self._streams, name, math.prod(shape))
        return streams[key].at(self.entry.steps_before(self.round) + step).reshape(shape)

    def _generator(self, stream: str) -> np.random.Generator:
        if (key := (self._streams.client, stream)) not in self._draws.generators:
            self._draws.generators[key] = self._streams.generator(stream)
        return self._draws.generators[key]


def _digest(total: np.ndarray, std: float) -> str:
    """A name for the exact value of a release.

    A secret that outlives its job is used again by other jobs, and subtracting two values that had
    the same noise would leave their exact difference. With this in the stream's name, two releases
    have the same noise only if they are the same number, whatever settings led to them.
    """
    exact = np.ascontiguousarray(total, np.float64)
    return hashlib.sha256(repr((exact.shape, float(std))).encode() + exact.tobytes()).hexdigest()
