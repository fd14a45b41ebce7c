"""fl_dp's command line, with each engine call's start and processor time added to a file.

python benchmarks/timed_cli.py FILE SETTINGS...
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fl_dp import cli
from fl_dp.runner import dispatch


def with_timed_engine(file: Path, run: Callable, packs: Any) -> Any:
    """Stand in for a function that trains packs, so that the timing reaches the workers."""
    from fl_dp.engines.cpu.engine import CpuLanes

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
        return run(packs)
    finally:
        CpuLanes.train = train  # type: ignore[method-assign]


if __name__ == "__main__":
    calls = Path(sys.argv.pop(1))
    for name in ("run_pack", "run_packs", "_run_queue"):
        setattr(dispatch, name, partial(with_timed_engine, calls, getattr(dispatch, name)))
    cli.main()
