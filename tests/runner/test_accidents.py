import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from filelock import FileLock
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from torch import nn

import fl_dp
from fl_dp.config import CONF
from fl_dp.extend import Algorithm
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from fl_dp.streams import Streams
from tests.processes import command, command_here, started


@dataclass(frozen=True)
class Dying(Algorithm):
    """Its process is killed as it begins to train, unless the file `spared` exists."""

    def configure(self, parts):
        return replace(parts, postprocessors=(self,))

    def __call__(self, models, round):
        if not Path("spared").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return models


@pytest.mark.slow
def test_a_killed_worker_stops_no_other_and_exits_with_one(small, capsys):
    Path("s.yaml").write_text(
        "report: false\nname: fl_dp\nmethods:\n"
        "- {name: dies, algorithm._target_: tests.runner.test_accidents.Dying, model.hidden: [2]}\n"
        "- {name: lives, rounds: 200}"
    )
    line = "s.yaml", *small[:4], "nodes=3", "engine=tensor", "device=cpu", "privacy.accountant=rdp"
    done = command(*line, "hydra.launcher.n_jobs=2")
    assert done.returncode == 1 and "1 job(s) stopped because their worker" in done.stdout, (
        done.stderr
    )
    statuses = fl_dp.load_results().set_index("study.method")["status"]
    assert statuses["lives"] == "FINISHED" and "RUNNING" not in set(statuses)
    Path("spared").touch()
    fl_dp.sweep(*line, n_jobs=1)
    assert "1 finished, 1 skipped" in capsys.readouterr().out


@pytest.mark.slow
def test_a_store_that_cannot_grow_gives_one_clear_line(small):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path("mlflow.db").stat().st_size,) * 2)

    fl_dp.run(*small)
    line = [sys.executable, "-m", "fl_dp", *small, "rounds=300", "mechanism=none"]
    done = subprocess.run(line, capture_output=True, text=True, preexec_fn=limit)
    assert done.returncode == 1 and "could not be stored" in done.stdout
    assert not any(word in done.stdout + done.stderr for word in ("Traceback", "[SQL"))


def test_threads_that_build_models_get_the_weights_of_their_seeds():
    def slowly(i, o):
        first = nn.Linear(i, 3)
        threading.Event().wait(0.002)  # so that other threads get their turn in between
        return nn.Sequential(first, nn.ReLU(), nn.Linear(3, o))

    model = Custom(slowly, {}).build(6, 2)

    def initial(seed):
        Network((6, 2)).module()
        return model.initial(Streams(seed % 3))

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(
            list(threads.map(initial, range(40))), list(map(initial, range(40)))
        )


@pytest.mark.slow
def test_it_runs_where_numba_can_write_no_cache(small):
    root = Path(fl_dp.__file__).parents[1]
    for name in ("fl_dp", "conf"):
        shutil.copytree(root / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    for module in list(Path("fl_dp").rglob("__init__.py")):
        module.with_name("__pycache__").touch()  # a file, which not even root can write into
    nowhere = dict.fromkeys(
        ("HOME", "XDG_CACHE_HOME", "FL_DP_CACHE", "NUMBA_CACHE_DIR"), "/dev/null/x"
    )
    line = [sys.executable, "-m", "fl_dp", *small]
    environment = os.environ | nowhere | {"NUMBA_OPT": "0"}  # it compiles every kernel anew
    done = subprocess.run(line, capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "1 finished" in done.stdout, done.stderr


@pytest.mark.slow
def test_optuna_gets_each_jobs_validation_metric(small):
    line = "-m", *small, "hydra/sweeper=optuna", "training.lr=interval(0.001,0.5)"
    line += "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=0", "tune.metric=f1"
    assert "hydra.sweeper.direction=maximize" in command_here(*line).stderr
    assert not Path("mlartifacts").exists()
    done = command(*line, "hydra.sweeper.direction=maximize")
    assert done.returncode == 0, done.stderr
    best = yaml.safe_load(next(Path("multirun").rglob("optimization_results.yaml")).read_text())
    runs = fl_dp.load_results()
    assert len(runs) == 4 and best["best_value"] == runs["validation/f1"].max() != runs["f1"].max()


def test_sweeps_that_start_in_one_second_get_a_folder_each():
    setup_globals()
    folders = {OmegaConf.load(CONF / "config.yaml").hydra.sweep.dir for _ in range(5)}
    assert len(folders) == 5


ORPHANING = """
import os, signal
from filelock import FileLock
from fl_dp.runner.workers import WORKERS

def hold(_):
    os.held = FileLock("worker.lock").acquire()

WORKERS.map(hold, [0], 1, None)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_worker_ends_with_its_parent_even_where_it_keeps_the_parents_id(tmp_path, monkeypatch):
    as_on_windows = "import os\nos.getppid = lambda first=os.getppid(): first"
    Path("sitecustomize.py").write_text(as_on_windows)
    Path("orphaning.py").write_text(ORPHANING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with started("orphaning") as parent:
        assert parent.wait() == -signal.SIGKILL
        with FileLock("worker.lock", timeout=30):
            pass
