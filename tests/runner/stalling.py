"""An algorithm that holds a job at its third round, so that a test can interrupt it there."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from fl_dp.extend import Algorithm
from fl_dp.runner import dispatch, worker

TARGET = "algorithm._target_=tests.runner.stalling.Stalling"

if Path("stall").exists():  # in a process that a test has started
    dispatch._LIGHT_SECONDS = 0  # so short a sweep would get no workers


@dataclass(frozen=True)
class Stalling(Algorithm):
    def configure(self, parts):
        return replace(parts, postprocessors=(self,))

    def __call__(self, models, round):
        with Path("rounds").open("a") as file:
            print(round.number, file=file)
        if Path("stall").exists():
            worker.SYNC_SECONDS = 0
            # Time for the last save to end, so that the next one is not put off.
            time.sleep(0.5)
            while round.number == 3 and Path("stall").exists():
                Path(f"stalled-{os.getpid()}").touch()
                time.sleep(0.05)
        return models
