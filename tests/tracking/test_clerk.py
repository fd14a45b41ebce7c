import subprocess
import sys

import pandas as pd
import psutil
import pytest

import fl_dp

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
