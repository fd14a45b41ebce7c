"""What worked with release b20e0ed works now, and with its defaults gives the same numbers."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import fl_dp
from tests.release.jobs import FINISHED, INTERRUPTED, TABLE

HERE = Path(__file__).parent
ITS_DEFAULTS = "recipe=fixed"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*has changed since")]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """What the release found. Its store and the user's code are in the working folder."""
    shutil.copytree(HERE / "study", tmp_path, dirs_exist_ok=True)
    with tarfile.open(HERE.parent / "fixtures" / "release-b20e0ed.tar.xz") as archive:
        archive.extractall(filter="data")
    with closing(sqlite3.connect("mlflow.db", isolation_level=None)) as store:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            change = f"UPDATE {table} SET {column} = replace({column}, '/STORE', ?)"
            store.execute(change, [str(tmp_path)])
    monkeypatch.syspath_prepend(HERE / "study")
    return json.loads(Path("expected.json").read_text())


def run(line, *more):
    return fl_dp.run(*line.split(), ITS_DEFAULTS, *more, config_dir="conf").iloc[0]


def assert_as_released(result, expected):
    client, run_id = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db"), result["run_id"]
    for key, curve in expected["curves"].items():
        points = sorted(client.get_metric_history(run_id, key), key=lambda point: point.step)
        np.testing.assert_allclose([p.value for p in points], curve, rtol=1e-4, err_msg=key)
    stated = {key: text for key, text in expected["params"].items() if text != "null"}
    assert client.get_run(run_id).data.params.items() >= stated.items()
    found = json.loads(Path("mlartifacts", run_id, "artifacts", "privacy.json").read_text())
    found, wanted = (
        pd.json_normalize(report, "clients", ["unit", "guarantee", "neighbours"])
        for report in (found, expected["privacy"])
    )
    pd.testing.assert_frame_equal(found[list(wanted)], wanted, rtol=1e-6)
    rows = pd.read_csv("people.csv").head(5)
    assert fl_dp.load_model(run_id).predict(rows).tolist() == expected["predictions"]


def test_finished_jobs_are_recognised_and_open(released):
    for line in FINISHED:
        result, expected = run(line), released["jobs"][line]
        assert result["run_id"] == expected["run_id"], line
        assert_as_released(result, expected)


@pytest.mark.parametrize("line", FINISHED, ids=lambda line: line.removeprefix(TABLE))
def test_the_same_settings_give_the_same_numbers(released, line):
    its_engine = ["engine=opacus"] * ("model=custom" in line)
    result = run(line, "tracking.experiment=again", *its_engine)
    released["jobs"][line]["params"] |= dict(each.split("=") for each in its_engine)
    assert result["run_id"] != released["jobs"][line]["run_id"]
    assert_as_released(result, released["jobs"][line])


@pytest.mark.parametrize("line", INTERRUPTED, ids=lambda line: line.removeprefix(TABLE))
def test_an_interrupted_job_goes_on_in_its_run(released, line):
    before = fl_dp.load_results(by_round=True).query("status == 'KILLED'")
    result = run(line)
    assert before["round"][before["run_id"] == result["run_id"]].tolist() == [1, 2]
    assert_as_released(result, released["jobs"][line])


def test_released_targets_resolve(released, capsys):
    needs = {"dataset=table": TABLE, "mechanism": "model=logistic"}
    targets = {option: target for option, target in released["targets"].items() if target}
    assert len(targets) == 28
    for option, target in targets.items():
        group = option.partition("=")[0]
        line = [*needs.get(option, needs.get(group, "")).split(), option, "dry_run=true"]
        named = fl_dp.run(*line, f"{group}._target_={target}")
        pd.testing.assert_frame_equal(named, fl_dp.run(*line))


def run_program(*settings):
    done = subprocess.run([sys.executable, "program.py", *settings], capture_output=True, text=True)
    assert done.returncode == 0 and "has changed" not in done.stderr, done.stderr
    return done.stdout


def test_a_released_program_runs_with_todays_defaults_beside_its_stored_runs(released):
    found, expected = json.loads(run_program().splitlines()[-1]), released["program"]
    assert found["rows"] == [2 * rows for rows in expected["rows"]]
    assert np.shape(found["probabilities"]) == np.shape(expected["probabilities"])


@pytest.mark.parametrize("stored", [True, False], ids=["on its store", "afresh"])
def test_a_released_program_gives_the_same_answers(released, stored):
    if not stored:
        Path("mlflow.db").unlink()
    elif list(sys.version_info[:2]) != released["python"]:
        pytest.skip("the release knew a script's classes by bytecode, which follows the version")
    printed = run_program(ITS_DEFAULTS)
    assert printed.count("skipped as already done") == 2 * stored
    found, expected = json.loads(printed.splitlines()[-1]), released["program"]
    assert found.pop("predictions") == expected["predictions"]
    for key, values in found.items():
        np.testing.assert_allclose(values, expected[key], rtol=1e-4)


def test_a_finished_job_is_recognised_by_a_copy_of_its_table_and_by_its_stored_settings(released):
    line = FINISHED[0]
    run_id = released["jobs"][line]["run_id"]
    shutil.copy("people.csv", "copy.csv")
    assert run(line, "dataset.path=copy.csv")["run_id"] == run_id
    stored = Path("mlartifacts", run_id, "artifacts", "config.yaml")
    assert fl_dp.run(stored)["run_id"].item() == run_id
    spent = released["jobs"][line]["privacy"]["epsilon"]
    assert fl_dp.load_model(run_id).epsilon == fl_dp.load_model(stored.parent).epsilon == spent
