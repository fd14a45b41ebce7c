"""Validation rows, on which thresholds and settings are chosen. Held-out rows only score."""

from dataclasses import dataclass, field, replace

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.errors import require


@dataclass(frozen=True)
class Validation:
    validation_fraction: float = field(default=0.0, metadata={"neutral": True})

    def __post_init__(self) -> None:
        fraction, advice = self.validation_fraction, "give at least 0, and below 1."
        require(0 <= fraction < 1, "dataset.validation_fraction", fraction, advice)

    def set_aside(self, data: Dataset, split_seed: int) -> Dataset:
        """Move that share of each class's training rows to the server. No held-out row changes."""
        if not self.validation_fraction:
            return data
        train, generator = data.train, np.random.default_rng([split_seed, 1])
        taken = np.zeros(len(train), bool)
        for label in range(len(data.classes)):
            # A group that no held-out row has is not scored.
            rows = generator.permutation(
                np.flatnonzero((train.labels == label) & (train.groups >= 0))
            )
            taken[rows[: min(round(self.validation_fraction * len(rows)), len(rows) - 1)]] = True
        advice = f"that is none of the {len(train):,} training rows; raise it."
        require(taken.any(), "dataset.validation_fraction", self.validation_fraction, advice)
        return replace(
            data,
            train=train[~taken],
            test=Split.joined(data.test, train[taken]),
            validation_rows=int(taken.sum()),
            cells=data.cells[~taken] if len(data.cells) else data.cells,
        )
