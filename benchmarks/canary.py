"""What the canary audit finds on Census, in honest runs and with a fault put into the engine.

python -m benchmarks.canary [SEEDS]
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import pandas as pd

from benchmarks.workloads import WORKLOADS
from fl_dp.audits.canary import Canary
from fl_dp.data.dataset import Dataset
from fl_dp.engines.draws import noise_of
from fl_dp.engines.lane import Lane, StepTable
from fl_dp.engines.select import Placement, make_engine
from fl_dp.federated import rounds
from fl_dp.federated.audit import verdict_in
from fl_dp.federated.job import Job
from fl_dp.federated.run import Run
from fl_dp.federated.simulated import SimulatedClients

_DRAWS = "fl_dp.engines.tensor.draws"


def _scaled(column: str, factor: float) -> AbstractContextManager:
    honest = StepTable.of

    def faulty(*arguments: Any) -> StepTable:
        table = honest(*arguments)
        return table._replace(**{column: getattr(table, column) * factor})

    return patch.object(StepTable, "of", faulty)


def _oversampling() -> AbstractContextManager:
    """The batches are twice as large, and their sums are still divided by the planned size."""
    honest = SimulatedClients.lanes

    def faulty(*arguments: Any) -> list[Lane]:
        return [
            replace(
                lane,
                schedule=replace(lane.schedule, sample_rate=2 * lane.schedule.sample_rate),
                step=replace(lane.step, lr=2 * lane.step.lr, l2=lane.step.l2 / 2),
            )
            for lane in honest(*arguments)
        ]

    return patch.object(SimulatedClients, "lanes", faulty)


FAULTS: dict[str, Callable[[], AbstractContextManager]] = {
    "honest": nullcontext,
    "no noise": lambda: _scaled("noise_std", 0),
    "half the noise": lambda: _scaled("noise_std", 0.5),
    "reused noise": lambda: patch(f"{_DRAWS}.noise_of", lambda lane, _, n: noise_of(lane, 0, n)),
    "no clipping": lambda: _scaled("clip_norm", float("inf")),
    "twice the sampling rate": _oversampling,
}


def audited(job: Job, data: Dataset, fault: str) -> dict[str, Any]:
    """The last round's audit metrics, and the verdict."""
    run = Run(job, data)
    is_fused = not (run.parts.of_a_step.are_set or job.training.augment)
    engine = "lanes" if is_fused and fault != "reused noise" else "tensor"
    with FAULTS[fault]():
        list(rounds.train([run], make_engine(Placement(engine, "cpu"), run.data, run.architecture)))
    metrics = run.state.history[-1]
    names = "noise_ratio", "pull_ratio", "epsilon_lower"
    return {name: metrics[f"audit/{name}"] for name in names} | {"verdict": verdict_in(metrics)}


def main() -> None:
    data, seeds, found = WORKLOADS[0].data(), int(sys.argv[1]) if sys.argv[1:] else 3, []
    for job in WORKLOADS[0].jobs("cpu")[:2]:
        privacy = replace(job.privacy, accountant="pld")
        for fault in FAULTS:
            for seed in range(seeds):
                own = replace(job, audit=Canary(4000), rounds=5, seed=seed, privacy=privacy)
                found.append({"ε": privacy.epsilon, "run": fault, **audited(own, data, fault)})
    table = pd.DataFrame(found).groupby(["ε", "run"], sort=False)
    verdicts = table["verdict"].agg(lambda each: ", ".join(sorted(set(each))))
    means = table.mean(numeric_only=True).join(verdicts)
    print(means.to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
