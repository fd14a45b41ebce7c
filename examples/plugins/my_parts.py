"""A dataset, a mechanism and an algorithm, from outside the package."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

from fl_dp.extend import DpSgd, Engine, FedAvg, Federation, Lane, Source


@dataclass(frozen=True, kw_only=True)
class Tumours(Source):
    """Breast Cancer Wisconsin (Wolberg, Mangasarian, Street and Street), from scikit-learn."""

    def read(self) -> pd.DataFrame:
        return load_breast_cancer(as_frame=True).frame


@dataclass(frozen=True)
class Rounded(DpSgd):
    """DP-SGD whose clients send rounded weights. Rounding follows the noise, so ε stands."""

    decimals: int

    def release(self, federation: Federation, lane: Lane, weights: np.ndarray) -> np.ndarray:
        return weights.round(self.decimals)


@dataclass(frozen=True)
class RootWeighted(FedAvg):
    """Clients count by the square root of their size, which is public."""

    def shares(self, federation: Federation, engine: Engine) -> np.ndarray:
        return np.sqrt(federation.sizes)
