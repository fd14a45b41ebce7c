"""`model=trees`: boosted trees on the pooled rows without DP, as a ceiling to compare with.

They are only a reference. What stands for their weights is their scores of the server's rows, so a
run of theirs keeps predictions and no model.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fl_dp.errors import require
from fl_dp.models.interface import Inputs, shape_of
from fl_dp.models.losses import CROSS_ENTROPY, HAZARD, SQUARED_ERROR, Loss
from fl_dp.needs import Need
from fl_dp.streams import Streams

TREE_LOSSES = CROSS_ENTROPY, SQUARED_ERROR, HAZARD


@dataclass(frozen=True)
class Forest:
    shape: tuple[int, ...]
    outputs: int
    loss: Loss

    def initial(self, streams: Streams) -> np.ndarray:
        return np.zeros(1, np.float32)  # which broadcasts to the scores

    def order(self) -> np.ndarray:
        return np.zeros(1, np.int64)

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {"reference": "boosted trees"}, {}


@dataclass(frozen=True)
class Trees:
    dense: ClassVar[bool] = True  # it is built in, and takes no loss or module of the user's
    linear: ClassVar[bool] = False
    needs: ClassVar = (Need.POOLED_ROWS,)

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Any:
        require(loss in TREE_LOSSES, "model", "trees", "it needs a built-in task.")
        return Forest(shape_of(features), outputs, loss)
