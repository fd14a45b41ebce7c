"""A user's metric gets what ours get, in a report that cannot import the user's code."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error

import fl_dp
from fl_dp.tracking.store import Store

PARTS = """
from dataclasses import dataclass

from fl_dp.extend import Evaluator, Metric
from fl_dp.tasks.regression import Regression


class Distance(Metric):
    def value(self, rows):
        return rows.weights @ abs(rows.predictions - rows["target"]) / rows.weights.sum()


@dataclass(frozen=True)
class WithDistance(Evaluator):
    declared = (Distance("distance", "distance", "lower", by_group="fairness/distance"),)


@dataclass(frozen=True)
class Subclassed(Regression):
    pass
"""


@pytest.fixture
def sweep(small, monkeypatch):
    """Runs jobs with the parts above, which are then removed."""
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({"x": generator.uniform(-1, 1, 600)})
    rows["y"] = 5 * rows["x"] + generator.normal(size=600)
    rows["site"], rows["sex"] = (
        generator.choice(list("abc"), 600),
        generator.choice(["F", "M"], 600),
    )
    rows.to_csv("rows.csv", index=False)
    Path("distances.py").write_text(PARTS)
    for group, target in ("metrics", "WithDistance"), ("task", "Subclassed"):
        Path("conf", group).mkdir(parents=True)
        Path("conf", group, "mine.yaml").write_text(f"_target_: distances.{target}")
    settings = {"dataset": "table", "dataset.path": "rows.csv", "dataset.target": "y"}
    settings |= {"dataset.protected": "sex", "partition": "column", "partition.column": "site"}
    settings |= {"model": "logistic", "metrics": "mine", "epsilon": np.inf, "rounds": 2}

    def run(more):
        with monkeypatch.context() as patch:
            patch.syspath_prepend(Path.cwd())
            runs = fl_dp.sweep(settings, more, config_dir="conf", n_jobs=1)
        del sys.modules["distances"]
        Path("distances.py").unlink()
        return runs

    return run


def assert_same_intervals(table, ours, theirs):
    """With so few rows, the jackknife leaves out one at a time, and is exact for a mean."""
    assert (table[f"{ours} ±"] > 0).all()
    for end in ("", " low", " high"):
        np.testing.assert_allclose(table[theirs + end], table[ours + end], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("task", ["regression", "mine"])
def test_a_users_copy_of_the_mae_gets_its_values_intervals_and_verdicts(sweep, task):
    runs = sweep({"dataset.task": task, "algorithm": ["fedavg", "local"]})
    with Store.at(None).artifact(runs["run_id"][0], "predictions.parquet") as file:
        rows = pd.read_parquet(file)
    at_b = rows[rows["client"] == "b"]
    for name, some in ("distance", rows), ("clients/distance/b", at_b):
        assert runs[name][0] == pytest.approx(
            mean_absolute_error(some["target"], some["prediction"])
        )
    tables = fl_dp.report(runs, figures="joining").tables
    assert_same_intervals(tables["results"], "mae", "distance")
    assert_same_intervals(tables["results"], "fairness/mae/F", "fairness/distance/F")
    assert_same_intervals(tables["joining"], "mae change", "distance change")
    np.testing.assert_allclose(tables["clients"]["distance"], tables["clients"]["mae"])


def test_a_users_metric_is_pooled_over_the_sites_that_were_left_out(sweep):
    runs = sweep({"dataset.task": "regression", "dataset.folds": "clients"})
    with Store.at(None).artifact(runs["run_id"][0], "predictions.parquet") as file:
        rows = pd.read_parquet(file).query("site == 'a'")
    distances = abs(rows["prediction"] - rows["target"])
    table = fl_dp.report(runs, figures="new_sites").tables["new_sites"].set_index("site")
    assert table["distance"]["a"] == pytest.approx(distances.mean())
    assert table["distance ±"]["a"] == pytest.approx(1.96 * distances.sem(), rel=1e-3)
    assert table["distance ±"]["(pooled)"] > 0
