"""The `training` settings."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from fl_dp.accounting.schedule import Schedule
from fl_dp.engines.augmentation import Augment, Augmentation
from fl_dp.engines.lane import ClientStep
from fl_dp.errors import require


def require_count(setting: str, value: int, most: int) -> None:
    """Refuse a setting that is not between 1 and `most`."""
    require(1 <= value <= most, setting, value, f"give a whole number from 1 to {most:,}.")


@dataclass(frozen=True)
class Training:
    """How each client trains within a round, and how many rounds are averaged."""

    lr: float
    batch_size: int
    local_epochs: int
    l2: float
    class_weights: tuple[float, ...] | None = None
    average: float = field(default=0.0, metadata={"neutral": True})
    optimizer: Literal["sgd", "adam"] = field(default="sgd", metadata={"neutral": True})
    momentum: float = field(default=0.0, metadata={"neutral": True})
    local_steps: int | None = field(default=None, metadata={"neutral": True})  # in place of epochs
    # Whether the steps in an epoch are rounded down, and not up.
    drop_last: bool = field(default=False, metadata={"neutral": True})
    schedule: Literal["constant", "linear", "cosine"] = field(
        default="constant", metadata={"neutral": True}
    )
    warmup: float = field(default=0.0, metadata={"neutral": True})  # a share of the run's steps
    augment: Augment | None = field(default=None, metadata={"neutral": True})
    augmentations: int = field(default=1, metadata={"neutral": True})  # the copies of each row

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, "training.lr", self.lr, "give a positive number, or auto.")
        require_count("training.batch_size", self.batch_size, 10**9)
        require_count("training.local_epochs", self.local_epochs, 100_000)
        if (steps := self.local_steps) is not None:
            require_count("training.local_steps", steps, 10**7)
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
        advice = "give the share of the run's steps in which the rate rises, from 0 to below 1."
        require(0 <= self.warmup < 1, "training.warmup", self.warmup, advice)
        require_count("training.augmentations", self.augmentations, 256)
        advice = "without training.augment the copies would be equal; set that too."
        copies = self.augmentations
        require(self.augment or copies == 1, "training.augmentations", copies, advice)

    @property
    def is_scheduled(self) -> bool:
        """Whether the rate changes from round to round."""
        return self.schedule != "constant" or self.warmup > 0

    def lr_factor(self, round: int, rounds: int) -> float:
        """What the rate is multiplied by in one of so many rounds, counted from 1.

        A round's steps have one rate. It is the mean of the schedule's curve over their share of
        the run, so the rates add up to those of a schedule that changes at every step.
        """
        if not self.is_scheduled:
            return 1.0
        return rounds * (self._area(round / rounds) - self._area((round - 1) / rounds))

    def _area(self, progress: float) -> float:
        """The area under the schedule's curve, from the start to this share of the run."""
        if progress < self.warmup:
            return progress**2 / (2 * self.warmup)
        decayed = (progress - self.warmup) / (1 - self.warmup)
        areas = {
            "constant": decayed,
            "linear": decayed - decayed**2 / 2,
            "cosine": (decayed + math.sin(math.pi * decayed) / math.pi) / 2,
        }
        return self.warmup / 2 + (1 - self.warmup) * areas[self.schedule]

    def scheduled(self, step: ClientStep, round: int, rounds: int) -> ClientStep:
        """The step with the rate that it has in one of so many rounds."""
        return replace(step, lr=step.lr * self.lr_factor(round, rounds))

    def steps_of(self, rows: int, clip_norm: float = math.inf) -> Schedule:
        """The local steps that a client with so many rows takes in a round."""
        schedule = Schedule.of(rows, self.batch_size, self.local_epochs, clip_norm)
        if rows and self.drop_last:
            schedule = replace(schedule, steps=self.local_epochs * max(rows // self.batch_size, 1))
        return replace(schedule, steps=self.local_steps) if rows and self.local_steps else schedule

    @property
    def step(self) -> ClientStep:
        """The optimiser's part of a local step, with the largest class weight scaled to 1."""
        weights = self.class_weights
        relative = tuple(weight / max(weights) for weight in weights) if weights else None
        return ClientStep(
            self.lr,
            self.l2,
            class_weights=relative,
            momentum=self.momentum,
            adam=self.optimizer == "adam",
            augmentation=Augmentation(self.augment, self.augmentations) if self.augment else None,
        )
