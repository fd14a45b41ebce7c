"""The settings of one job, as plain values. They check themselves."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.composition import Spending
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Dataset
from fl_dp.data.partitions import Partition
from fl_dp.data.reading import cells
from fl_dp.engines.lane import ClientStep
from fl_dp.engines.select import DeviceSetting, EngineSetting, Request
from fl_dp.errors import require
from fl_dp.evaluation.decision import Decision
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.audit import Audit
from fl_dp.federated.automatic import CLIP_NORM, RATE, Descent
from fl_dp.federated.averaging import Averaging
from fl_dp.federated.combinations import check_combinations, check_shares
from fl_dp.federated.constraint import Constraint
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Controller, Parts, WeightedMean
from fl_dp.federated.queries import Statistic
from fl_dp.models.interface import Architecture, Model


def _require_count(setting: str, value: int, most: int) -> None:
    require(1 <= value <= most, setting, value, f"give a whole number from 1 to {most:,}.")


@dataclass(frozen=True)
class Training:
    lr: float
    batch_size: int
    local_epochs: int
    l2: float
    class_weights: tuple[float, ...] | None = None
    average: float = field(default=0.0, metadata={"neutral": True})
    optimizer: Literal["sgd", "adam"] = field(default="sgd", metadata={"neutral": True})
    momentum: float = field(default=0.0, metadata={"neutral": True})
    local_steps: int | None = field(default=None, metadata={"neutral": True})  # in place of epochs

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, "training.lr", self.lr, "give a positive number, or auto.")
        _require_count("training.batch_size", self.batch_size, 10**9)
        _require_count("training.local_epochs", self.local_epochs, 100_000)
        if (steps := self.local_steps) is not None:
            _require_count("training.local_steps", steps, 10**7)
        advice = "training.local_steps takes its place; set only one of them."
        require(
            not steps or self.local_epochs == 1, "training.local_epochs", self.local_epochs, advice
        )
        require(0 <= self.l2 < math.inf, "training.l2", self.l2, "give zero or a positive number.")
        weights = list(self.class_weights or ())
        positive = all(0 < weight < math.inf for weight in weights)
        require(positive, "training.class_weights", weights, "give positive numbers.")
        advice = "give the share of the last rounds to average, from 0 to 1."
        require(0 <= self.average <= 1, "training.average", self.average, advice)
        momentum = self.momentum
        require(0 <= momentum < 1, "training.momentum", momentum, "give at least 0, and below 1.")
        advice = "Adam has momentum of its own; leave this at 0."
        require(not momentum or self.optimizer == "sgd", "training.momentum", momentum, advice)

    def schedule(self, rows: int, clip_norm: float = math.inf) -> Schedule:
        schedule = Schedule.of(rows, self.batch_size, self.local_epochs, clip_norm)
        return replace(schedule, steps=self.local_steps) if rows and self.local_steps else schedule

    def weight_by_class(self, classes: int) -> np.ndarray:
        return self.step.weight_by_class(classes)

    @property
    def step(self) -> ClientStep:
        weights = self.class_weights
        relative = tuple(weight / max(weights) for weight in weights) if weights else None
        return ClientStep(self.lr, self.l2, relative, 0.0, self.momentum, self.optimizer == "adam")


@dataclass(frozen=True)
class Job:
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
    decision: Decision = field(default_factory=Decision)
    constraint: Constraint = field(default_factory=Constraint)
    metrics: Evaluator = field(default_factory=Evaluator)
    setup_seed: int | None = None  # for the partition and the first weights, if not `seed`
    tuning: Spending | None = None  # what the trials that chose this job spent
    automatic: frozenset[str] = frozenset()  # the settings that are `auto`; a run works them out
    leak: str = ""  # how its dataset reads training rows without noise, if it does

    revision: ClassVar[int] = 1  # of what all jobs share: the round loop, engines and accountants

    def __post_init__(self) -> None:
        _require_count("nodes", self.nodes, 10**6)
        _require_count("rounds", self.rounds, 100_000)
        advice = "clients times rounds may be at most 100 million."
        require(self.nodes * self.rounds <= 10**8, "rounds", self.rounds, advice)
        share, advice = self.algorithm.participation, "give a share above 0 and at most 1."
        require(0 < share <= 1, "algorithm.participation", share, advice)
        check_shares(self)
        if CLIP_NORM in self.automatic and "clip_norm" in self.reads and not self.budget.noiseless:
            advice = "it is for a row's gradient, which is not clipped here; give a number."
            require(self.mechanism.clips(self.budget.epsilon), CLIP_NORM, "auto", advice)
        self.mechanism.check(self)
        check_combinations(self)
        self.audit.check(self)

    def budgets_by_client(self, data: Dataset) -> dict[int, float]:
        """Those that have an ε of their own."""
        if "budgets" not in self.reads:
            return {}
        names = self.partition.names(data, self.nodes)
        return {
            names.index(cells.find(name, names, "privacy.budgets", "client")): epsilon
            for name, epsilon in self.privacy.budgets.items()
        }

    def at(self, epsilon: float) -> "Job":
        return replace(self, privacy=replace(self.privacy, epsilon=epsilon))

    def check(self, data: Dataset) -> None:
        """Refuse a job that does not suit the data."""
        rows, classes, weights = len(data.train), data.classes, self.training.class_weights
        require(self.nodes <= rows, "nodes", self.nodes, f"there are only {rows:,} training rows.")
        if weights is not None:
            advice = f"give one for each class, in this order: {', '.join(classes)}."
            require(len(weights) == len(classes), "training.class_weights", list(weights), advice)
        self.budgets_by_client(data)
        self.algorithm.check(data)
        self.constraint.check(data)
        self.decision.check(data)
        for controller in self.controllers:
            advice = "it learns from each round for the next; give it at least 2 rounds."
            require(self.rounds > 1, *controller.setting, advice)

    def with_automatic(self, descent: Descent) -> "Job":
        """The job with a number worked out for each of its `automatic` settings."""
        parts, clip_norm = self.parts, self.privacy.clip_norm
        clip_norm = descent.clip_norm(parts.step) if CLIP_NORM in self.automatic else clip_norm
        lr = descent.rate(clip_norm, parts) if RATE in self.automatic else self.training.lr
        privacy = replace(self.privacy, clip_norm=clip_norm)
        return replace(self, training=replace(self.training, lr=lr), privacy=privacy)

    @property
    def automatic_metrics(self) -> dict[str, float]:
        """What those of its `automatic` settings that take effect came to."""
        found = {}
        if RATE in self.automatic and not self.parts.solver:
            found["training/lr"] = self.training.lr
        if CLIP_NORM in self.automatic and self.mechanism.clips(self.budget.epsilon):
            found["training/clip_norm"] = self.privacy.clip_norm
        return found

    def require_linear(self, mechanism: str) -> None:
        advice = "it needs a convex loss; add model=logistic or model=svm."
        require(self.model.linear, "mechanism", mechanism, advice)

    @cached_property
    def unprotected(self) -> Parts:
        """The parts as the methods want them, before the mechanism has had its say."""
        plain = Parts(self.training.step, WeightedMean(self.algorithm.weighting))
        return self.constraint.configure(self.algorithm.configure(plain))

    @cached_property
    def controllers(self) -> tuple[Controller, ...]:
        return *self.unprotected.controllers, *self.mechanism.controllers(self.privacy)

    @cached_property
    def parts(self) -> Parts:
        parts = self.mechanism.protect(self.unprotected, self)
        averaging = Averaging.of(parts.server_optimizer, self.training.average, self.rounds)
        automatic = self.privacy.clipping == "automatic" and self.mechanism.clips(
            self.budget.epsilon
        )
        step = replace(parts.step, automatic_clipping=automatic)
        return replace(parts, step=step, server_optimizer=averaging, controllers=self.controllers)

    @property
    def statistics(self) -> list[Statistic]:
        return [*filter(None, [self.unprotected.query]), *self.controllers]

    @property
    def query_share(self) -> float:
        """The part of the budget that goes to all the statistics together."""
        return sum(statistic.budget_share for statistic in self.statistics)

    @cached_property
    def budget(self) -> Privacy:
        """What the mechanism may spend, once the statistics have had their share."""
        if "epsilon" not in self.mechanism.reads:
            return replace(self.privacy, epsilon=math.inf)
        return self.privacy.share(1 - self.query_share)

    @property
    def reads(self) -> frozenset[str]:
        """The `privacy` settings that some part does not ignore."""
        reads = set(self.mechanism.reads)
        if self.query_share and not self.budget.noiseless:
            reads |= {"delta", *self.algorithm.query_reads, *["accountant"] * self.composes_jointly}
        if self.budget.noiseless and not self.mechanism.clips(self.budget.epsilon):
            reads.discard("clipping")
        if "clipping" in reads and self.privacy.clipping == "adaptive":
            reads.add("clip_quantile")
        if "noise_multiplier" in reads:
            given = self.privacy.noise_multiplier and not self.budget.noiseless
            reads.remove("epsilon" if given else "noise_multiplier")
        if self.privacy.budgets and "epsilon" in reads:
            reads.add("budgets")
        return frozenset(reads)

    @property
    def follows_ledgers(self) -> bool:
        return self.mechanism.follows_ledger and self.algorithm.follows_ledger

    @property
    def composes_jointly(self) -> bool:
        """Whether training and the statistics may be calibrated together."""
        spends = self.query_share > 0 and not self.budget.noiseless
        return spends and self.privacy.composes_jointly and self.follows_ledgers

    @property
    def guarantee(self) -> str:
        if self.budget.noiseless:
            return "none"
        return "nominal" if self.leak else self.mechanism.guarantee

    @property
    def changes_rows(self) -> bool:
        plants = type(self.audit).plant is not Audit.plant
        return plants or self.parts.row_release is not None

    def request(self, architecture: Architecture) -> Request:
        sequential = self.parts.solver is not None or self.training.batch_size == 1
        mechanism, engine = self.mechanism, self.engine
        noisy_steps = mechanism.clips(self.budget.epsilon) or not mechanism.follows_ledger
        if self.seed is None and noisy_steps and not self.budget.noiseless and engine != "opacus":
            engine = "tensor"  # the fused kernels have no cryptographic generator
        request = Request.of(architecture, engine, self.device, sequential)
        if self.engine in ("lanes", "tensor"):
            advice = "it cannot follow this model's code; use engine=auto."
            require(request.cpu_engine != "opacus", "engine", self.engine, advice)
        if self.engine == "lanes":
            advice = "it runs only plain stacks of dense layers; use engine=auto."
            require(request.cpu_engine != "modules", "engine", self.engine, advice)
        return request
