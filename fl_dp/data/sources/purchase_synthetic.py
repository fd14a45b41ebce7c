"""Synthetic data of Purchase-100's shape, labelled as that was: by k-means on binary baskets."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

from fl_dp.data.sources.baskets import Baskets
from fl_dp.errors import require

_TASTES = 20  # hidden factors that make some items go together
_CLASSES = 100


@dataclass(frozen=True, kw_only=True)
class PurchaseSynthetic(Baskets):
    """Which of 100 clusters a random basket is in. The table is the same in every run."""

    synthetic: ClassVar = True
    shape: ClassVar = (20_200, 600)

    def read(self) -> pd.DataFrame:
        from sklearn.cluster import KMeans

        require(not self.path, "dataset.path", self.path, "purchase_synthetic reads no file.")
        generator, (rows, items) = np.random.default_rng(0), self.shape
        with threadpool_limits(1):  # so that rounding, and so the labels, do not depend on cores
            tastes = generator.normal(size=(rows, _TASTES))
            appeal = generator.normal(scale=0.3, size=(_TASTES, items))
            chances = expit(tastes @ appeal + generator.normal(-1.0, 1.0, items))
            baskets = generator.random((rows, items)) < chances
            labels = KMeans(_CLASSES, max_iter=30, random_state=0).fit_predict(baskets.astype("f4"))
        return self.named(pd.DataFrame(np.column_stack([labels + 1, baskets]).astype(np.uint8)))
