import json
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest
from mlflow.store.db import utils

import fl_dp
from fl_dp.tracking import sqlite
from fl_dp.tracking.store import Store


@pytest.mark.slow
def test_reading_the_file_gives_what_the_client_does(small):
    line = *small, "mechanism=none", "training.l2=1", "training.lr=1e-9,0.1,0.2,1e30"
    runs = fl_dp.sweep(*line, n_jobs=1)
    fl_dp.run(*small, "tracking.experiment=other")
    store = Store.at(None).open()
    store.client.delete_run(runs["run_id"][1])
    store.client.log_metric(runs["run_id"][0], "undefined", float("nan"))
    found, expected = (
        json.dumps([asdict(run) for run in each], sort_keys=True)
        for each in (sqlite.read_runs(store.file, "fl_dp"), store.runs())
    )
    assert found == expected and all(word in found for word in ("NaN", "Infinity", "FAILED"))

    experiment = store.client.get_experiment_by_name("fl_dp")
    assert experiment.tags
    assert sqlite.read_experiment(store.file, "fl_dp") == (
        experiment.experiment_id,
        experiment.tags,
    )
    run = runs["run_id"][0]
    logged = (0.5, 1), (float("nan"), 2), (float("inf"), 3), (0.25, 1)
    for timestamp, (value, step) in enumerate(logged, 1):
        store.client.log_metric(run, "curve", value, timestamp=timestamp, step=step)
    assert json.dumps(store.curve(run, "curve")) == '{"1": 0.25, "2": NaN, "3": Infinity}'
    store.client.delete_experiment(experiment.experiment_id)
    assert sqlite.read_experiment(store.file, "fl_dp") is None


def test_tables_that_are_not_as_expected_are_left_to_the_client(small):
    with closing(sqlite3.connect("mlflow.db")) as link:
        link.execute("ALTER TABLE latest_metrics RENAME TO renamed")
    assert sqlite.read_runs(Path("mlflow.db").resolve(), "fl_dp") is None


@pytest.mark.slow
def test_a_second_store_is_a_copy_of_the_first_as_it_was_when_empty(
    small, empty_cache, monkeypatch
):
    fl_dp.run(*small, "tracking.uri=sqlite:///first.db")
    monkeypatch.setattr(utils, "_initialize_tables", None)
    fl_dp.run(*small, "tracking.uri=sqlite:///second.db", "epsilon=2")
    assert fl_dp.load_results("tracking.uri=sqlite:///second.db")["epsilon"].tolist() == [2]
