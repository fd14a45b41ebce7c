"""Each client's schedule and ledger, which are built from each other."""

from dataclasses import replace
from functools import cache

import numpy as np

from fl_dp.accounting.ledger import Charge, Ledger
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Dataset
from fl_dp.federated.context import Client
from fl_dp.federated.job import Job
from fl_dp.streams import Streams


def attendance(job: Job, sizes: list[int], streams: Streams) -> np.ndarray:
    """(clients, rounds): who joins when. Each round takes those who have joined least so far, so
    that no client's budget is spread over more rounds than it must be.

    It is drawn before training and taken to be public, so no amplification is claimed for it.
    """
    joined, holders = np.zeros((len(sizes), job.rounds), bool), np.flatnonzero(sizes)
    if job.algorithm.participation == 1:
        joined[holders] = True
        return joined
    count, turns = max(round(job.algorithm.participation * len(holders)), 1), np.zeros(len(holders))
    generator = streams.generator("attendance")
    for number in range(job.rounds):
        chosen = np.argsort(turns + generator.random(len(holders)))[:count]
        joined[holders[chosen], number], turns[chosen] = True, turns[chosen] + 1
    return joined


def plan_clients(
    job: Job, data: Dataset, rows: list[np.ndarray], sizes: list[int], joined: np.ndarray
) -> list[Client]:
    """`rows` includes an audit's, and `sizes` does not."""

    @cache
    def plan(count: int, epsilon: float, rounds: int) -> tuple[Schedule, Ledger]:
        if not (count and rounds):
            return Schedule(count, 0.0, 0), Ledger(Charge.unused(job.rounds))
        own = job if epsilon == job.privacy.epsilon else job.at(epsilon)
        own = own if rounds == job.rounds else replace(own, rounds=rounds)
        return _plan(own, count, len(data.classes))

    budgets, clients = job.budgets_by_client(data), []
    for index, (own, size, joins) in enumerate(zip(rows, sizes, joined, strict=True)):
        planned = plan(len(own), budgets.get(index, job.privacy.epsilon), int(joins.sum()))
        absent = frozenset((np.flatnonzero(~joins) + 1).tolist() if size else ())
        clients.append(Client(index, own, size, *planned, absent))
    return clients


def _plan(job: Job, rows: int, classes: int) -> tuple[Schedule, Ledger]:
    """Each kind of release within its share of the budget; or, where that can be, all jointly."""
    schedule, charge = job.mechanism.plan(job, rows, classes)
    if job.query_share and "noise_multiplier" in job.reads:  # the budget is what σ makes it
        job = job.at(max(charge.spent[-1], 1e-3) / (1 - job.query_share))
    apart = schedule, Ledger(charge, job.algorithm.statistics(job))
    if not (job.composes_jointly and charge.is_gaussian):
        return apart
    from fl_dp.accounting.calibration import joint_ledger

    releases = charge.sample_rate, charge.steps // job.rounds, job.rounds
    if not (joint := joint_ledger(job.privacy, job.query_share, *releases)):
        return apart
    if schedule.noise_multiplier:
        schedule = replace(schedule, noise_multiplier=joint.training.noise_multiplier)
    return schedule, replace(joint, training=replace(joint.training, details=charge.details))
