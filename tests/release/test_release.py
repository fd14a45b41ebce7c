"""What b20e0ed and 8306eec stored opens whole, and their settings still give their numbers.

Each archive is a store that the release made on a synthetic table, with what it found for each
job in expected.json. Some of its jobs were interrupted after two of their four rounds.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.runner.checkpoint import Checkpoint
from tests.release.archives import assert_same_record, checkpoints, unpacked

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*has changed since")]
HOOKS = "rounded", "every_hook", "looking_ahead", "by_errors"
# The changelog's settings in place of recipe=fixed, for a table.
FIXED = {"training.lr": 0.125, "training.average": 0, "privacy.clip_norm": 4, "calibration": "none"}
FIXED |= {"privacy.accountant": "rdp", "dataset.coarsen": False, "dataset.client_column": None}


@pytest.fixture(autouse=True)
def _users_code(monkeypatch):
    monkeypatch.syspath_prepend(HERE / "study")


def run(line, *more):
    return fl_dp.run(*more, *line.split(), calibration="none").iloc[0]


def as_b20e0ed(line):
    own = {"audit.bound": "generic"} if "canary" in line else {}
    own |= {"audit.shadows": 0} if "membership" in line else {}
    return FIXED | own | ({"privacy.clip_norm": 1} if "client_level" in line else {})


def assert_as_released(run_id, expected):
    assert_same_record(run_id, expected)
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
    rounds_done = [len(Checkpoint.load(file).state.history) for file in checkpoints()]
    assert rounds_done in ([2] * 3, [2] * 4)


def test_the_finished_jobs_of_8306eec_are_recognised_and_give_the_same_numbers_again():
    for line, expected in unpacked("8306eec")["finished"].items():
        if "ByErrors" in line:
            with pytest.raises(fl_dp.FlDpError, match=r"must subclass fl_dp\.extend\.Query"):
                run(line)
            continue
        # The first now estimates more, and the second is scored otherwise, so they run again.
        if "dataset.schema=private" in line or "algorithm=local" in line:
            assert run(line)["run_id"] != expected["run_id"]
            continue
        # That release gave the jobs on this table a mark in their ids, which has been dropped.
        assert (run(line)["run_id"] == expected["run_id"]) == ("coded.csv" not in line), line
        again = run(line, "tracking.experiment=again")["run_id"]
        assert again != expected["run_id"]
        assert_as_released(again, expected)


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_jobs_of_b20e0ed_give_the_same_numbers_in_new_runs_and_leave_the_old_ones(interrupted):
    jobs = jobs_of_b20e0ed(interrupted)
    runs, saved = fl_dp.load_results(by_round=True), checkpoints()
    artifacts = {file: file.read_bytes() for file in Path("mlartifacts").rglob("*.*")}
    for line, expected in jobs.items():
        if "model=custom" in line:  # it trained every module through Opacus
            line, expected["params"]["engine"] = f"{line} engine=opacus", "opacus"
        again = run(line, as_b20e0ed(line))["run_id"]
        assert again not in set(runs["run_id"])
        assert_as_released(again, expected)
    after = fl_dp.load_results(by_round=True)
    kept = after[after["run_id"].isin(runs["run_id"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(kept[list(runs)], runs, check_dtype=False)
    assert saved and checkpoints() == saved
    assert artifacts == {file: file.read_bytes() for file in artifacts}


def test_an_interrupted_job_of_8306eec_goes_on_in_its_run():
    jobs = unpacked("8306eec")["interrupted"]
    before = fl_dp.load_results(by_round=True).query("status == 'KILLED'")
    for line, expected in jobs.items():
        run_id = run(line)["run_id"]
        rounds_kept = [] if "coded.csv" in line else [1, 2]  # its id had a mark, as above
        assert before["round"][before["run_id"] == run_id].tolist() == rounds_kept
        assert_as_released(run_id, expected)
    assert len(checkpoints()) == 2  # those of the job with the mark and of the secret one


def test_a_config_that_b20e0ed_stored_gives_the_same_numbers_again():
    expected = next(iter(jobs_of_b20e0ed(interrupted=False).values()))
    stored = Path("mlartifacts", expected["run_id"], "artifacts", "config.yaml")
    assert_as_released(fl_dp.run(stored, calibration="none")["run_id"].item(), expected)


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
