"""What the canary audit finds on Census, in honest runs and in one with a tenth of its noise.

python -m benchmarks.canary
"""

from dataclasses import dataclass, replace

from fl_dp.engines.select import make_engine

from benchmarks.workloads import WORKLOADS
from fl_dp.audits.canary import Canary
from fl_dp.extend import ClientPlan, DpSgd, Federation
from fl_dp.federated import rounds
from fl_dp.federated.job import Job


@dataclass(frozen=True)
class Faulty(DpSgd):
    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        plan = super().plan(job, rows, classes)
        too_little = plan.schedule.noise_multiplier / 10
        return replace(plan, schedule=replace(plan.schedule, noise_multiplier=too_little))


def main() -> None:
    data = WORKLOADS[0].data()
    strict, _, loose = (replace(j, audit=Canary(4000), rounds=5) for j in WORKLOADS[0].jobs("cpu"))
    cases = {"ε = 1": strict, "ε = 100": loose, "faulty ε = 1": replace(strict, mechanism=Faulty())}
    for name, job in cases.items():
        bounds = []
        for seed in range(5):
            federation = Federation(replace(job, seed=seed), data)
            list(rounds.train([federation], make_engine(federation, "cpu")))
            bounds.append(federation.state.history[-1]["audit/epsilon_lower"])
        print(f"{name}: {', '.join(f'{bound:.2f}' for bound in bounds)}")


if __name__ == "__main__":
    main()
