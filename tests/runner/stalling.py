"""A mechanism that holds a job at its third round, so that a test can interrupt it there."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from fl_dp.extend import DpSgd
from fl_dp.runner import worker

TARGET = "mechanism._target_=tests.runner.stalling.Stalling"


@dataclass(frozen=True)
class Stalling(DpSgd):
    def participants(self, federation):
        with Path("rounds").open("a") as file:
            print(federation.rounds_done + 1, file=file)
        if Path("stall").exists():
            worker.SYNC_SECONDS = 0
            # Time for the last save to end, so that the next one is not put off.
            time.sleep(0.5)
            while federation.rounds_done == 2 and Path("stall").exists():
                Path(f"stalled-{os.getpid()}").touch()
                time.sleep(0.05)
        return super().participants(federation)
