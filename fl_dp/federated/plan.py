"""All that is settled before training: each client's steps and noise, and the run's ledger.

A plan follows from the settings and from public sizes. It reads no row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from fl_dp.accounting.costs import Gaussian
from fl_dp.accounting.entry import Entry, Sharing
from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.schedule import Schedule
from fl_dp.errors import FlDpError
from fl_dp.federated import recalibration
from fl_dp.federated.assembly import Assembly, assemble
from fl_dp.federated.automatic import CLIP_NORM, RATE, NoiseProfile
from fl_dp.federated.job import Job
from fl_dp.federated.parts import Parts, WeightedMean
from fl_dp.federated.round import ClientPlan
from fl_dp.streams import Streams

_ROWS_FOR_A_WEIGHT = 100


@dataclass(frozen=True)
class Sizes:
    """What is public about the clients and the model."""

    clients: Sequence[int]  # each one's rows or, where ε protects people, its people
    classes: int
    weights: int
    squared_norm: float = 1.0  # of a row, as the encoding leads one to expect
    planted: Mapping[int, int] = field(default_factory=dict)  # rows that an audit adds, by client
    budgets: Mapping[int, float] = field(default_factory=dict)  # clients with an ε of their own


@dataclass(frozen=True, eq=False)
class Plan:
    job: Job  # with a number for each setting that was `auto`
    assembly: Assembly
    clients: Sequence[ClientPlan]  # those that train; one for all, if they step together
    ledger: Ledger
    weights: int
    outputs: int
    sizes: Sequence[int]  # of the real clients
    attending: np.ndarray  # how many of those join each round

    @property
    def parts(self) -> Parts:
        return self.assembly.parts

    @cached_property
    def with_rows(self) -> list[ClientPlan]:
        """The clients that are not empty."""
        return [client for client in self.clients if client.size]

    @cached_property
    def spent(self) -> np.ndarray:
        """The worst client's ε after each round."""
        return self.ledger.where(rows="training").by_round(self.job.rounds)

    @property
    def may_overfit(self) -> bool:
        """Whether the rows are few beside both the weights and the length of SGD's path. Such a
        model looks better on its training rows than it is, so recalibration must not sharpen it."""
        sizes, steps = np.array([(c.size, c.plain_steps.steps) for c in self.clients]).T
        path = self.job.training.lr * self.job.rounds * np.average(steps, weights=sizes)
        plain = not (self.parts.solver or self.parts.step.has_memory)
        return sizes.sum() < _ROWS_FOR_A_WEIGHT * min(self.weights, path if plain else math.inf)

    def metrics(self, round: int) -> dict[str, float]:
        """What a round logs of the plan."""
        job, found = self.job, {"privacy/epsilon": self.spent[round - 1]}
        if RATE in job.automatic and not self.parts.solver:
            found["training/lr"] = job.training.lr
        if CLIP_NORM in job.automatic and self.assembly.clips:
            found["training/clip_norm"] = job.privacy.clip_norm
        if round == job.rounds and any(entry.trial is not None for entry in job.earlier):
            epsilon, delta = self.ledger.where(rows="training").with_tuning(job.privacy.delta)
            found |= {"privacy/epsilon_with_tuning": epsilon, "privacy/delta_with_tuning": delta}
        return found


def plan(job: Job, sizes: Sizes, streams: Streams) -> Plan:
    """`streams` decides who joins when, which is public.

    `auto` follows the noise in the local steps, so a mechanism that has its noise there is
    calibrated first. Any other is calibrated last, since its cost may depend on the rate.
    """
    real, count = sizes.clients, int(np.count_nonzero(sizes.clients))
    job = replace(job, trust=job.trust.among(count))
    if job.calibration == "auto":
        noise_in_a_mean = job.trust.sharing(count).whole / sum(real)
        share = recalibration.budget_share(job.privacy, job.mechanism.neighbours, noise_in_a_mean)
        job = replace(job, calibration_share=share)
    assembly, joined = assemble(job), attendance(job, real, streams)
    attending = joined.sum(axis=0)
    if assembly.steps_together:
        sizes = replace(sizes, clients=[sum(real)], planted={0: sum(sizes.planted.values())})
        joined = np.ones((1, job.rounds), bool)
    clients = _clients(job, assembly, sizes, joined)
    if assembly.steps_together:
        clients = [replace(clients[0], members=count)]
    if assembly.clips:
        clients = _with_ledgers(job, sizes, clients)
    if job.automatic:
        if job.algorithm.aggregates:
            noise = NoiseProfile.of(clients, joined, assembly.parts.aggregator, sizes.weights)
        elif job.algorithm.communicates:  # the clients' models stay near their mean
            mean = WeightedMean(job.algorithm.weighting)
            noise = replace(NoiseProfile.of(clients, joined, mean, sizes.weights), evenness=1.0)
        else:
            noise = NoiseProfile.of_own_models(clients, job.rounds)
        job = _with_automatic(
            job, assembly.parts, noise, job.task.most_rate(sizes.squared_norm, job.model.linear)
        )
        assembly = assemble(job)
    if assembly.clips:
        clients = [replace(client, clip_norm=job.privacy.clip_norm) for client in clients]
    else:
        clients = _with_ledgers(job, sizes, clients)
    entries = [entry for client in clients for entry in client.ledger.entries]
    if assembly.private and job.trust.trusts_server:
        seen: Any = {"purpose": "updates", "unit": assembly.unit, "seen_by": ("server",)}
        entries.append(Entry.unprotected(1.0, job.rounds, job.rounds, **seen))
    if assembly.private and job.decision.charged:
        entries.append(_thresholds(job, assembly, clients))
    ledger = Ledger((*entries, *job.earlier))
    return Plan(job, assembly, clients, ledger, sizes.weights, sizes.classes, real, attending)


def attendance(job: Job, sizes: Sequence[int], streams: Streams) -> np.ndarray:
    """(clients, rounds): who joins when. Each round takes those who have joined least so far, so
    that no client's budget is spread over more rounds than it must be.

    It is drawn before training and taken to be public, so no amplification is claimed for it.
    """
    joined, able = np.zeros((len(sizes), job.rounds), bool), np.flatnonzero(sizes)
    if job.algorithm.participation == 1:
        joined[able] = True
        return joined
    count, turns = max(round(job.algorithm.participation * len(able)), 1), np.zeros(len(able))
    generator = streams.generator("attendance")
    for number in range(job.rounds):
        chosen = np.argsort(turns + generator.random(len(able)))[:count]
        joined[able[chosen], number], turns[chosen] = True, turns[chosen] + 1
    return joined


def _clip_norm(job: Job, assembly: Assembly) -> float:
    return job.privacy.clip_norm if assembly.clips else math.inf


def _clients(job: Job, assembly: Assembly, sizes: Sizes, joined: np.ndarray) -> list[ClientPlan]:
    """Each with its steps and its rounds, and an empty ledger."""
    clients, clip_norm = [], _clip_norm(job, assembly)
    for index, (size, joins) in enumerate(zip(sizes.clients, joined, strict=True)):
        rows = size + sizes.planted.get(index, 0)
        training = job.training
        if assembly.steps_together:
            training = replace(training, batch_size=job.trust.batch_size(training, rows))
        steps = training.schedule(rows) if joins.any() else Schedule(rows, 0.0, 0)
        absent = frozenset((np.flatnonzero(~joins) + 1).tolist() if size else ())
        clients.append(ClientPlan(index, size, steps, Ledger(), clip_norm, absent))
    return clients


def _with_automatic(job: Job, parts: Parts, noise: NoiseProfile, most_rate: float) -> Job:
    clip_norm = noise.clip_norm(parts.step) if CLIP_NORM in job.automatic else job.privacy.clip_norm
    lr = noise.rate(clip_norm, parts, most_rate) if RATE in job.automatic else job.training.lr
    privacy = replace(job.privacy, clip_norm=clip_norm)
    return replace(job, training=replace(job.training, lr=lr), privacy=privacy)


def _with_ledgers(job: Job, sizes: Sizes, clients: list[ClientPlan]) -> list[ClientPlan]:
    @cache
    def assembled(epsilon: float) -> Assembly:
        return assemble(replace(job, privacy=replace(job.privacy, epsilon=epsilon)))

    @cache
    def calibrated(steps: Schedule, epsilon: float, rounds: int) -> Sequence[Entry]:
        return _calibrate(job, assembled(epsilon), steps, sizes.classes, rounds)

    in_one_sum = job.mechanism.sums_clients and (
        job.trust.shares_noise or job.mechanism.unit == "client"
    )
    count = sum(client.members for client in clients if client.size)
    sharing = job.trust.sharing(count) if in_one_sum else Sharing()

    # Noisy fine-tuning takes further rounds of the same steps, which count with the last round.
    finetuning = assembled(job.privacy.epsilon).parts.finetuning
    more = finetuning.rounds if finetuning and finetuning.noise else 0

    def ledger(client: ClientPlan) -> Ledger:
        about: Any = {"client": client.index, "unit": assembled(job.privacy.epsilon).unit}
        about["sharing"] = sharing
        if not client.plain_steps.steps:
            return Ledger((replace(Entry.unused(), **about),))
        own = [n for n in range(1, job.rounds + 1) if client.joins(n)]
        own = own + [job.rounds] * more if client.absent or more else []
        epsilon = sizes.budgets.get(client.index, job.privacy.epsilon)
        entries = calibrated(client.plain_steps, epsilon, len(own) or job.rounds)
        return Ledger(tuple(replace(e, rounds=e.rounds or tuple(own), **about) for e in entries))

    return [replace(client, ledger=ledger(client)) for client in clients]


def _calibrate(
    job: Job, assembly: Assembly, steps: Schedule, classes: int, rounds: int
) -> Sequence[Entry]:
    """One client's entries: each within its share of the budget or, where that can be, jointly."""
    view = replace(assembly.view, rounds=rounds)
    share = assembly.statistics_share + assembly.calibration_share
    steps = replace(steps, clip_norm=_clip_norm(job, assembly))
    training = job.mechanism.cost(view, steps, classes).calibrate(view.budget, rounds)
    if (
        training.sample_rate < 1
        and assembly.noise_is_in_postprocessors
        and assembly.unit != "client"
    ):
        raise FlDpError(
            f"{type(job.mechanism).__name__}.cost claims a sample of the rows, but its noise is "
            "added to models that were trained on all of them. Return Gaussian()."
        )
    if not (share and assembly.private):
        return [training]
    privacy = view.privacy
    if "noise_multiplier" in assembly.reads:  # the budget is what σ makes it
        privacy = replace(privacy, epsilon=max(training.epsilon, 1e-3) / (1 - share))
    counts = {"statistics": rounds, recalibration.KEY: 1}  # of their releases
    shares = {
        "statistics": assembly.statistics_share,
        recalibration.KEY: assembly.calibration_share,
    }
    shares = {purpose: own for purpose, own in shares.items() if own}
    others = {k: Gaussian().calibrate(privacy.share(own), counts[k]) for k, own in shares.items()}
    if privacy.composes_jointly and training.is_gaussian:
        from fl_dp.accounting.calibration import gaussian_rounds, joint_entries

        releases = training.sample_rate, training.steps_in_a_round, rounds
        if joint := joint_entries(privacy, share, *releases):
            training = replace(joint[0], details=training.details, covers=tuple(shares))
            for purpose, own in shares.items():  # they divide the precision by their shares
                sigma = joint[1].noise_multiplier * math.sqrt(
                    share / own * counts[purpose] / rounds
                )
                others[purpose] = gaussian_rounds(sigma, privacy.delta, counts[purpose])
    if last := others.get(recalibration.KEY):
        others[recalibration.KEY] = replace(last, rounds=(job.rounds,))
    return training, *(replace(entry, purpose=purpose) for purpose, entry in others.items())


def _thresholds(job: Job, assembly: Assembly, clients: Sequence[ClientPlan]) -> Entry:
    """One release of the validation rows, at the least ε of any client, since a validation row
    may belong to any of them. Each round makes one, and only the last leaves with the model."""
    from fl_dp.accounting import gaussian

    privacy = job.privacy
    budgets = [client.ledger.epsilon() for client in clients if client.plain_steps.steps]
    if "epsilon" in assembly.reads:
        budgets += [privacy.epsilon, *privacy.budgets.values()]
    epsilon = max(min(budgets), 1e-9)
    sigma = gaussian.multiplier(epsilon, privacy.delta)
    entry = Entry(1.0, 1, sigma, privacy.delta, "gaussian", (epsilon,), rounds=(job.rounds,))
    return replace(entry, purpose="thresholds", rows="validation", unit=assembly.unit)
