"""The loader that a run's `MLmodel` file names. Stored models depend on this module's name."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.errors import FlDpError, require
from fl_dp.predictor import Predictor, Rows, load_model
from fl_dp.tracking.mlmodel import CHECK, STORED_CODE
from fl_dp.tracking.origin import CODE

_METHODS = "predict", "predict_proba", "predict_risk"
_HOW_TO_ASK = (
    f'If you trust the run, load it with model_config={{"{STORED_CODE}": True}}, or serve it with '
    f"SERVING_MODEL_CONFIG='{{\"{STORED_CODE}\": true}}'."
)


@dataclass(frozen=True)
class Served:
    """A predictor behind the one method that MLflow calls."""

    predictor: Predictor

    def get_raw_model(self) -> Predictor:
        """Return the predictor itself, as MLflow's method of this name does."""
        return self.predictor

    def predict(
        self, rows: Rows, params: Mapping[str, Any] | None = None
    ) -> np.ndarray | pd.DataFrame:
        """Apply the predictor's method that `params` names. Probabilities come by class."""
        if isinstance(rows, str | os.PathLike):  # a request must not make a server open its files
            raise FlDpError("Give the rows themselves, as a DataFrame.")
        params = params or {}
        method = params.get("method", "predict")
        require(method in _METHODS, "method", method, f"choose from {', '.join(_METHODS)}.")
        if method == "predict":
            return self.predictor.predict(rows, params.get("seed"))
        if method == "predict_risk":
            return self.predictor.predict_risk(rows)
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(self.predictor.predict_proba(rows), index, list(self.predictor.classes))


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> Served:
    """Load a `model` folder for MLflow. Its modules and its pickle run only if they are asked for.

    Otherwise a user's class must be one that this Python can already import.
    """
    folder, config = Path(path), model_config or {}
    check = config.get(CHECK) is not False
    if config.get(STORED_CODE) is True:
        if (folder / CODE).is_dir():
            sys.path.insert(0, str(folder / CODE))
        return Served(load_model(folder, check=check))
    if (folder / "module.pkl").exists():
        raise FlDpError(f"This model is a pickle, and loading one runs its code. {_HOW_TO_ASK}")
    try:
        return Served(load_model(folder, check=check))
    except FlDpError as error:
        if not (folder / CODE).is_dir():
            raise
        raise FlDpError(
            f"{error}\nThe model's code is in {folder / CODE}. {_HOW_TO_ASK}"
        ) from error
