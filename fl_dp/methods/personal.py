"""Algorithms that leave each client with a model of its own."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.errors import require
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Finetuning, Parts, WeightedMean
from fl_dp.federated.round import Memory, Round
from fl_dp.federated.training import require_count
from fl_dp.methods.local import Local

_STRENGTH_WITHOUT_NOISE = 1.0


@dataclass(frozen=True)
class MrMtl(Local):
    """Mean-regularised multi-task learning (Liu, Hu, Wu and Smith 2022).

    Each step adds λ times the distance from the clients' mean model. That mean follows from models
    that have been released, and the pull is added after clipping and noising, so it is free.
    """

    strength: float | Literal["auto"]  # λ; the plan turns `auto` into a number

    communicates: ClassVar[bool] = True

    def __post_init__(self) -> None:
        valid = self.strength == "auto" or 0 <= self.strength < math.inf
        advice = "give zero, a positive number, or auto."
        require(valid, "algorithm.strength", self.strength, advice)

    @property
    def _strength(self) -> float:
        return _STRENGTH_WITHOUT_NOISE if self.strength == "auto" else self.strength

    def for_noise(self, step_noise: float, clients: int) -> "MrMtl":
        """Raise an automatic strength with a client's noise, and with how much a mean removes.

        Liu et al. show that the best λ rises with the noise. This rule's form was chosen on the
        validation rows of School and Heart Disease.
        """
        if self.strength != "auto":
            return self
        for_noise = float(step_noise) * math.sqrt(clients)
        return replace(self, strength=_STRENGTH_WITHOUT_NOISE + for_noise)

    def configure(self, parts: Parts) -> Parts:
        """Add the pull to the local steps, as a proximal term and a drift."""
        step = replace(parts.step, proximal=self._strength)
        return replace(parts, aggregator=self, step=step, drift=self._pull)

    def _pull(self, round: Round, memory: Memory) -> Array:
        """Return the drift that moves the engine's pull from a client's own start to the mean."""
        if (models := round.weights).ndim == 1:
            return None
        return self._strength * (models - self.shared(models, round.sizes[round.participants]))

    def metrics(self, memory: Memory) -> dict[str, float]:
        """Log the strength that was used."""
        return {"training/strength": self._strength}

    def shared(self, models: Array, sizes: np.ndarray) -> Array:
        """Return the weighted mean of the clients' models."""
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
        """Add the rounds of fine-tuning."""
        return replace(parts, finetuning=Finetuning(self.rounds, self.lr, self.noise))
