"""`training.average`: the model is the mean of the last rounds' (Polyak and Juditsky 1992).

Noise that differs between rounds cancels in part. The global models have all been released, so
this costs no privacy. Clients still start from the latest one, so training is unchanged.
"""

import math
from dataclasses import dataclass

import numpy as np

from fl_dp.arrays import Array
from fl_dp.federated.parts import ServerOptimizer
from fl_dp.federated.round import Memory, Round

_MEAN = "mean of the last rounds"


@dataclass(frozen=True)
class Averaging(ServerOptimizer):
    """Another server optimiser, whose model is replaced by the mean of its last rounds' models."""

    inner: ServerOptimizer
    first: int  # the first round that is averaged

    @classmethod
    def of(cls, inner: ServerOptimizer, share: float, rounds: int) -> ServerOptimizer:
        """An optimiser that averages this share of the rounds; `inner`, if that is one round."""
        count = math.ceil(round(share * rounds, 9))
        return cls(inner, rounds - count + 1) if count > 1 else inner

    def init(self, weights: np.ndarray) -> Memory:
        """The inner optimiser's memory, and the running mean."""
        return self.inner.init(weights) | {_MEAN: np.zeros(len(weights))}

    def update(
        self, weights: Array, update: Array, round: Round, memory: Memory
    ) -> tuple[Array, Memory]:
        """The inner optimiser's step, after which its model joins the running mean."""
        mean = memory[_MEAN]
        weights, memory = self.inner.update(weights, update, round, memory)
        if round.number >= self.first:
            model = self.inner.model(weights, round.number, memory)
            mean = mean + (model - mean) / (round.number - self.first + 1)
        return weights, memory | {_MEAN: mean}

    def model(self, weights: Array, rounds_done: int, memory: Memory) -> Array:
        """The mean so far, or the inner optimiser's model before averaging has begun."""
        begun = rounds_done >= self.first
        return memory[_MEAN] if begun else self.inner.model(weights, rounds_done, memory)
