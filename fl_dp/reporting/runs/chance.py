"""How far each held-out row moves the metrics of risks, quantities and times."""

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.influence import concordance_influence, error_influences, risk_influences
from fl_dp.evaluation.times import at, risk_name, status_at
from fl_dp.tracking.runs import StoredRun

_BY_GROUP = {"calibration/mean_error": "calibration/mean_error"} | {
    name: f"fairness/{name}" for name in ("mse", "mae", "c_index")
}


def horizons_of(run: StoredRun) -> list[float]:
    named = (key.removeprefix("brier/at_") for key in run.metrics if key.startswith("brier/at_"))
    return sorted(map(float, named))


def influences(run: StoredRun, table: pd.DataFrame) -> dict[str, np.ndarray]:
    """From the run's predictions.parquet. Those of classes and rankings are `Bootstrap`'s."""
    found = of_rows(run, table)
    for group, rows in table.groupby("group").indices.items() if found else ():
        for name, own in of_rows(run, table.iloc[rows]).items():
            if name in _BY_GROUP:
                found[f"{_BY_GROUP[name]}/{group}"] = np.bincount(rows, own, len(table))
    return found


def of_rows(run: StoredRun, table: pd.DataFrame) -> dict[str, np.ndarray]:
    event = table["label"].to_numpy() == POSITIVE
    if "target" in table:
        return error_influences(*table[["prediction", "target"]].to_numpy(float).T)
    if "calibration/mean_error" not in run.metrics:
        return {}
    if "time" not in table:
        return risk_influences(table["score"].to_numpy(), event, np.ones(len(table)))
    time = table["time"].to_numpy()
    found = {"c_index": concordance_influence(time, event, table["score"].to_numpy())}
    for horizon in horizons_of(run):
        status = status_at(time, event, np.float32(horizon))
        own = risk_influences(table[risk_name(horizon)].to_numpy(), *status)
        found |= {at(name, horizon): moves for name, moves in own.items()} | own
    return found
