import errno
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from mlflow import MlflowClient

import fl_dp
from fl_dp.federated import rounds
from fl_dp.runner import worker
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.tracking.store import Store
from tests.builders import people
from tests.processes import started, wait_until
from tests.runner.stalling import TARGET


def sweep(*settings):
    return fl_dp.sweep(*settings, n_jobs=1)


def curves(experiment="fl_dp"):
    table = fl_dp.load_results(experiment, by_round=True).sort_values(["epsilon", "round"])
    return table[["epsilon", "round", "loss", "privacy/epsilon"]].to_numpy().tolist()


def points_logged():
    store = Store.at(None).open()
    return [len(store.client.get_metric_history(run.id, "loss")) for run in store.runs()]


@pytest.mark.slow
def test_only_new_or_changed_jobs_run(small):
    first = sweep(*small, "epsilon=1,10")["run_id"]
    again = sweep(*small, "epsilon=1,10,100")["run_id"]
    assert list(again[:2]) == list(first)
    changed = [sweep(*small, "epsilon=1", "training.lr=0.2")["run_id"].item()]
    people().assign(age=lambda rows: rows["age"].shift(fill_value=30)).to_csv(
        "people.csv", index=False
    )
    changed.append(sweep(*small, "epsilon=1")["run_id"].item())
    assert len({*again, *changed}) == len(fl_dp.load_results()) == 5


def test_a_forced_rerun_replaces_the_run_and_leaves_the_old_one_restorable(small):
    old, new = sweep(*small), sweep(*small, "rerun=true")
    assert list(fl_dp.load_results()["run_id"]) == list(new["run_id"]) != list(old["run_id"])
    assert Store.at(None).client.get_run(old["run_id"].item()).info.lifecycle_stage == "deleted"


@pytest.mark.slow
def test_a_failed_job_is_marked_once_and_the_others_finish(small):
    settings = *small, "training.lr=1e30,0.1", "training.l2=1"
    sweep(*settings)
    results = sweep(*settings)
    assert list(results["status"]) == ["FAILED", "FINISHED"] and len(fl_dp.load_results()) == 2
    assert "diverged" in results["failure"][0]
    with pytest.raises(fl_dp.FlDpError, match="diverged"):
        fl_dp.run(*small, "training.lr=1e30", "training.l2=1")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["create_run", "log_batch", "log_artifacts", "set_terminated"])
def test_training_is_kept_when_the_store_goes_away(small, monkeypatch, capsys, method):
    def gone(*_, **__):
        raise ConnectionError("the server is gone")

    with monkeypatch.context() as patch, pytest.raises(fl_dp.FlDpError, match="server is gone"):
        patch.setattr(MlflowClient, method, gone)
        sweep(*small, "seed=null", "dataset.schema=held_out")
    assert "same command to go on" in capsys.readouterr().out
    saved = Checkpoint.load(next(Path("multirun").rglob("*.npz"))).state.history
    monkeypatch.setattr(rounds, "_one_round", gone)  # so that nothing can be trained again
    results = sweep(*small, "seed=null", "dataset.schema=held_out")
    assert (results["status"].item(), results["loss"].item()) == ("FINISHED", saved[-1]["loss"])
    assert points_logged() == [3]


@pytest.mark.slow
def test_a_full_disk_keeps_the_saved_rounds_and_logs_no_other(small, monkeypatch):
    save = Checkpoint.save

    def filling(checkpoint, path):
        if len(checkpoint.state.history) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(checkpoint, path)

    with monkeypatch.context() as patch, pytest.raises(fl_dp.FlDpError, match="No space"):
        patch.setattr(Checkpoint, "save", filling)
        patch.setattr(worker, "SYNC_SECONDS", 0)
        Path("stall").touch()
        patch.setattr(Path, "touch", lambda _: Path("stall").unlink())
        sweep(*small, TARGET)
    assert points_logged() == [len(Checkpoint.load(next(Path().rglob("*.npz"))).state.history)]
    assert sweep(*small, TARGET)["status"].item() == "FINISHED" and points_logged() == [3]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill -9", "Ctrl-C"])
def test_an_interrupted_sweep_goes_on_to_the_numbers_of_an_unbroken_one(small, how):
    settings = *small, TARGET, "epsilon=1,10", "rounds=5"
    sweep(*settings, "tracking.experiment=unbroken")
    Path("stall").touch()
    with started("fl_dp", "-m", *settings, "hydra.launcher.n_jobs=2") as process:
        wait_until(lambda: len(list(Path().glob("stalled-*"))) == 2)
        wait_until(lambda: [min(count, 1) for count in points_logged()] == [1, 1])  # curves grow
        if how == "kill -9":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(60) == 130
            assert set(fl_dp.load_results()["status"]) == {"KILLED"}
        interrupted = set(fl_dp.load_results()["run_id"])
        Path("rounds").unlink()
        # The locks come free only if the workers have followed their parent.
        for lock in Store.at(None).state.glob("*.lock"):
            worker.FileLock(lock).acquire(timeout=60).lock.release()
    Path("stall").unlink()
    results = sweep(*settings)
    assert set(results["run_id"]) == interrupted and set(results["status"]) == {"FINISHED"}
    assert "1" not in Path("rounds").read_text().split()
    assert curves() == curves("unbroken") and points_logged() == [5, 5]


@pytest.mark.slow
def test_two_sweeps_create_and_share_one_store(small):
    Path("mlflow.db").unlink()
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started("fl_dp", "-m", *small, axis, "hydra.launcher.n_jobs=1"))
            for axis in ("epsilon=1,2,3", "epsilon=2,3,4")
        ]
        assert [process.wait(180) for process in processes] == [0, 0]
    results = fl_dp.load_results()
    assert sorted(results["epsilon"]) == [1, 2, 3, 4] and set(results["status"]) == {"FINISHED"}
