"""Measures a run's noise, and the pull of one row, against what its ledger was charged for.

A weight that no row touches moves only by its noise and by the penalties. One that a present canary
touches also moves by the clip norm each time that the canary is sampled, which is its "pull". Every
round's movement is divided by the noise that the ledger and the settings imply, so the engine's own
plan is not trusted.

The movement is that of the trained models, before any postprocessor. Where a step has parts of its
own, it is the sum of the noisy gradients that they were given, as `watching` records it. Noise that
is correlated across rounds is first made independent, as `whitening` describes.

Throughout, `touched` says for each of the audit's added weights whether a present canary moves it,
and `host` is the index of the client that has the canaries.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fl_dp.accounting.entry import Entry
from fl_dp.arrays import Array, beside, namespace
from fl_dp.audits import whitening
from fl_dp.audits.watching import squares_of_count_noise
from fl_dp.federated.audit import Target
from fl_dp.federated.round import Memory, Round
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
    def of(cls, target: Target, client: Client, lr: float) -> "Planned":
        """Work out the movement from the client's ledger entry, the settings and a round's rate."""
        entry, step_parts = client.ledger.training, target.parts.of_a_step
        step = replace(target.parts.step, lr=lr)
        if step_parts.are_set:  # a sum of gradients has no rate and no penalties
            step = replace(step, lr=1.0, l2=0.0, proximal=0.0)
        rate = entry.sample_rate
        sigma = entry.noise_multiplier / math.sqrt(1 - step_parts.count_share)
        step_noise = step.lr * sigma * target.job.privacy.clip_norm / (rate * len(client.rows))
        # The share of each step's movement that the penalties leave by the end of the round.
        surviving = (1 - step.lr * (step.l2 + step.proximal)) ** np.arange(entry.steps_in_a_round)
        noise_growth = float(np.linalg.norm(surviving))
        gain, spread = 1.0, rate * (1 - rate)
        if entry.cycle:
            *_, gain, spread = whitening.whitening_of(entry)
        return cls(
            step_noise=step_noise,
            noise=step_noise * noise_growth,
            decay=step.lr * step.l2 * surviving.sum(),
            pull=gain * rate * surviving.sum() / (sigma * noise_growth),
            variance=1 + spread / sigma**2,
        )


def measurable(target: Target, lr: float) -> bool:
    """Tell whether the gauges apply to a round that has this rate.

    Only plain DP-SGD steps move the weights in a known way. A sum of gradients is known whatever
    the optimiser.
    """
    parts = target.parts
    if parts.solver or target.job.privacy.clipping == "adaptive":
        return False
    if (parts.step.has_memory or parts.drift) and not parts.of_a_step.are_set:
        return False
    trained = [client for client in target.clients if client.ledger.training.steps]
    return all(
        _is_known(client.ledger.training)
        and Planned.of(target, client, lr).step_noise > _LEAST_NOISE
        for client in trained
    )


def _is_known(entry: Entry) -> bool:
    """Tell whether an entry says what Gaussian noise its steps have."""
    return whitening.can_be_whitened(entry) if entry.cycle else entry.counts_releases


def first_memory(target: Target, weights: int) -> Memory:
    """Return the sums that `measure` adds to, all at zero. Checkpoints store them by these keys."""
    clients, rounds = len(target.clients), target.job.rounds
    past = {}
    if target.parts.step_noise and measurable(target, target.parts.step.lr):
        followed = whitening.followed(target.clients, rounds, weights)
        past["past"] = np.zeros((len(followed), rounds, weights))  # each round's movements
    return past | {
        # For each client: its rounds, and the sum over them of its untouched weights' mean square.
        "rounds": np.zeros(clients),
        "squares": np.zeros(clients),
        # For each added weight: its movement at the host, summed over the rounds.
        "of host": np.zeros(weights),
        # The same sum of mean squares for all of a round's clients added up, and the rounds in it.
        "of all": np.zeros(2),
        # For a clip rule's counts: the sum of their noise's squares, as a share of the planned
        # variance, and the number of terms.
        "of counts": np.zeros(2),
    }


def measure(
    target: Target,
    round: Round,
    host: int,
    starts: Array,
    moves: Array,
    touched: np.ndarray,
    memory: Memory,
) -> Memory:
    """Add one round's movements to the sums in `memory`, and return the next memory.

    `moves` is (participants, weights). `starts` has the weights before the round, and broadcasts to
    that shape.
    """
    participants = list(round.participants)
    plans = [Planned.of(target, target.clients[index], round.lr) for index in participants]
    decay_and_noise = beside(moves, np.array([[plan.decay, plan.noise] for plan in plans]))
    decay, noise = decay_and_noise.T[:, :, None]  # each (participants, 1)
    scaled = (moves - decay * starts) / noise
    emphasis = 1.0  # the weight of this round's movement at the host
    if target.parts.step_noise:
        participants, scaled, memory = _whitened(target, round, scaled, memory)
        if not participants:
            return memory
        if host in participants:
            entry = target.clients[host].ledger.training
            emphasis = whitening.whitening_of(entry).emphasis[
                whitening.own_round(entry, round.number)
            ]
    untouched = scaled[:, beside(scaled, np.flatnonzero(~touched))]  # should be standard normal

    clients = beside(scaled, np.array(participants, np.int64))
    rounds = memory["rounds"] + 0  # adding 0 makes a copy, in NumPy and PyTorch alike
    rounds[clients] += 1
    squares = memory["squares"] + 0
    squares[clients] += (untouched**2).mean(axis=1)

    of_host = memory["of host"] + 0
    if host in participants:
        of_host = of_host + float(emphasis) * scaled[participants.index(host)]

    of_all = memory["of all"] + 0
    of_all[0] += (untouched.sum(axis=0) ** 2).mean() / len(participants)
    of_all[1] += 1
    sums = {"rounds": rounds, "squares": squares, "of host": of_host, "of all": of_all}
    return memory | sums | {"of counts": _with_counts(target, participants, memory["of counts"])}


def _whitened(
    target: Target, round: Round, scaled: Array, memory: Memory
) -> tuple[list[int], Array, Memory]:
    """Return the participants that are followed, their whitened movements, and the next memory."""
    past = memory["past"] + 0
    followed = whitening.followed(target.clients, *past.shape[1:])
    by_client = {}
    for index, moves in zip(round.participants, scaled, strict=True):
        if index in followed:
            entry, of_client = target.clients[index].ledger.training, past[followed.index(index)]
            by_client[index] = whitening.whitened(entry, round.number, moves, of_client)
    if by_client:
        scaled = namespace(past).stack(list(by_client.values()))
    return list(by_client), scaled, memory | {"past": past}


def _with_counts(target: Target, participants: list[int], of_counts: Array) -> Array:
    """Add the noise on a round's counts to their sums, if the clip rule has any."""
    parts = target.parts.of_a_step
    if not parts.has_counts:
        return of_counts
    assert target.trained
    of_counts = of_counts + 0
    for index, lane, after in zip(participants, target.lanes, target.trained.memories, strict=True):
        entry = target.clients[index].ledger.training
        variance = (entry.noise_multiplier * entry.sharing.whole) ** 2 / parts.count_share
        of_counts[0] += squares_of_count_noise(lane, after) / variance
        of_counts[1] += entry.steps_in_a_round
    return of_counts


class Reading(NamedTuple):
    """What one gauge found."""

    ratio: float  # measured over planned
    failed: bool
    sharp: bool = True  # whether it would have failed if it had been off by a factor of two


def noise(memory: Memory, host: int, touched: np.ndarray) -> Reading:
    """Compare the noise on the untouched weights with the planned noise, by χ² tests.

    The first test pools all clients and rounds. The next two add up the host's rounds, and each
    round's clients, which shows noise that is shared among them. The rest take one client each.
    The last is of the noise on a clip rule's counts, if there are any. The ratio is that of the
    first test that fails, or else the pooled one.
    """
    from scipy.special import chdtri

    rounds, squares = memory["rounds"], memory["squares"]
    tests = [  # each is a sum of mean squares, and the number of terms in that sum
        (squares.sum(), rounds.sum()),
        (np.mean(memory["of host"][~touched] ** 2) / rounds[host], 1),
        tuple(memory["of all"]),
        *zip(squares[rounds > 0], rounds[rounds > 0], strict=True),
    ]
    samples = [(total / terms, np.count_nonzero(~touched) * terms) for total, terms in tests]
    total, terms = memory["of counts"]
    if terms:
        samples.append((total / terms, terms))
    tail = _RISK / 2 / len(samples)
    for mean_square, degrees_of_freedom in samples:
        ratio = math.sqrt(mean_square)
        low, high = np.sqrt(chdtri(degrees_of_freedom, [1 - tail, tail]) / degrees_of_freedom)
        if not low - _TOLERANCE <= ratio <= high + _TOLERANCE:
            return Reading(ratio, failed=True)
    return Reading(math.sqrt(squares.sum() / rounds.sum()), failed=False)


def pull(target: Target, memory: Memory, host: Client, touched: np.ndarray) -> Reading:
    """Compare how far the present canaries moved their weights with what the clip norm allows.

    Too much fails the audit. Too little is no leak, but shows that the canaries did not reach the
    engine, so the reading is not sharp.
    """
    from scipy.special import ndtri

    job, rounds = target.job, memory["rounds"][host.index]
    factors = {job.training.lr_factor(number + 1, job.rounds) for number in range(job.rounds)}
    by_rate = [Planned.of(target, host, target.parts.step.lr * factor) for factor in factors]
    planned = Planned(*np.mean(by_rate, axis=0))
    ratio = memory["of host"][touched].mean() / (rounds * planned.pull)
    standard_error = math.sqrt(planned.variance / (rounds * touched.sum())) / planned.pull
    margin = -ndtri(_RISK) * standard_error + _TOLERANCE
    sharp = margin + ndtri(_POWER) * standard_error < 1 and ratio > 1 - margin
    return Reading(ratio, failed=ratio > 1 + margin, sharp=sharp)
