import subprocess
import sys

import pandas as pd
import psutil
import pytest

import fl_dp
from fl_dp.forks import can_fork

pytestmark = pytest.mark.slow

COMMAND = """
import multiprocessing, sys
from fl_dp import cli
from fl_dp.tracking.runlog import RunLog

finish = RunLog.finish

def at_the_end_of_a_job(*arguments):
    (clerk,) = multiprocessing.active_children()
    {}
    finish(*arguments)

RunLog.finish = at_the_end_of_a_job
cli.main()
print("imported MLflow:", "mlflow" in sys.modules)
"""


def command(settings, at_the_end="pass"):
    program = [sys.executable, "-c", COMMAND.format(at_the_end), *settings]
    return subprocess.run(program, capture_output=True, text=True, timeout=120)


def test_a_command_stores_what_python_does_without_importing_mlflow(small):
    assert command(small).stdout.endswith("imported MLflow: False\n")
    fl_dp.run(*small, "tracking.experiment=in place")
    ours, theirs = (fl_dp.load_results(name, by_round=True) for name in ("fl_dp", "in place"))
    assert len(ours) == 3
    alike = [key for key in theirs if key not in ("run_id", "name") and "seconds" not in key]
    pd.testing.assert_frame_equal(ours[alike], theirs[alike])
    assert fl_dp.load_model(ours["run_id"][0]).predict(pd.read_csv("people.csv")).size == 400


def test_a_command_goes_on_alone_if_its_clerk_is_killed(small):
    assert command(small, "clerk.kill(); clerk.join()").stdout.endswith("imported MLflow: True\n")
    assert fl_dp.load_results()["status"].tolist() == ["FINISHED"]


def test_the_clerk_does_not_outlive_a_killed_command(small):
    ended = command(small, "import os; print(clerk.pid, flush=True); os.kill(os.getpid(), 9)")
    clerk = int(ended.stdout.split()[-1])  # it held the output's pipe open for as long as it lived
    assert ended.returncode == -9
    assert not psutil.pid_exists(clerk) or psutil.Process(clerk).status() != psutil.STATUS_SLEEPING


SWEEP = """
import multiprocessing, os, sys
from fl_dp import cli
from fl_dp.tracking.runlog import RunLog

finish, command = RunLog.finish, os.getpid()

def at_the_end_of_a_job(log, *arguments):
    {}
    finish(log, *arguments)
    who = "the command" if os.getpid() == command else "a fork"
    print("stored by", who, "mlflow" in sys.modules)

RunLog.finish = at_the_end_of_a_job
cli.main()
"""
SEEDS = "seed=0,1,2,3"
only_with_forks = pytest.mark.skipif(not can_fork(), reason="only Linux forks")


def sweep(settings, at_the_end="pass", axis=SEEDS):
    program = [sys.executable, "-c", SWEEP.format(at_the_end), "-m", *settings, axis]
    program.append("hydra.launcher.n_jobs=2")
    return subprocess.run(program, capture_output=True, text=True, timeout=120)


@only_with_forks
def test_forks_store_through_the_clerk_what_one_process_does_by_itself(small):
    assert sweep(small).stdout.count("stored by a fork False") == 4
    fl_dp.sweep(*small, SEEDS, "tracking.experiment=in place")
    ours, theirs = (
        fl_dp.load_results(name, by_round=True).sort_values(["seed", "round"], ignore_index=True)
        for name in ("fl_dp", "in place")
    )
    assert len(ours) == 4 * 3
    alike = [key for key in theirs if key not in ("run_id", "name") and "seconds" not in key]
    pd.testing.assert_frame_equal(ours[alike], theirs[alike])


@only_with_forks
def test_a_killed_fork_costs_one_job_which_the_same_command_finishes(small):
    ended = sweep(small, "log._params['seed'] == '1' and os.kill(os.getpid(), 9)")
    assert ended.returncode == 1 and "1 job(s) stopped because their worker" in ended.stdout
    statuses = fl_dp.load_results().set_index("seed")["status"].to_dict()
    assert statuses == {0: "FINISHED", 1: "KILLED", 2: "FINISHED", 3: "FINISHED"}
    assert sweep(small).returncode == 0
    assert fl_dp.load_results()["status"].tolist() == ["FINISHED"] * 4


@only_with_forks
def test_forks_go_on_alone_if_the_clerk_is_killed(small):
    ended = sweep(
        small, "from fl_dp.tracking.clerk import _clerk; _clerk and _clerk.process.kill()"
    )
    assert ended.stdout.count("stored by a fork True") == 4
    assert fl_dp.load_results()["status"].tolist() == ["FINISHED"] * 4
