"""DP-FedAvg (McMahan et al. 2018): whole updates are clipped, added up and noised.

Each round releases a noisy sum over a Poisson sample of the clients, which one client moves by at
most the clip norm. With adaptive clipping, the sum has one more coordinate, the count of updates
within the norm, and the two share its noise (Andrew et al. 2021, Theorem 1).

Unless the server is trusted, each client tosses its own secret coin, and one that is not in the
sample sends its noise alone. The sum of the clients' noise is drawn here as one Gaussian.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost
from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array, beside, cast, namespace
from fl_dp.engines.lane import AUTOMATIC_FLOOR
from fl_dp.errors import FlDpError, require
from fl_dp.federated.mechanism import JobView
from fl_dp.federated.parts import Participation, Parts, Summing, WeightedMean
from fl_dp.federated.round import Memory, Round
from fl_dp.methods import adaptive_clipping
from fl_dp.methods.bands import WithBands


@dataclass(frozen=True)
class ClientLevel(WithBands):
    """Protects whole clients, each of which is in a round's sample at `sample_rate`."""

    sample_rate: float

    unit: ClassVar = "client"
    guarantee: ClassVar = "proved"
    sums_clients: ClassVar = True
    reads: ClassVar = (
        *("epsilon", "delta", "accountant", "composition"),
        *("clip_norm", "clipping", "noise_multiplier"),
    )

    def __post_init__(self) -> None:
        advice = "give a number above 0 and at most 1."
        require(0 < self.sample_rate <= 1, "mechanism.sample_rate", self.sample_rate, advice)
        super().__post_init__()
        advice = (
            f"a client is then in at most one of {self.bands} rounds; set "
            f"mechanism.sample_rate to at most 1/{self.bands}."
        )
        require(self.bands * self.sample_rate < 1 + 1e-9, "mechanism.bands", self.bands, advice)

    def check(self, job: JobView) -> None:
        """The proof needs this mechanism's own sample, and a mean with equal weights."""
        unprotected, weighting = job.unprotected, job.algorithm.weighting
        advice = "mechanism=client_level weights all clients equally"
        samples_itself = type(unprotected.participation) is not Participation
        if unprotected.query or samples_itself or type(unprotected.aggregator) is not WeightedMean:
            name = type(job.algorithm).__name__.lower()
            raise FlDpError(f"algorithm={name}: {advice}, and samples them itself; use fedavg.")
        require(weighting == "equal", "algorithm.weighting", weighting, f"{advice}; use equal.")
        advice = "local models are outside the guarantee of mechanism=client_level."
        require(not job.local_metrics, "local_metrics", "true", advice)
        self.require_zero_out()

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """One noisy sum a round, over a sample of the clients."""
        return self.cost_of_sums(job, self.sample_rate, 1)

    def protect(self, parts: Parts, job: JobView) -> Parts:
        """The server samples the clients, and clips and noises their updates."""
        aggregator = NoisyMean(job.budget)
        return replace(parts, participation=Poisson(), aggregator=aggregator)


@dataclass(frozen=True)
class Poisson(Participation):
    """Each client is in a round by its own coin, at the ledger's rate."""

    def sample(self, round: Round) -> list[int]:
        """The scheduled clients whose coin came up."""
        taken = round.private_sum().sample(len(round.clients))
        return [client for client in round.scheduled if taken[client]]


@dataclass(frozen=True)
class NoisyMean(Summing):
    """The noisy sum of the clipped updates, over the expected number of participants."""

    privacy: Privacy

    @property
    def _adapts(self) -> bool:
        return self.privacy.clipping == "adaptive" and not self.privacy.noiseless

    def init(self, sizes: np.ndarray) -> Memory:
        """With adaptive clipping, it remembers the clip norm."""
        return {"clip norm": np.array([self.privacy.clip_norm])} if self._adapts else {}

    def add_up(self, chunks: Iterable[Array], round: Round, memory: Memory) -> tuple[Array, Memory]:
        """The updates are summed in units of the clip norm, so each has a norm of at most 1."""
        xp, private = namespace(round.weights), round.private_sum()
        expected = private.entry.sample_rate * len(round.scheduled)
        if self.privacy.noiseless:
            return sum(updates.sum(axis=0) for updates in chunks) / expected, memory
        clip_norm = memory["clip norm"] if self._adapts else self.privacy.clip_norm
        automatic = self.privacy.clipping == "automatic"
        clipped_sum, norms_by_chunk = 0, []
        for updates in chunks:
            # A client that diverges must not show in the result, so it contributes nothing.
            finite = xp.isfinite((updates**2).sum(axis=1))
            updates = xp.where(finite[:, None], updates, 0.0)
            norms_by_chunk.append(norms := xp.sqrt((updates**2).sum(axis=1)))
            lengths = norms + AUTOMATIC_FLOOR if automatic else norms.clip(min=clip_norm)
            clipped_sum = clipped_sum + (1 / lengths) @ updates
        share = adaptive_clipping.SHARE if self._adapts else 0.0
        total = clip_norm * private.release(clipped_sum, 1.0, 1 - share, "server")
        if self._adapts:
            norms = xp.concatenate(norms_by_chunk)
            within = cast((norms <= clip_norm).sum()[None], "float64") - len(norms) / 2
            within = 0.5 + private.release(within, 0.5, share, "server") / expected
            after = adaptive_clipping.adapted(clip_norm, within, self.privacy.clip_quantile)
            error = beside(norms, np.array([min(private.std(0.5, share) / expected, 1)]))
            memory = {"clip norm": after, "used": clip_norm, "error": error}
        return total / expected, memory

    def metrics(self, memory: Memory) -> dict[str, float]:
        """The clip norm that the round used, and the standard error of the share within it."""
        if not self._adapts:
            return {}
        return {
            "training/clip_norm": memory["used"][0],
            "noise/privacy.clipping": memory["error"][0],
        }
