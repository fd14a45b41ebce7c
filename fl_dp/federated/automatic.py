"""`training.lr=auto` and `privacy.clip_norm=auto`: a rate and a clip norm that suit a run's noise.

They follow from the clients' sizes and schedules, which are public, so they cost no privacy. The
constants were chosen on the validation rows of Adult and Census, at 1,000 rows and up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.engines.lane import ADAM_FLOOR_OF_NOISE, ClientStep
from fl_dp.federated.parts import Aggregator, Parts, WeightedMean
from fl_dp.gate.client import ClientPlan

RATE, CLIP_NORM, DELTA = "training.lr", "privacy.clip_norm", "privacy.delta"
EPOCHS = "training.local_epochs"
PROVISIONAL = {RATE: 0.5, CLIP_NORM: 4.0, DELTA: 1e-5}  # what a job holds until its sizes are known

_NOISE_IN_A_WEIGHT = 0.1
_ROWS_FOR_A_UNIT_STEP = 20  # a longer path than this allows overfits a small table
_CLIP_NORMS = 1.0, 8.0
_SIGNAL_TO_NOISE_AT_CLIP_ONE = 200
_USUAL_GRADIENT = 0.01  # in one weight, which Adam divides by


@dataclass(frozen=True)
class NoiseProfile:
    """A whole run's local steps, as they reach the global model at a rate and clip norm of 1."""

    rows: float
    steps: float
    noise: float  # the standard deviation that they add to one weight
    step_noise: float  # the standard deviation in one step's gradient
    evenness: float = 1.0  # the plain mean of the clients' steps, over their weighted mean

    @classmethod
    def of(
        cls, clients: Sequence[ClientPlan], joined: np.ndarray, aggregator: Aggregator, weights: int
    ) -> "NoiseProfile":
        """The profile of a run in which `joined`, of (clients, rounds), says who trains when.

        Unless the aggregator is a weighted mean, no noise is taken to average out.
        """
        taking = np.flatnonzero(joined.any(axis=1))
        clients, joined = [clients[index] for index in taking.tolist()], joined[taking]
        sizes, schedules = np.array([c.size for c in clients]), [c.schedule for c in clients]
        steps = np.array([schedule.steps for schedule in schedules])
        noise = np.array([s.noise_multiplier / s.batch_size for s in schedules])
        lasting = noise * [schedule.accumulation for schedule in schedules]
        if not isinstance(aggregator, WeightedMean):
            steps = steps * joined.sum(axis=1)
            in_a_weight = math.sqrt((steps * lasting**2).mean())
            return cls(sizes.mean(), steps.mean(), in_a_weight, noise.mean())
        shares = aggregator.public_shares(clients, weights) * joined.T
        shares = shares / shares.sum(axis=1, keepdims=True)  # (rounds, clients)
        in_a_weight = math.sqrt((shares**2 @ (steps * lasting**2)).sum())
        evenness = min(steps.mean() / (shares @ steps).mean(), 1.0)
        step_noise = (shares @ noise).mean()
        return cls(sizes.sum(), (shares @ steps).sum(), in_a_weight, step_noise, evenness)

    @classmethod
    def of_own_models(cls, clients: Sequence[ClientPlan], rounds: int) -> "NoiseProfile":
        """The profile of a run in which each client keeps its own model.

        It is that of the client that has the median row. A mean would follow the smallest clients,
        whose noise is far the largest.
        """
        clients = sorted(clients, key=lambda client: client.size)
        ends = np.cumsum([client.size for client in clients])
        client = clients[int(np.searchsorted(ends, ends[-1] / 2))]
        steps = client.schedule.steps * rounds
        noise = client.schedule.noise_multiplier / client.schedule.batch_size
        in_a_weight = math.sqrt(steps) * noise * client.schedule.accumulation
        return cls(client.size, steps, in_a_weight, noise)

    def clip_norm(self, step: ClientStep) -> float:
        """The clip norm for this run, which rises as the noise falls.

        Clipping biases the gradient, and the noise grows with the clip norm. Under automatic
        clipping, the norm only scales the rate.
        """
        if step.automatic_clipping:
            return 1.0
        signal_to_noise = self.steps / self.noise if self.noise else math.inf
        wanted = math.sqrt(signal_to_noise / _SIGNAL_TO_NOISE_AT_CLIP_ONE)
        return float(np.clip(wanted, *_CLIP_NORMS))

    def rate(self, clip_norm: float, parts: Parts, most: float = 0.5) -> float:
        """The largest rate, up to `most`, that keeps the noise in a weight small.

        With no noise it is the same as with very little.
        """
        for_noise = _NOISE_IN_A_WEIGHT / (self.noise * clip_norm) if self.noise else math.inf
        if parts.step.proximal:  # a longer step would overshoot the round's start, and swing
            most = min(most, 1 / parts.step.proximal)
        plain = float(min(most, for_noise, self.rows / _ROWS_FOR_A_UNIT_STEP / self.steps))
        if parts.drift:  # an update says little of its gradients once the steps have converged
            return plain * self.evenness
        if parts.step.adam:
            floor = ADAM_FLOOR_OF_NOISE * (self.step_noise * clip_norm) ** 2
            return plain * math.sqrt(floor + _USUAL_GRADIENT**2)
        return plain * (1 - parts.step.momentum)
