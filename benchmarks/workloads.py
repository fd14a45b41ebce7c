"""The work that both engines are timed on. It needs neither Hydra nor MLflow."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.data.partitions import Dirichlet, Iid, Partition
from fl_dp.data.sources.census import Census
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.audit import Audit
from fl_dp.federated.job import Job
from fl_dp.federated.training import Training
from fl_dp.methods.dpsgd import DpSgd
from fl_dp.models.dense import Logistic, Mlp
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from fl_dp.tasks.task import Task

# As in conf/dataset/census.yaml; a test holds the two together.
CENSUS_FEATURES = (
    *("age", "wage_per_hour", "capital_gains", "capital_losses", "dividends", "employer_size"),
    *("weeks_worked", "class_of_worker", "education", "marital_status", "major_occupation"),
    *("sex", "tax_status", "race"),
)


@dataclass(frozen=True)
class Workload:
    """A grid of jobs on one dataset and model, with the speed that it should reach."""

    name: str
    shape: tuple[int, int] | None  # features and classes of synthetic rows; None for Census
    budgets: Sequence[float]
    nodes: Sequence[int]
    epochs: int
    targets: dict[str, float]  # times Opacus, by device
    partitions: Sequence[Partition] = (Iid(),)
    seeds: int = 1
    module: str = ""  # a user's, by its name in benchmarks/networks.py; or "cnn"
    task: Task = field(default_factory=Classification)
    image: tuple[int, ...] = ()  # the shape of a row, if it is one
    rows: int = 10_000  # synthetic ones, for training and held out alike

    def model(self) -> Any:
        """Return the settings of the jobs' model."""
        if not self.module:
            return Mlp((64, 32)) if self.shape is None else Logistic()
        from benchmarks import networks
        from fl_dp.models.cnn import Cnn
        from fl_dp.models.custom import Custom

        if self.module == "cnn":
            return Custom(Cnn, {"activation": "relu"})
        return Custom(getattr(networks, self.module), {})

    def data(self) -> Dataset:
        """Load Census, or make synthetic rows of the workload's shape."""
        if self.shape is None:
            return Census(target="income", protected="race", features=CENSUS_FEATURES).load()
        generator, classes = np.random.default_rng(0), self.shape[1]
        truth = generator.normal(size=self.shape)

        def split() -> Split:
            features = generator.normal(size=(self.rows, len(truth))).astype(np.float32)
            scores, values = features @ truth, None
            if not isinstance(self.task, Classification):  # a time, and whether it is an event's
                read = np.column_stack([np.exp(scores[:, 0] / 8), scores.argmax(axis=1)])
                values = self.task.encode(read).astype(np.float32)
            return Split(features, scores.argmax(axis=1), np.zeros(self.rows, int), values)

        images = Block(self.image, 0.0, 1.0) if self.image else None
        names = tuple(map(str, range(classes)))
        return Dataset(split(), split(), names, encoding=Encoding(block=images))

    def jobs(self, device: str) -> list[Job]:
        """Return a job for each seed, partition, number of clients and budget."""
        step = (0.5, 256) if self.shape is None or self.module else (0.01, 20)
        return [
            Job(
                partition=partition,
                mechanism=DpSgd(),
                model=self.model(),
                algorithm=Algorithm("size"),
                audit=Audit(),
                training=Training(*step, self.epochs, 1e-4),
                privacy=Privacy(epsilon, 1e-5, 4.0, "rdp", "tight"),
                nodes=nodes,
                rounds=20,
                task=self.task,
                seed=seed,
                device="cuda" if device == "cuda" else "cpu",
            )
            for seed, partition, nodes, epsilon in product(
                range(self.seeds), self.partitions, self.nodes, self.budgets
            )
        ]


_FOUR, _SIX = (0.1, 1, 10, 100), (0.1, 1, 10, 100, 1e3, 1e4)
_GRID, _SKEWS = (2, 4, 8, 16, 32), tuple(map(Dirichlet, (100, 1, 0.1)))
_SURVIVAL = Survival((1.0,), (0.1, 0.3, 0.6, 1.0, 2.0, 4.0))
_CNN = Workload(
    "Small CNN, one client, one job",
    (784, 10),
    [1],
    [1],
    1,
    {"cpu": 3},
    module="cnn",
    image=(1, 28, 28),
)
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
    Workload(
        "Regression, 76 inputs, one job", (76, 2), [1], [8], 50, {"cpu": 20}, task=Regression()
    ),
    Workload("Survival, 76×6, one job", (76, 2), [1], [8], 50, {"cpu": 20}, task=_SURVIVAL),
    Workload(
        "Own plain MLP, Census, 3 budgets", None, _FOUR[1:], [15], 1, {"cpu": 20}, module="Plain"
    ),
    Workload("Own residual MLP, the same", None, _FOUR[1:], [15], 1, {"cpu": 4}, module="Residual"),
    _CNN,
    replace(
        _CNN,
        name="Own ResNet, 32×32, the same",
        shape=(3072, 10),
        module="ResNet",
        image=(3, 32, 32),
        rows=2560,
    ),
)
