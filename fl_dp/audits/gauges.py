"""Measures a run's noise, and the pull of one row, against what its ledger was charged for.

A weight that no row touches moves only by its noise and by the penalties. One that a present canary
touches also moves by the clip norm each time that it is sampled. Every round's movement is divided
by the noise that the ledger and the settings imply, so the engine's own plan is not trusted.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.federated.audit import Target
from fl_dp.federated.round import Memory
from fl_dp.gate.client import Client

_RISK = 0.002  # of a false alarm from the noise, and again from the pull
_POWER = 0.8  # with which twice the pull must be caught, for a pass to count
_TOLERANCE = 0.01  # for float32's rounding
_LEAST_NOISE = 1e-6  # in a step; less is lost in that rounding


class Planned(NamedTuple):
    """In a client's round, for one weight of the first layer."""

    step_noise: float
    noise: float
    decay: float  # the share of its start that the L2 penalty takes
    pull: float  # of a present canary, in units of `noise`
    variance: float  # of a present canary's movement, in those units

    @classmethod
    def of(cls, target: Target, client: Client) -> "Planned":
        job, entry, step = target.job, client.ledger.training, target.parts.step
        rate, sigma = entry.sample_rate, entry.noise_multiplier
        left = (1 - step.lr * (step.l2 + step.proximal)) ** np.arange(entry.steps_in_a_round)
        step_noise = step.lr * sigma * job.privacy.clip_norm / (rate * len(client.rows))
        length = float(np.linalg.norm(left))
        pull, variance = rate * left.sum() / (sigma * length), 1 + rate * (1 - rate) / sigma**2
        return cls(step_noise, step_noise * length, step.lr * step.l2 * left.sum(), pull, variance)


def measurable(target: Target) -> bool:
    """Only plain DP-SGD steps, sent as they were trained, move the weights in a known way."""
    parts, adapts = target.parts, target.job.privacy.clipping == "adaptive"
    if parts.postprocessors or parts.solver or parts.step.has_memory or parts.drift or adapts:
        return False
    trained = [client for client in target.clients if client.ledger.training.steps]
    return all(
        client.ledger.training.is_gaussian and Planned.of(target, client).step_noise > _LEAST_NOISE
        for client in trained
    )


def first_memory(clients: int, weights: int) -> Memory:
    by_client = {name: np.zeros(clients) for name in ("rounds", "squares")}
    return by_client | {"of host": np.zeros(weights), "of all": np.zeros(2)}


def measure(
    target: Target,
    participants: Sequence[int],
    host: int,
    starts: Array,
    moved: Array,
    present: np.ndarray,
    memory: Memory,
) -> Memory:
    """Add a round. `moved` is (participants, weights), and `starts` broadcasts to that."""
    plans = [Planned.of(target, target.clients[index]) for index in participants]
    decay, noise = (beside(moved, np.array([[p.decay, p.noise] for p in plans]))).T[:, :, None]
    moves = (moved - decay * starts) / noise
    silent = moves[:, beside(moves, np.flatnonzero(~present))]
    places = beside(moves, np.array(participants, np.int64))
    rounds, squares = memory["rounds"] + 0, memory["squares"] + 0
    rounds[places] += 1
    squares[places] += (silent**2).mean(axis=1)
    together = (silent.sum(axis=0) ** 2).mean() / len(participants)
    of_all = memory["of all"] + together * beside(moves, np.array([1.0, 0.0]))
    return {
        "rounds": rounds,
        "squares": squares,
        "of host": memory["of host"]
        + (moves[participants.index(host)] if host in participants else 0),
        "of all": of_all + beside(moves, np.array([0.0, 1.0])),
    }


class Reading(NamedTuple):
    ratio: float  # measured over planned
    failed: bool
    sharp: bool = True  # whether it would have failed if it had been off by a factor of two


def noise(memory: Memory, host: int, present: np.ndarray) -> Reading:
    """Pooled over clients and rounds; or, if that passes, one of the other views that does not:
    a client alone, the host's rounds added up, or a round's clients added up."""
    from scipy.special import chdtri

    rounds, squares, silent = memory["rounds"], memory["squares"], np.count_nonzero(~present)
    views = [  # each with its sum of mean squares, and the number of terms in that
        (squares.sum(), rounds.sum()),
        (np.mean(memory["of host"][~present] ** 2) / rounds[host], 1),
        tuple(memory["of all"]),
        *zip(squares[rounds > 0], rounds[rounds > 0], strict=True),
    ]
    tail = _RISK / 2 / len(views)
    for total, terms in views:
        ratio, freedom = math.sqrt(total / terms), silent * terms
        low, high = np.sqrt(chdtri(freedom, [1 - tail, tail]) / freedom)
        if not low - _TOLERANCE <= ratio <= high + _TOLERANCE:
            return Reading(ratio, True)
    return Reading(math.sqrt(squares.sum() / rounds.sum()), False)


def pull(memory: Memory, host: int, present: np.ndarray, planned: Planned) -> Reading:
    """Too little is no leak, but shows that the canaries did not reach the engine."""
    from scipy.special import ndtri

    rounds = memory["rounds"][host]
    ratio = memory["of host"][present].mean() / (rounds * planned.pull)
    error = math.sqrt(planned.variance / (rounds * present.sum())) / planned.pull
    margin = -ndtri(_RISK) * error + _TOLERANCE
    sharp = margin + ndtri(_POWER) * error < 1 and ratio > 1 - margin
    return Reading(ratio, ratio > 1 + margin, sharp)
