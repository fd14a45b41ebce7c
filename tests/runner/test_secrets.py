"""Secret noise, and the count of what it has spent, through accidents."""

import gc
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from mlflow import MlflowClient

import fl_dp
from fl_dp import cli
from fl_dp.cache import remembered
from fl_dp.federated.server import State
from fl_dp.runner import recorder
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.runner.workers import WORKERS
from fl_dp.streams import Secret
from fl_dp.tracking import sqlite
from fl_dp.tracking.runlog import RunLog
from fl_dp.tracking.secret import KEY_FILE, keyed
from fl_dp.tracking.store import Store
from tests.builders import people


@pytest.fixture
def secret(small):
    return [*small, "seed=null", "dataset.schema=held_out"]


def checkpoints():
    return sorted([*Path("multirun/state").glob("*/*.npz"), *Path("multirun").rglob("*.draft")])


def stored():
    """Oldest first."""
    return Store.at(None).open().runs()[::-1]


@contextmanager
def stopped_after(rounds):
    """The store goes away once so many rounds are logged. Its run is left as running."""
    log = RunLog.log

    def partly(self, history, times):
        log(self, history[:rounds], times)
        if len(history) >= rounds:
            raise ConnectionError("gone")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(fl_dp.FlDpError, match="gone"):
        patch.setattr(RunLog, "log", partly)
        yield


def killed_as_it_finished(*settings):
    """Leave what `kill -9` would, between the end of a run and the removal of its checkpoint."""
    finish, left = RunLog.finish, {}

    def keeping(*arguments):
        finish(*arguments)
        left.update({file: file.read_bytes() for file in checkpoints()})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunLog, "finish", keeping)
        result = fl_dp.run(*settings)
    ((file, content),) = left.items()
    file.write_bytes(content)
    file.with_suffix(".draft").write_bytes(content)
    return result


@pytest.mark.parametrize("key", [b"", b"\n", b"0123456789abcdef" * 3, b"\0" * 64, b"a" * 65])
def test_a_key_that_is_not_whole_is_refused_and_left_alone(key):
    Path(KEY_FILE).write_bytes(key)
    with pytest.raises(fl_dp.FlDpError, match=r"\.fl_dp\.key .* Restore .* delete"):
        keyed(Store.at(None))
    assert Path(KEY_FILE).read_bytes() == key


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_a_key_is_the_same_with_a_final_newline(ending):
    first = keyed(Store.at(None))
    Path(KEY_FILE).write_bytes(Path(KEY_FILE).read_bytes() + ending)
    assert keyed(Store.at(None)) == first


def test_a_key_and_then_its_name_reach_the_disk_before_it_is_used(monkeypatch):
    key, synced = Path(KEY_FILE), []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), key.exists())))
    keyed(Store.at(None))
    found = [(status.st_ino, named) for status, named in synced]
    assert found == [(key.stat().st_ino, False), (Path().stat().st_ino, True)]
    assert synced[0][0].st_size == 64


def saved_at(path):
    state = State(Secret(5), np.arange(3.0), {"part": {"name": np.ones(2)}}, ({"loss": 1},), (7,))
    Checkpoint("attempt", [1.0], state).save(path)


def test_only_its_owner_reads_a_checkpoint_whatever_draft_was_left():
    Path("job.draft").touch(0o666)
    saved_at(Path("job.npz"))
    assert Path("job.npz").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_a_checkpoint_with_any_byte_changed_or_cut_off_is_read_rightly_or_not_at_all():
    saved_at(path := Path("job.npz"))
    whole, expected = path.read_bytes(), repr(Checkpoint.load(path))
    assert "'name'" in expected
    for at, byte in enumerate(whole):
        for damaged in whole[:at], whole[:at] + bytes([byte ^ 0x55]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            assert repr(Checkpoint.load(path)) in (expected, "None")


@pytest.mark.slow
def test_a_sweep_that_skips_a_job_removes_its_seed_unless_another_is_at_work(secret):
    first = killed_as_it_finished(*secret)
    with FileLock(checkpoints()[0].with_suffix(".lock")):
        fl_dp.run(*secret)
        assert len(checkpoints()) == 2
    assert fl_dp.run(*secret)["run_id"].item() == first["run_id"].item()
    assert not checkpoints()


@pytest.mark.slow
@pytest.mark.parametrize("accident", ["", "the run is deleted", "the store is briefly away"])
def test_a_rerun_never_replays_a_finished_run(secret, monkeypatch, accident):
    first = killed_as_it_finished(*secret)
    if "deleted" in accident:
        Store.at(None).client.delete_run(first["run_id"].item())
    if "away" in accident:
        monkeypatch.setattr(RunLog, "finished_before", lambda *_: 1 / 0)
    assert fl_dp.run(*secret, "rerun=true")["loss"].item() != first["loss"].item()
    assert not checkpoints()


@pytest.mark.slow
def test_an_interrupted_rerun_goes_on(secret):
    fl_dp.run(*secret)
    with stopped_after(2):
        fl_dp.run(*secret, "rerun=true")
    saved, interrupted = Checkpoint.load(checkpoints()[0]), stored()[-1]
    fl_dp.run(*secret, "rerun=true")
    (run,) = stored()
    assert (run.id, run.metrics["loss"]) == (interrupted.id, saved.state.history[-1]["loss"])
    assert "privacy.lost_runs" not in run.tags


@pytest.mark.slow
def test_an_interrupted_rerun_that_is_given_up_is_counted(secret, capsys):
    fl_dp.run(*secret)
    with stopped_after(2):
        fl_dp.run(*secret, "rerun=true")
    fl_dp.run(*secret)
    done, given_up = stored()
    assert (done.tags["privacy.lost_runs"], given_up.status) == ("1", "KILLED")
    assert "2 round(s)" in capsys.readouterr().err and not checkpoints()


@pytest.mark.slow
@pytest.mark.parametrize("accident", ["lost", "damaged", "other noise"])
def test_what_a_run_spent_stays_counted_when_it_cannot_go_on(secret, monkeypatch, capsys, accident):
    with stopped_after(2):
        fl_dp.run(*secret)
    (first,), (file,) = stored(), checkpoints()
    if accident == "lost":
        file.unlink()
    elif accident == "damaged":
        file.write_bytes(file.read_bytes()[:-30])
    else:
        monkeypatch.setattr(recorder, "_noise", lambda _: [9.0])
    fl_dp.run(*secret)
    spent = first.metrics["privacy/epsilon"]
    assert f"2 round(s) and spent ε = {spent:.3g}" in capsys.readouterr().err
    fl_dp.run(*secret)
    assert "1 skipped" in capsys.readouterr().out
    kept, new = stored()
    assert (kept.id, kept.status, kept.metrics) == (first.id, "KILLED", first.metrics)
    assert new.finished and new.tags["privacy.lost_runs"] == "1"


@pytest.mark.slow
def test_lost_runs_add_up_and_are_no_gaps_in_the_report(secret, capsys):
    for rounds in 1, 2:
        with stopped_after(rounds):
            fl_dp.run(*secret)
        checkpoints()[0].unlink()
    assert int(fl_dp.run(*secret)["privacy.lost_runs"].item()) == 2
    lost = fl_dp.load_results().query("status == 'KILLED'")
    assert (
        f"3 round(s) and spent ε = {lost['privacy/epsilon'].sum():.3g}" in capsys.readouterr().err
    )
    tables = fl_dp.report(figures="frontier").tables
    assert "unfinished" not in set(tables.get("gaps", pd.DataFrame()).get("problem", ()))


@pytest.mark.slow
def test_a_checkpoint_that_is_found_again_takes_up_its_run(secret):
    with stopped_after(2):
        fl_dp.run(*secret)
    (first,), (file,) = stored(), checkpoints()
    aside = file.rename("aside")
    with stopped_after(1):
        fl_dp.run(*secret)
    aside.replace(file)
    fl_dp.run(*secret)
    assert [(run.finished, run.lost) for run in stored()] == [(True, False), (False, True)]
    assert (stored()[0].id, stored()[0].tags["privacy.lost_runs"]) == (first.id, "1")


@pytest.mark.slow
def test_a_secret_run_that_logged_nothing_is_not_kept(secret):
    with stopped_after(0):
        fl_dp.run(*secret)
    checkpoints()[0].unlink()
    fl_dp.run(*secret)
    (run,) = stored()
    assert "privacy.lost_runs" not in run.tags


@pytest.mark.slow
@pytest.mark.parametrize("rerun", [False, True])
def test_a_seeded_job_with_a_damaged_checkpoint_starts_again(small, capsys, rerun):
    with stopped_after(2):
        fl_dp.run(*small)
    checkpoints()[0].write_bytes(checkpoints()[0].read_bytes()[:-30])
    fl_dp.run(*small, rerun=rerun)
    assert [run.status for run in stored()] == ["FINISHED"]
    assert "round(s)" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["people.csv", "folder", "cut.db"])
def test_a_file_that_is_no_database_is_refused_before_mlflow_waits_for_it(small, monkeypatch, name):
    Path("folder").mkdir()
    Path("cut.db").write_bytes(Path("mlflow.db").read_bytes()[:5000])
    monkeypatch.setattr(MlflowClient, "__init__", None)
    store = Store.at(f"sqlite:///{name}")
    for use in store.create, store.open, store.require_file, store.runs_so_far:
        with pytest.raises(fl_dp.FlDpError, match=f"{name} cannot be used: .*Name another"):
            use()


def test_a_remembered_value_is_replaced_and_not_written_over(empty_cache):
    empty_cache.mkdir()
    (empty_cache / "name").write_text("[]")
    with (empty_cache / "name").open() as reader:
        assert remembered("name", lambda: 1) == remembered("name", lambda: 2) == 1
        assert reader.read() == "[]"
    assert [file.name for file in empty_cache.iterdir()] == ["name"]


@pytest.mark.slow
def test_workers_collect_garbage_as_seldom_as_the_command_line():
    (found,) = WORKERS.map(lambda _: gc.get_threshold()[0], [0], 1, None)
    assert f"gc.set_threshold({found:_})" in Path(cli.__file__).read_text()


@pytest.mark.slow
def test_a_tables_readers_are_in_any_experiment_and_deleted_or_not(small, monkeypatch):
    lines = [], ["rerun=true"], ["tracking.experiment=other"]
    runs = [fl_dp.run(*small, *line)["run_id"].item() for line in lines]
    people(300).to_csv("people.csv", index=False)
    fl_dp.run(*small)
    store = Store.at(None)
    fingerprint = store.run(runs[0]).tags["data.fingerprint"]
    store.client.delete_experiment(Store.at(None, "other").experiment_id)
    assert [run.id for run in store.readers_of(fingerprint)] == runs[::-1]
    monkeypatch.setattr(sqlite, "read_tagged", lambda *_: None)  # as for a server
    assert [run.id for run in store.readers_of(fingerprint)] == runs[::-1]
    assert Store.at("sqlite:///missing.db").readers_of(fingerprint) == []
