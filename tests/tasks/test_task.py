"""A new task is one module and one YAML file, and a metric ranks only as it declares."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.linear_model import LinearRegression

import fl_dp
from fl_dp.config import CONF
from fl_dp.tasks.built_in import built_in_tasks


@pytest.fixture
def quantity(small):
    Path("conf/task").mkdir(parents=True)
    Path("conf/task/quantity.yaml").write_text("_target_: tests.tasks.quantity.Quantity\nscale: 10")
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(generator.uniform(-1, 1, (600, 2)), columns=["a", "b"])
    rows.assign(y=rows @ [8, -3] + generator.normal(5, 1, 600)).to_csv("rows.csv", index=False)
    data = {"path": "rows.csv", "target": "y", "task": "quantity", "protected": None}
    return *small, {"dataset": data, "rounds": 8}


@pytest.fixture
def own_classes(small):
    Path("conf/task").mkdir(parents=True)
    Path("conf/task/own.yaml").write_text("_target_: tests.tasks.own_classes.YesOrNo")
    return *small, "dataset.task=own"


# The AUC, F1 and first client's Brier score that the release 625961c gives for each setting.
@pytest.mark.parametrize(
    ("setting", "released"),
    [
        ("decision=argmax", [0.907333, 0.72, 0.159167]),
        ("decision=f1", [0.922667, 0.742857, 0.131227]),
        ("constraint=parity", [0.905333, 0.734694, 0.160942]),
        ("training.class_weights=[1,2]", [0.900667, 0.698795, 0.222111]),
        ("audit=membership", [0.907333, 0.72, 0.159167]),
    ],
)
def test_a_task_whose_reader_gives_no_values_is_a_classifier(own_classes, setting, released):
    run = fl_dp.run(*own_classes, setting, config_dir="conf").iloc[0]
    assert list(run[["roc_auc", "f1", "clients/brier/0"]]) == pytest.approx(released, abs=1e-5)
    assert set(fl_dp.load_model(run).predict(pd.read_csv("people.csv"))) == {"no", "yes"}


def test_each_built_in_task_is_found_by_the_name_of_its_yaml_file():
    files = {file.stem: yaml.safe_load(file.read_text()) for file in CONF.glob("task/*.yaml")}
    found = {name: f"{kind.__module__}.{kind.__name__}" for name, kind in built_in_tasks().items()}
    assert found == {name: values["_target_"] for name, values in files.items()}


def test_a_task_from_outside_trains_in_the_tensor_engine_and_predicts_as_scikit_learn(quantity):
    runs = fl_dp.sweep(*quantity, epsilon=[20, np.inf], config_dir="conf", n_jobs=1)
    assert set(runs["engine"]) == {"tensor"} and "accuracy" not in runs
    rows = pd.read_csv("rows.csv")
    expected = LinearRegression().fit(rows[["a", "b"]], rows["y"]).predict(rows[["a", "b"]])
    for (_, run), within in zip(runs.iterrows(), (0.6, 0.3), strict=True):
        assert abs(fl_dp.load_model(run).predict(rows) - expected).mean() < within
        assert run["error"] == pytest.approx(0.08, abs=0.03)
    with pytest.raises(fl_dp.FlDpError, match="needs a target that is a class"):
        fl_dp.run(*quantity, "audit=membership", config_dir="conf")


@pytest.mark.slow
def test_tuning_and_reports_rank_by_the_declared_direction_and_refuse_without_one(quantity):
    tuning = "tune=grid", "tune.space.training.lr=[1e-5,0.1]"
    run = fl_dp.run(*quantity, *tuning, "tune.metric=error", config_dir="conf")
    assert run["training.lr"].item() == 0.1
    with pytest.raises(fl_dp.FlDpError, match="undeclared does not say whether higher or lower"):
        fl_dp.run(*quantity, *tuning, "tune.metric=undeclared", config_dir="conf")
    rates = {"training.lr": [1e-5, 0.1], "tracking.experiment": "rates"}
    runs = fl_dp.sweep(*quantity, rates, config_dir="conf", n_jobs=1)
    best = fl_dp.report(runs, best="error", figures="frontier").tables["best"]
    assert best["training.lr"].astype(float).iloc[0] == 0.1
    with pytest.raises(fl_dp.FlDpError, match="best: undeclared does not say"):
        fl_dp.report(runs, best="undeclared")
