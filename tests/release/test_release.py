"""What b20e0ed and 8306eec stored opens whole, and their settings still give their numbers.

Each archive is a store that the release made on a synthetic table, with what it found for each
job in expected.json. Some of its jobs were interrupted after two of their four rounds.
"""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import fl_dp
from fl_dp.runner.checkpoint import Checkpoint

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*has changed since")]
HOOKS = "rounded", "every_hook", "looking_ahead", "by_errors"
# The changelog's settings in place of recipe=fixed, for a table.
FIXED = {"training.lr": 0.125, "training.average": 0, "privacy.clip_norm": 4, "calibration": "none"}
FIXED |= {"privacy.accountant": "rdp", "dataset.coarsen": False, "dataset.client_column": None}


@pytest.fixture(autouse=True)
def _users_code(monkeypatch):
    pytest.importorskip("mlflow", "3.18")  # which made the stores, and no earlier one opens them
    monkeypatch.syspath_prepend(HERE / "study")


def unpacked(release):
    with tarfile.open(HERE.parent / "fixtures" / f"release-{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    with closing(sqlite3.connect("mlflow.db", isolation_level=None)) as store:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            change = f"UPDATE {table} SET {column} = replace({column}, '/STORE', ?)"
            store.execute(change, [str(Path.cwd())])
    return json.loads(Path("expected.json").read_text())


def run(line, *more):
    return fl_dp.run(*more, *line.split(), calibration="none").iloc[0]


def as_b20e0ed(line):
    own = {"audit.bound": "generic"} if "canary" in line else {}
    own |= {"audit.shadows": 0} if "membership" in line else {}
    return FIXED | own | ({"privacy.clip_norm": 1} if "client_level" in line else {})


def assert_as_released(run_id, expected):
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    for key, curve in expected["curves"].items():
        points = sorted(client.get_metric_history(run_id, key), key=lambda point: point.step)
        np.testing.assert_allclose([p.value for p in points], curve, 1e-4, 1e-7, err_msg=key)
    stated = {key: text for key, text in expected["params"].items() if text != "null"}
    assert client.get_run(run_id).data.params.items() >= stated.items()
    found = json.loads(Path("mlartifacts", run_id, "artifacts", "privacy.json").read_text())
    found, wanted = (
        pd.json_normalize(report, "clients", ["unit", "neighbours"])
        for report in (found, expected["privacy"])
    )
    pd.testing.assert_frame_equal(found[list(wanted)], wanted, rtol=1e-6)
    rows = pd.read_csv("coded.csv" if Path("coded.csv").exists() else "people.csv").head(5)
    assert fl_dp.load_model(run_id).predict(rows, seed=0).tolist() == expected["predictions"]


def jobs_of_b20e0ed(interrupted):
    """Those that used no hook."""
    jobs = unpacked("b20e0ed")["jobs"].items()
    wanted = ((line, job) for line, job in jobs if ("seed=1" in line) == interrupted)
    return {line: job for line, job in wanted if not any(hook in line for hook in HOOKS)}


@pytest.mark.parametrize("release", ["b20e0ed", "8306eec"])
def test_every_run_model_and_checkpoint_opens_even_if_a_deleted_hook_made_it(release):
    stored = unpacked(release)
    jobs = stored.get("jobs") or stored["finished"] | stored["not repeatable"]
    assert any("every_hook" in line for line in jobs)
    for expected in jobs.values():
        assert_as_released(expected["run_id"], expected)
        folder = Path("mlartifacts", expected["run_id"], "artifacts")
        spent = expected["privacy"]["epsilon"] or np.inf
        assert (
            fl_dp.load_model(folder).epsilon
            == fl_dp.load_model(expected["run_id"]).epsilon
            == spent
        )
    finished = {job["run_id"] for line, job in jobs.items() if "seed=1" not in line}
    results = fl_dp.load_results()
    assert finished <= set(results["run_id"]) and "proved" not in set(results["privacy.guarantee"])
    assert fl_dp.report(figures="frontier").page.exists()
    checkpoints = list(Path("multirun").rglob("*.npz"))
    assert [len(Checkpoint.load(file).state.history) for file in checkpoints] in ([2] * 3, [2] * 4)


def test_the_finished_jobs_of_8306eec_are_recognised_and_give_the_same_numbers_again():
    for line, expected in unpacked("8306eec")["finished"].items():
        # The first now estimates more, and the second is scored otherwise, so they run again.
        if "dataset.schema=private" in line or "algorithm=local" in line:
            assert run(line)["run_id"] != expected["run_id"]
            continue
        assert run(line)["run_id"] == expected["run_id"], line
        again = run(line, "tracking.experiment=again")["run_id"]
        assert again != expected["run_id"]
        assert_as_released(again, expected)


def test_the_finished_jobs_of_b20e0ed_are_recognised_and_give_the_same_numbers_again():
    for line, expected in jobs_of_b20e0ed(interrupted=False).items():
        if "model=custom" in line:  # it trained every module through Opacus
            line, expected["params"]["engine"] = f"{line} engine=opacus", "opacus"
        elif "mechanism=input algorithm=fairfed" not in line:  # it stored no `composition` for this
            assert run(line, as_b20e0ed(line))["run_id"] == expected["run_id"], line
        again = run(line, as_b20e0ed(line), "tracking.experiment=again")["run_id"]
        assert again != expected["run_id"]
        assert_as_released(again, expected)


@pytest.mark.parametrize("release", ["b20e0ed", "8306eec"])
def test_an_interrupted_job_goes_on_in_its_run(release):
    old = release == "b20e0ed"
    jobs = jobs_of_b20e0ed(interrupted=True) if old else unpacked(release)["interrupted"]
    before = fl_dp.load_results(by_round=True).query("status == 'KILLED'")
    for line, expected in jobs.items():
        run_id = run(line, as_b20e0ed(line) if old else {})["run_id"]
        assert before["round"][before["run_id"] == run_id].tolist() == [1, 2]
        assert_as_released(run_id, expected)


def test_a_finished_job_is_recognised_by_a_copy_of_its_table_and_by_its_stored_settings():
    line, expected = next(iter(jobs_of_b20e0ed(interrupted=False).items()))
    shutil.copy("people.csv", "copy.csv")
    assert run(f"{line} dataset.path=copy.csv", FIXED)["run_id"] == expected["run_id"]
    stored = Path("mlartifacts", expected["run_id"], "artifacts", "config.yaml")
    assert fl_dp.run(stored, calibration="none")["run_id"].item() == expected["run_id"]


def test_a_run_of_b20e0ed_that_read_its_table_otherwise_stands_for_no_job():
    line, expected = next(iter(jobs_of_b20e0ed(interrupted=False).items()))
    model = Path("mlartifacts", expected["run_id"], "artifacts", "model", "model.json")
    stored = json.loads(model.read_text())
    model.write_text(json.dumps(stored | {"classes": stored["classes"][::-1]}))
    assert run(line, FIXED)["run_id"] != expected["run_id"]


def test_a_secret_job_of_8306eec_goes_on_with_its_own_split_and_its_run_can_be_exported():
    stored = unpacked("8306eec")
    before = fl_dp.load_results(by_round=True).query("status == 'KILLED'")
    line = f"{stored['secret and interrupted']} dataset.split=stratified dataset.schema=held_out"
    resumed = run(line)
    assert before["round"][before["run_id"] == resumed["run_id"]].tolist() == [1, 2]
    assert resumed["privacy.guarantee"] == "simulated"
    secret = next(job for line, job in stored["not repeatable"].items() if "seed=null" in line)
    assert "forced" in (fl_dp.export(secret["run_id"], "a", force=True) / "privacy.md").read_text(
        "utf-8"
    )
    assert "forced" not in (fl_dp.export(secret["run_id"], "b") / "privacy.md").read_text("utf-8")
