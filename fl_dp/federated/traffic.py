"""What would cross the network, if the clients of a plan were on machines of their own.

Every number takes four bytes, masked or not. Headers and the agreement of keys are not counted.
"""

from collections.abc import Sequence

import numpy as np

from fl_dp.federated import recalibration
from fl_dp.federated.plan import Plan

_BYTES = 4


def traffic(plan: Plan, rounds: int, query: int, answers: Sequence[int]) -> dict[str, float]:
    """The totals after so many rounds. `query` is the count of numbers in a client's answer to the
    algorithm's query, and `answers` has that for each controller."""
    job, weights, exchanges, numbers = plan.job, plan.weights, 0, 0.0
    if job.algorithm.communicates:
        models = 1 + job.algorithm.aggregates + bool(plan.parts.drift)  # up, and down
        turns = float(np.sum(plan.attending[:rounds]))  # of a client in a round
        if job.mechanism.unit == "client" and job.trust.trusts_server:
            turns *= plan.with_rows[0].ledger.training.sample_rate  # the true count is secret
        sums = plan.clients[0].schedule.steps if plan.assembly.steps_together else 1
        exchanges = rounds * (sums + bool(answers))
        numbers = turns * (sums * models * weights + query)
        numbers += turns * (weights + sum(answers)) * bool(answers)
    if rounds == job.rounds and plan.assembly.calibration_share:
        exchanges += recalibration.STEPS
        each = weights + recalibration.STEPS * recalibration.numbers_in_a_step(plan.outputs)
        numbers += np.count_nonzero(plan.sizes) * each
    return {"communication/exchanges": exchanges, "communication/bytes": _BYTES * numbers}
