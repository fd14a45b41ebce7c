"""Each client's schedule and ledger, which are built from each other."""

from dataclasses import replace
from functools import cache

import numpy as np

from fl_dp.accounting.ledger import Charge, Ledger
from fl_dp.data.dataset import Dataset
from fl_dp.engines.schedule import Schedule
from fl_dp.federated.context import Client
from fl_dp.federated.job import Job


def plan_clients(job: Job, data: Dataset, rows: list[np.ndarray], sizes: list[int]) -> list[Client]:
    """`rows` includes an audit's, and `sizes` does not."""

    @cache
    def plan(count: int, epsilon: float) -> tuple[Schedule, Ledger]:
        if not count:
            return Schedule(0, 0.0, 0), Ledger(Charge.unused(job.rounds))
        own = job if epsilon == job.privacy.epsilon else job.at(epsilon)
        return _plan(own, count, len(data.classes))

    budgets = job.budgets_by_client(data)
    return [
        Client(index, own, sizes[index], *plan(len(own), budgets.get(index, job.privacy.epsilon)))
        for index, own in enumerate(rows)
    ]


def _plan(job: Job, rows: int, classes: int) -> tuple[Schedule, Ledger]:
    """Each kind of release within its share of the budget; or, where that can be, all jointly."""
    schedule, charge = job.mechanism.plan(job, rows, classes)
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
