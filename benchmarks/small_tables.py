"""What a small table loses in AUC when its whole schema is estimated under DP, as in a release.

    python -m benchmarks.small_tables FILE TARGET ROWS [SETTINGS]

It draws five samples of so many rows from a table with two classes. Each is trained with three
seeds, at ε = 1 with four clients, and every model is scored on the rows outside its sample.
"""

import io
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout

import pandas as pd
from sklearn.metrics import roc_auc_score

import fl_dp
from benchmarks.sweeps import new_folder

_STUDY = "epsilon=1 nodes=4 dataset.split=coins forecast=false seed=range(3)"
_AXES = "trust=local,secure_sum", "dataset.schema=held_out,private"
_SAMPLES, _MOST_SCORED = 5, 8000


def scores_of(table: pd.DataFrame, target: str, rows: int, settings: list[str]) -> pd.DataFrame:
    """Train on the table's first rows, and return each run's settings with its AUC on the rest."""
    sample, rest = table[:rows], table[rows:][:_MOST_SCORED]
    with new_folder(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        study = *_STUDY.split(), *_AXES, f"dataset.target={target}", *settings
        runs = fl_dp.sweep(*study, data=sample, n_jobs=1)
        risks = [fl_dp.load_model(run, check=False).predict_proba(rest) for run in runs["run_id"]]
    return runs.assign(auc=[roc_auc_score(rest[target], risk[:, 1]) for risk in risks])


def main(file: str, target: str, rows: int, settings: list[str]) -> None:
    """Print the mean AUC for each trust, with a free schema and with an estimated one."""
    warnings.simplefilter("ignore")
    table = pd.read_csv(file, low_memory=False).dropna(subset=target)
    shuffled = (table.sample(frac=1, random_state=seed) for seed in range(_SAMPLES))
    runs = pd.concat([scores_of(order, target, rows, settings) for order in shuffled])
    means = runs.pivot_table("auc", "trust", "dataset.schema")
    print(means.assign(loss=means["held_out"] - means["private"]).round(4))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4:])
