import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from fl_dp.forks import can_fork, in_forks

pytestmark = pytest.mark.skipif(not can_fork(), reason="only Linux forks")


def test_results_keep_their_order_and_few_forks_do_the_work():
    unpicklable = [(threading.Lock(), number) for number in range(9)]
    results = in_forks(lambda item: (item[1] ** 2, os.getpid()), unpicklable, 2)
    squares, forks = zip(*results, strict=True)
    assert squares == tuple(number**2 for number in range(9))
    assert len(set(forks)) == 2 and not any(map(psutil.pid_exists, forks))


def test_a_fork_that_dies_loses_only_its_own_item():
    def work(number):
        return os._exit(1) if number in (0, 1, 4) else number

    assert in_forks(work, range(7), 2) == [None, None, 2, 3, None, 5, 6]


def test_an_error_is_raised_and_ends_the_other_forks():
    def work(number):
        return threading.Event().wait() if number else Path("no/such/file").read_text()

    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError):
        in_forks(work, range(2), 2)
    assert set(psutil.Process().children()) <= before


def run(program):
    head = "import os, sys, threading\nfrom fl_dp.forks import in_forks\n"
    command = [sys.executable, "-c", head + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_forks_do_not_outlive_a_killed_parent():
    # They would keep the output's pipe open, and so outlast the time limit.
    work = "lambda number: (number and os.kill(os.getppid(), 9), threading.Event().wait())"
    assert run(f"in_forks({work}, range(2), 2)").returncode == -9


def test_a_fork_can_warn_while_a_progress_bar_holds_the_stream():
    program = """
class Held:
    def write(self, text): threading.Event().wait()
    def flush(self): pass
sys.stderr = Held()
in_forks(lambda text: print(text, file=sys.stderr), ["a warning"], 1)
"""
    assert run(program).stderr == "a warning\n"
