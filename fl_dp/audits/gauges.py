"""Measures a run's noise, and the pull of one row, against what its ledger was charged for.

A weight that no row touches moves only by its noise and by the penalties. One that a present canary
touches also moves by the clip norm each time that the canary is sampled, which is its "pull". Every
round's movement is divided by the noise that the ledger and the settings imply, so the engine's own
plan is not trusted.

Throughout, `touched` says for each of the audit's added weights whether a present canary moves it,
and `host` is the index of the client that has the canaries.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.federated.audit import Target
from fl_dp.federated.round import Memory
from fl_dp.gate.client import Client

_RISK = 0.002  # the chance of a false alarm, for each of the two gauges
_POWER = 0.8  # A pass counts only if twice the planned pull would be caught with this chance.
_TOLERANCE = 0.01  # how far a ratio may be off through float32's rounding
_LEAST_NOISE = 1e-6  # A step's noise that is smaller than this is lost in that rounding.


class Planned(NamedTuple):
    """How one weight of the first layer should move in one round of a client."""

    step_noise: float  # the standard deviation of the noise in one step
    noise: float  # the same for the whole round
    decay: float  # the share of the weight's starting value that the L2 penalty takes away
    pull: float  # the mean movement that a present canary causes, in units of `noise`
    variance: float  # the variance of the movement with a present canary, in those units

    @classmethod
    def of(cls, target: Target, client: Client) -> "Planned":
        """Work out the movement from the client's ledger entry and the job's settings."""
        entry = client.ledger.training
        step = target.parts.step
        rate, sigma = entry.sample_rate, entry.noise_multiplier
        step_noise = step.lr * sigma * target.job.privacy.clip_norm / (rate * len(client.rows))
        # The share of each step's movement that the penalties leave by the end of the round.
        surviving = (1 - step.lr * (step.l2 + step.proximal)) ** np.arange(entry.steps_in_a_round)
        noise_growth = float(np.linalg.norm(surviving))
        return cls(
            step_noise=step_noise,
            noise=step_noise * noise_growth,
            decay=step.lr * step.l2 * surviving.sum(),
            pull=rate * surviving.sum() / (sigma * noise_growth),
            variance=1 + rate * (1 - rate) / sigma**2,
        )


def measurable(target: Target) -> bool:
    """Tell whether the gauges apply to a run.

    Only plain DP-SGD steps, sent as they were trained, move the weights in a known way.
    """
    parts = target.parts
    adapts = target.job.privacy.clipping == "adaptive"
    if parts.postprocessors or parts.solver or parts.step.has_memory or parts.drift or adapts:
        return False
    trained = [client for client in target.clients if client.ledger.training.steps]
    return all(
        client.ledger.training.is_gaussian and Planned.of(target, client).step_noise > _LEAST_NOISE
        for client in trained
    )


def first_memory(clients: int, weights: int) -> Memory:
    """Return the sums that `measure` adds to, all at zero. Checkpoints store them by these keys."""
    return {
        # For each client: its rounds, and the sum over them of its untouched weights' mean square.
        "rounds": np.zeros(clients),
        "squares": np.zeros(clients),
        # For each added weight: its movement at the host, summed over the rounds.
        "of host": np.zeros(weights),
        # The same sum of mean squares for all of a round's clients added up, and the rounds in it.
        "of all": np.zeros(2),
    }


def measure(
    target: Target,
    participants: Sequence[int],
    host: int,
    starts: Array,
    moves: Array,
    touched: np.ndarray,
    memory: Memory,
) -> Memory:
    """Add one round's movements to the sums in `memory`, and return the new sums.

    `moves` is (participants, weights). `starts` has the weights before the round, and broadcasts to
    that shape.
    """
    plans = [Planned.of(target, target.clients[index]) for index in participants]
    decay_and_noise = beside(moves, np.array([[plan.decay, plan.noise] for plan in plans]))
    decay, noise = decay_and_noise.T[:, :, None]  # each (participants, 1)
    scaled = (moves - decay * starts) / noise
    untouched = scaled[:, beside(scaled, np.flatnonzero(~touched))]  # should be standard normal

    clients = beside(scaled, np.array(participants, np.int64))
    rounds = memory["rounds"] + 0  # adding 0 makes a copy, in NumPy and PyTorch alike
    rounds[clients] += 1
    squares = memory["squares"] + 0
    squares[clients] += (untouched**2).mean(axis=1)

    of_host = memory["of host"] + 0
    if host in participants:
        of_host = of_host + scaled[participants.index(host)]

    of_all = memory["of all"] + 0
    of_all[0] += (untouched.sum(axis=0) ** 2).mean() / len(participants)
    of_all[1] += 1
    return {"rounds": rounds, "squares": squares, "of host": of_host, "of all": of_all}


class Reading(NamedTuple):
    """What one gauge found."""

    ratio: float  # measured over planned
    failed: bool
    sharp: bool = True  # whether it would have failed if it had been off by a factor of two


def noise(memory: Memory, host: int, touched: np.ndarray) -> Reading:
    """Compare the noise on the untouched weights with the planned noise, by χ² tests.

    The first test pools all clients and rounds. The next two add up the host's rounds, and each
    round's clients, which shows noise that is shared among them. The rest take one client each.
    The ratio is that of the first test that fails, or else the pooled one.
    """
    from scipy.special import chdtri

    rounds, squares = memory["rounds"], memory["squares"]
    tests = [  # each is a sum of mean squares, and the number of terms in that sum
        (squares.sum(), rounds.sum()),
        (np.mean(memory["of host"][~touched] ** 2) / rounds[host], 1),
        tuple(memory["of all"]),
        *zip(squares[rounds > 0], rounds[rounds > 0], strict=True),
    ]
    tail = _RISK / 2 / len(tests)
    for total, terms in tests:
        ratio = math.sqrt(total / terms)
        degrees_of_freedom = np.count_nonzero(~touched) * terms
        low, high = np.sqrt(chdtri(degrees_of_freedom, [1 - tail, tail]) / degrees_of_freedom)
        if not low - _TOLERANCE <= ratio <= high + _TOLERANCE:
            return Reading(ratio, failed=True)
    return Reading(math.sqrt(squares.sum() / rounds.sum()), failed=False)


def pull(memory: Memory, host: int, touched: np.ndarray, planned: Planned) -> Reading:
    """Compare how far the present canaries moved their weights with what the clip norm allows.

    Too much fails the audit. Too little is no leak, but shows that the canaries did not reach the
    engine, so the reading is not sharp.
    """
    from scipy.special import ndtri

    rounds = memory["rounds"][host]
    ratio = memory["of host"][touched].mean() / (rounds * planned.pull)
    standard_error = math.sqrt(planned.variance / (rounds * touched.sum())) / planned.pull
    margin = -ndtri(_RISK) * standard_error + _TOLERANCE
    sharp = margin + ndtri(_POWER) * standard_error < 1 and ratio > 1 - margin
    return Reading(ratio, failed=ratio > 1 + margin, sharp=sharp)
