"""Algorithms that leave each client with a model of its own."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.errors import require
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Finetuning, Parts, WeightedMean
from fl_dp.federated.round import Memory, Round
from fl_dp.federated.training import require_count
from fl_dp.methods.local import Local


@dataclass(frozen=True)
class MrMtl(Local):
    """Mean-regularised multi-task learning (Liu, Hu, Wu and Smith 2022).

    Each step adds λ times the distance from the clients' mean model. That mean follows from models
    that have been released, and the pull is added after clipping and noising, so it is free.
    """

    strength: float

    communicates: ClassVar[bool] = True

    def __post_init__(self) -> None:
        advice = "give zero or a positive number."
        require(0 <= self.strength < math.inf, "algorithm.strength", self.strength, advice)

    def configure(self, parts: Parts) -> Parts:
        """The pull is a proximal term and a drift."""
        step = replace(parts.step, proximal=self.strength)
        return replace(parts, aggregator=self, step=step, drift=self._pull)

    def _pull(self, round: Round, memory: Memory) -> Array:
        """The drift that moves the engine's pull from each client's own start to their mean."""
        if (models := round.weights).ndim == 1:
            return None
        return self.strength * (models - self.shared(models, round.sizes[round.participants]))

    def shared(self, models: Array, sizes: np.ndarray) -> Array:
        """The weighted mean of the clients' models."""
        shares = WeightedMean(self.weighting).base_shares(sizes)
        return beside(models, (shares / shares.sum()).astype(np.float32)) @ models


@dataclass(frozen=True)
class Finetune(Algorithm):
    """FedAvg, and then some rounds in which each client goes on alone."""

    rounds: int
    lr: float
    noise: bool

    def __post_init__(self) -> None:
        require_count("algorithm.rounds", self.rounds, 100_000)
        require(0 < self.lr < math.inf, "algorithm.lr", self.lr, "give a positive number.")

    def configure(self, parts: Parts) -> Parts:
        """It adds the rounds of fine-tuning."""
        return replace(parts, finetuning=Finetuning(self.rounds, self.lr, self.noise))
