"""The one way from private rows to a model or a message: sample, clip, sum and add noise."""

import math

import numpy as np

from fl_dp.accounting.entry import Entry
from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array, beside
from fl_dp.streams import Streams


def count_sensitivity(neighbours: str) -> float:
    """The L2 sensitivity of a histogram. Blanking a row changes one count, and replacing it two."""
    return math.sqrt(2) if neighbours == "replace" else 1.0


class PrivateSum:
    """What a ledger's entry allows in one round.

    Its sampling rate, its noise multiplier and its number of releases are the entry's, and no
    method takes another. The caller states only how far one unit can move what is released.
    """

    def __init__(self, entry: Entry, streams: Streams, *, one_client: bool = False) -> None:
        """Where clients share the noise, it adds all their shares at once. With `one_client` it
        adds one share, and what it releases must be seen only within the sum over all of them."""
        self._entry, self._streams, sharing = entry, streams, entry.sharing
        self._sigma = entry.noise_multiplier * (
            sharing.honest**-0.5 if one_client else sharing.whole
        )
        # An entry with a proof of its own says in that what it releases.
        self._releases_left = entry.steps_in_a_round if entry.is_gaussian else math.inf
        self._generators: dict[str, np.random.Generator] = {}

    @staticmethod
    def schedule(entry: Entry, rows: int, clip_norm: float) -> Schedule:
        """The round's releases as steps of DP-SGD, for an engine to take."""
        steps, sigma = entry.steps_in_a_round, entry.noise_multiplier * entry.sharing.whole
        return Schedule(rows, entry.sample_rate, steps, clip_norm, sigma)

    def sample(self, count: int) -> np.ndarray:
        """Whether each of `count` units is in the Poisson sample."""
        return self._generator("participants").random(count) < self._entry.sample_rate

    def std(self, sensitivity: float, share: float = 1.0) -> float:
        """The standard deviation of the noise that `release` adds."""
        return self._sigma * sensitivity / math.sqrt(share) if self._sigma else 0.0

    def release(
        self, total: Array, sensitivity: float, share: float = 1.0, stream: str = "release"
    ) -> Array:
        """`total` with Gaussian noise, given how far in L2 one unit can move it.

        Several totals can make one release together. Each then takes a `share` of it, and gets
        1/√share times the noise.
        """
        self._releases_left -= share
        if self._releases_left < -1e-9:
            raise RuntimeError(f"the ledger's entry for {self._entry.purpose} is used up")
        noise = self._generator(stream).normal(0, self.std(sensitivity, share), tuple(total.shape))
        return total + beside(total, noise)

    def respond(self, labels: np.ndarray, classes: int, stream: str = "release") -> np.ndarray:
        """Randomised response (Warner 1965), which keeps a label with the entry's `label_kept`."""
        generator = self._generator(stream)
        changed = generator.random(len(labels)) >= self._entry.details["label_kept"]
        return (labels + changed * generator.integers(1, classes, len(labels))) % classes

    def _generator(self, stream: str) -> np.random.Generator:
        if stream not in self._generators:
            self._generators[stream] = self._streams.generator(stream)
        return self._generators[stream]
