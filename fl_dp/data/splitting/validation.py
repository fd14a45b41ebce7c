"""Validation rows, on which thresholds and settings are chosen. Held-out rows only score."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.splitting.held_out import by_client
from fl_dp.data.splitting.people import units_of
from fl_dp.errors import require


@dataclass(frozen=True)
class Validation:
    """The setting that says how many of the training rows are set aside for validation."""

    validation_fraction: float = field(default=0.0, metadata={"neutral": True})

    def __post_init__(self) -> None:
        fraction, advice = self.validation_fraction, "give at least 0, and below 1."
        require(0 <= fraction < 1, "dataset.validation_fraction", fraction, advice)

    def set_aside(self, data: Dataset, split_seed: int) -> Dataset:
        """Move that share of each class's training rows, or of the clients, to the server."""
        if not self.validation_fraction:
            return data
        train, seed = data.train, [split_seed, 1]
        scored = train.groups >= 0  # a row whose group no held-out row has cannot be scored
        taken = leaving = np.zeros(len(train), bool)
        if data.coins is not None:
            leaving = data.coins < self.validation_fraction
            taken = leaving if train.blank is None else leaving & ~train.blank
        elif data.kept_whole or data.person:
            units = units_of(data.cells, data.kept_whole, data.person)
            leaving = by_client(units, self.validation_fraction, seed) < 0
            taken = leaving & scored
        else:
            generator = np.random.default_rng(seed)
            for label in range(len(data.classes)):
                rows = generator.permutation(np.flatnonzero((train.labels == label) & scored))
                count = min(round(self.validation_fraction * len(rows)), len(rows) - 1)
                taken[rows[:count]] = True
        advice = f"that is none of the {len(train):,} training rows; raise it."
        require(taken.any(), "dataset.validation_fraction", self.validation_fraction, advice)
        if data.folds is not None:  # a row on which something is chosen is not scored
            assert data.held_out_rows is not None
            kept = ~(leaving := leaving | taken)
            data = replace(
                data,
                folds=data.folds[kept],
                test=data.test[kept],
                held_out_cells=data.held_out_cells[kept],
                held_out_rows=data.held_out_rows[kept],
            )
        return replace(
            data,
            validation_cells=data.cells[taken] if len(data.cells) else data.cells,
            coins=None if data.coins is None else data.coins[~leaving],
            validation_firsts=~pd.Series(data.people[taken]).duplicated().to_numpy()
            if data.person
            else None,
            train=train[~leaving],
            test=Split.joined(data.test, train[taken]),
            validation_rows=int(taken.sum()),
            cells=data.cells[~leaving] if len(data.cells) else data.cells,
        )
