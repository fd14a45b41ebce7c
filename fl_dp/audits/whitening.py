"""Undoes the correlation of a client's noise between rounds, so that the gauges can read it.

The ledger's entry gives the covariance LLᵀ of the rounds' sums of noise. Multiplied by L⁻¹, an
honest run's sums are independent standard normals, and any other correlation shows as a wrong
variance. The best attack on a canary weights those by how far the canary moves each of them.

Sums are in units of what independent noise with the same σ would add up to in a round.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fl_dp.accounting.correlation import Cycle
from fl_dp.accounting.entry import Entry
from fl_dp.arrays import Array, beside
from fl_dp.gate.client import Client

_MOST_NUMBERS = 2**23  # in the clients' past movements, and in a client's rounds times its steps


class Whitening(NamedTuple):
    """How one client's rounds are made independent, and what a canary then does to them."""

    factor: np.ndarray  # L, as (rounds, rounds)
    inverse: np.ndarray  # L⁻¹
    emphasis: np.ndarray  # each whitened round's weight in the attack, with a mean square of 1
    gain: float  # a canary's pull in the attack, over its pull under independent noise
    spread: float  # σ² times the variance that its group and its sampling add to the attack


def whitening_of(entry: Entry) -> Whitening:
    """Return the whitening of a ledger's entry that has correlated noise."""
    assert entry.cycle
    return _whitening(entry.cycle, len(entry.spent))


@lru_cache(256)
def _whitening(cycle: Cycle, rounds: int) -> Whitening:
    steps = cycle.steps // rounds
    sums = np.repeat(np.eye(rounds), steps, axis=1) / math.sqrt(steps)
    factor = np.linalg.cholesky(cycle.covariance(sums))
    inverse = np.linalg.inv(factor)
    pulls = inverse.sum(axis=1)  # a canary's mean pull is the same in every round
    gain = math.sqrt(np.mean(pulls**2))

    by_step = (pulls / gain) @ inverse @ sums  # what being in a step's batch adds to the attack
    groups, rate = np.arange(cycle.steps) % cycle.groups, cycle.rate_in_group
    of_groups = np.var(rate * np.bincount(groups, by_step, cycle.groups))
    of_sampling = rate * (1 - rate) * np.sum(by_step**2) / cycle.groups
    return Whitening(factor, inverse, pulls / gain, gain, float(of_groups + of_sampling) / rounds)


def can_be_whitened(entry: Entry) -> bool:
    """Tell whether an entry has correlated noise, over few enough rounds and steps."""
    return bool(entry.cycle) and len(entry.spent) * entry.steps <= 8 * _MOST_NUMBERS


def own_round(entry: Entry, round: int) -> int:
    """Count the rounds that a client has joined before this one."""
    return entry.steps_before(round) // entry.steps_in_a_round


def followed(clients: Sequence[Client], rounds: int, weights: int) -> list[int]:
    """List the clients whose past movements are kept: the canaries' host, and others that fit."""
    host_first = sorted(clients, key=lambda client: client.size - len(client.rows))
    return [client.index for client in host_first[: max(_MOST_NUMBERS // (rounds * weights), 1)]]


def whitened(entry: Entry, round: int, moves: Array, past: Array) -> Array:
    """Write a round's movements to a client's `past`, of (rounds, weights), and whiten them."""
    done = own_round(entry, round)
    past[done] = moves
    return beside(past, whitening_of(entry).inverse[done, : done + 1]) @ past[: done + 1]
