"""fl_dp's command line, with each engine call's start and processor time added to a file.

python benchmarks/timed_cli.py FILE SETTINGS...
"""

import resource
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from fl_dp import cli
from fl_dp.runner import dispatch


def timed_pack(file: Path, pack: Any) -> Any:
    """Stands in for the function that trains a pack, so that the timing reaches the workers."""
    from fl_dp.engines.cpu.engine import CpuLanes
    from fl_dp.runner.worker import run_pack

    train = CpuLanes.train

    def timed_train(engine: CpuLanes, lanes: Any) -> Any:
        began, before = time.time(), time.thread_time()
        weights = train(engine, lanes)
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        with file.open("a") as log:
            print(began, time.thread_time() - before, megabytes, file=log)
        return weights

    CpuLanes.train = timed_train  # type: ignore[method-assign, assignment]
    try:
        return run_pack(pack)
    finally:
        CpuLanes.train = train  # type: ignore[method-assign]


def timed_queue(file: Path, queue: Any) -> Any:
    return {place: timed_pack(file, pack) for place, pack in queue.items()}


if __name__ == "__main__":
    calls = Path(sys.argv.pop(1))
    dispatch.run_pack = partial(timed_pack, calls)
    dispatch._run_queue = partial(timed_queue, calls)
    cli.main()
