"""How far a model's risks are from a pooled logistic fit's, for each level of each category.

    python -m benchmarks.levels FILE TARGET SETTINGS...

FILE is a CSV file whose TARGET is 0 or 1. A logistic fit's mean risk over a level's training rows
is the share of them with the outcome, so that share stands for the fit. For each ε, this prints the
held-out AUC and the levels with the largest error, among those with a hundred rows in the file.
"""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

import fl_dp

_FEWEST_ROWS, _SHOWN = 100, 3


def errors_by_level(table: pd.DataFrame, target: str, run: Any, folder: Path) -> pd.Series:
    """Return the mean risk less the share with the outcome, over each level's training rows."""
    (predictions,) = folder.glob(f"**/{run['run_id']}/artifacts/predictions.parquet")
    training = table.drop(index=pd.read_parquet(predictions)["row"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the levels that a release has merged
        residuals = fl_dp.load_model(run).predict_proba(training)[:, 1] - training[target]
    errors = {}
    for column in table.select_dtypes(exclude="number"):
        for level, rows in table[column].value_counts().items():
            if rows >= _FEWEST_ROWS:
                errors[f"{column}={level}"] = residuals[training[column] == level].mean()
    return pd.Series(errors)


def main() -> None:
    file, target, *settings = sys.argv[1:]
    table = pd.read_csv(file)
    with tempfile.TemporaryDirectory() as folder:
        about = {"dataset": "table", "dataset.path": file, "dataset.target": target}
        store = {"tracking.uri": f"sqlite:///{folder}/mlflow.db", "forecast": False}
        for epsilon, runs in fl_dp.sweep(about, store, *settings, n_jobs=1).groupby("epsilon"):
            by_run = [errors_by_level(table, target, r, Path(folder)) for _, r in runs.iterrows()]
            errors = pd.DataFrame(by_run)
            means = pd.DataFrame({"error": errors.mean(), "absolute error": errors.abs().mean()})
            print(f"\nε = {epsilon:g}: an AUC of {runs['roc_auc'].mean():.4f}, in {len(runs)} runs")
            print(f"The worst level of a run is off by {errors.abs().max(axis=1).mean():.3f}.")
            print(means.nlargest(_SHOWN, "absolute error").to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
