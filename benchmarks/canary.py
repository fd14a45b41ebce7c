"""What the canary audit finds on Census, in honest runs and in one with a tenth of its noise.

python -m benchmarks.canary
"""

from dataclasses import dataclass, replace

from benchmarks.workloads import WORKLOADS
from fl_dp.accounting.ledger import Charge
from fl_dp.audits.canary import Canary
from fl_dp.engines.schedule import Schedule
from fl_dp.engines.select import Placement, make_engine
from fl_dp.federated import rounds
from fl_dp.federated.job import Job
from fl_dp.federated.run import Run
from fl_dp.methods.dpsgd import DpSgd


@dataclass(frozen=True)
class Faulty(DpSgd):
    def plan(self, job: Job, rows: int, classes: int) -> tuple[Schedule, Charge]:
        schedule, charge = super().plan(job, rows, classes)
        return replace(schedule, noise_multiplier=schedule.noise_multiplier / 10), charge


def main() -> None:
    data = WORKLOADS[0].data()
    strict, _, loose = (replace(j, audit=Canary(4000), rounds=5) for j in WORKLOADS[0].jobs("cpu"))
    cases = {"ε = 1": strict, "ε = 100": loose, "faulty ε = 1": replace(strict, mechanism=Faulty())}
    for name, job in cases.items():
        bounds = []
        for seed in range(5):
            run = Run(replace(job, seed=seed), data)
            list(
                rounds.train(
                    [run], make_engine(Placement("lanes", "cpu"), run.data, run.architecture)
                )
            )
            bounds.append(run.state.history[-1]["audit/epsilon_lower"])
        print(f"{name}: {', '.join(f'{bound:.2f}' for bound in bounds)}")


if __name__ == "__main__":
    main()
