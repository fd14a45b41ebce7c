"""The work that both engines are timed on. It needs neither Hydra nor MLflow."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.partitions import Dirichlet, Iid, Partition
from fl_dp.data.sources.census import Census
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.audit import Audit
from fl_dp.federated.job import Job, Training
from fl_dp.methods.dpsgd import DpSgd
from fl_dp.models.dense import Logistic, Mlp

# As in conf/dataset/census.yaml; a test holds the two together.
CENSUS_FEATURES = (
    *("age", "wage_per_hour", "capital_gains", "capital_losses", "dividends", "employer_size"),
    *("weeks_worked", "class_of_worker", "education", "marital_status", "major_occupation"),
    *("sex", "tax_status", "race"),
)


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int] | None  # features and classes of synthetic rows; None for Census
    budgets: Sequence[float]
    nodes: Sequence[int]
    epochs: int
    targets: dict[str, float]  # times Opacus, by device
    partitions: Sequence[Partition] = (Iid(),)
    seeds: int = 1

    def data(self) -> Dataset:
        if self.shape is None:
            return Census(target="income", protected="race", features=CENSUS_FEATURES).load()
        generator, classes = np.random.default_rng(0), self.shape[1]
        truth = generator.normal(size=self.shape)

        def split() -> Split:
            features = generator.normal(size=(10_000, len(truth))).astype(np.float32)
            return Split(features, (features @ truth).argmax(axis=1), np.zeros(10_000, int))

        return Dataset(split(), split(), tuple(map(str, range(classes))))

    def jobs(self, device: str) -> list[Job]:
        census = self.shape is None
        return [
            Job(
                partition=partition,
                mechanism=DpSgd(),
                model=Mlp((64, 32)) if census else Logistic(),
                algorithm=Algorithm("size"),
                audit=Audit(),
                training=Training(*(0.5, 256) if census else (0.01, 20), self.epochs, 1e-4),
                privacy=Privacy(epsilon, 1e-5, 4.0, "rdp", "tight"),
                nodes=nodes,
                rounds=20,
                seed=seed,
                device="cuda" if device == "cuda" else "cpu",
            )
            for seed, partition, nodes, epsilon in product(
                range(self.seeds), self.partitions, self.nodes, self.budgets
            )
        ]


_FOUR, _SIX = (0.1, 1, 10, 100), (0.1, 1, 10, 100, 1e3, 1e4)
_GRID, _SKEWS = (2, 4, 8, 16, 32), tuple(map(Dirichlet, (100, 1, 0.1)))
WORKLOADS = (
    Workload(
        "Census MLP, 15 clients, 3 budgets", None, _FOUR[1:], [15], 1, {"cpu": 35, "cuda": 100}
    ),
    Workload("Census MLP, 15 clients, 4 budgets", None, _FOUR, [15], 1, {"cpu": 35}),
    Workload(
        "  by 3 values of α and 5 seeds", None, _FOUR, [15], 1, {"cpu": 35, "cuda": 1000}, _SKEWS, 5
    ),
    Workload(
        "Logistic 166×6, 8 clients, one job", (166, 6), [10], [8], 200, {"cpu": 50, "cuda": 50}
    ),
    Workload(
        "  2 to 32 clients by 6 budgets", (166, 6), _SIX, _GRID, 50, {"cpu": 120, "cuda": 2000}
    ),
    Workload(
        "Logistic 600×100, the same grid", (600, 100), _SIX, _GRID, 4, {"cpu": 10, "cuda": 300}
    ),
)
