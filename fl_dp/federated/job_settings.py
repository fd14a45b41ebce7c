"""The settings of one job, as plain values."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.entry import Entry
from fl_dp.data.partitions import Partition
from fl_dp.engines.select import DeviceSetting, EngineSetting
from fl_dp.errors import require
from fl_dp.evaluation.decision import Decision
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.federated.algorithm import Algorithm, Constraint
from fl_dp.federated.audit import Audit
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.training import Training, require_count
from fl_dp.federated.trust import Trust
from fl_dp.models.interface import Model
from fl_dp.needs import Need, Requirement
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task


@dataclass(frozen=True)
class JobSettings:
    """One training run's methods and settings. It holds no data."""

    partition: Partition
    mechanism: PrivacyMechanism
    model: Model
    algorithm: Algorithm
    audit: Audit
    training: Training
    privacy: Privacy
    nodes: int
    rounds: int
    seed: int | None
    local_metrics: bool = False
    device: DeviceSetting = "auto"
    engine: EngineSetting = "auto"
    task: Task = field(default_factory=Classification)
    decision: Decision = field(default_factory=Decision)
    constraint: Constraint = field(default_factory=Constraint)
    trust: Trust = field(default_factory=Trust)
    metrics: Evaluator = field(default_factory=Evaluator)
    calibration: Literal["auto", "none"] = "none"
    calibration_share: float = 0.01  # of the budget; the plan works it out
    setup_seed: int | None = None  # for the partition and the first weights, if not `seed`
    automatic: frozenset[str] = frozenset()  # the settings that are `auto`; the plan works them out
    earlier: tuple[Entry, ...] = ()  # released before training: a schema, and the tuning trials
    leak: str = ""  # how its dataset reads training rows without noise, if it does

    revision: ClassVar[int] = 1  # of what all jobs share: the round loop, engines and accountants

    def __post_init__(self) -> None:
        require_count("nodes", self.nodes, 10**6)
        require_count("rounds", self.rounds, 100_000)
        advice = "clients times rounds may be at most 100 million."
        require(self.nodes * self.rounds <= 10**8, "rounds", self.rounds, advice)
        share, advice = self.algorithm.participation, "give a share above 0 and at most 1."
        require(0 < share <= 1, "algorithm.participation", share, advice)

    def requirements(self, reads: Collection[str]) -> Iterator[Requirement]:
        """What its plain settings need, given the `privacy` settings that its parts read."""
        if self.training.class_weights is not None:
            weights = list(self.training.class_weights)
            yield Requirement("training.class_weights", weights, [Need.CLASSES])
        if self.local_metrics:
            needs = Need.EACH_MESSAGE, Need.CLASSES, Need.HELD_OUT
            yield Requirement("local_metrics", "true", needs)
        if "budgets" in reads:
            budgets = self.privacy.budgets
            yield Requirement("privacy.budgets", budgets, [Need.EACH_MESSAGE, Need.OWN_NOISE])
