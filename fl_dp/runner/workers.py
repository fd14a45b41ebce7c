"""Worker processes. Each has an executor of its own, so that one's death stops no other."""

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from multiprocessing import connection
from typing import Any

from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from fl_dp.terminal import show_fallbacks_plainly

_IDLE_SECONDS = 300
_ONE_THREAD = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")
}


class Workers:
    """A pool of processes that last from one sweep to the next, unless the user's code changes."""

    def __init__(self) -> None:
        self._idle: list[ProcessPoolExecutor] = []
        self._made_for: object = None
        self._lock = threading.Lock()
        # Only this process holds the second end, which the system closes however it dies.
        self._lifeline = connection.Pipe(duplex=False)

    def map(self, function: Callable, items: Sequence, most: int, code: object) -> list[Any]:
        """Apply a function to each item, on up to `most` workers at a time.

        The result is None where a worker died. `code` stands for the user's code: when it changes,
        the idle workers are replaced, since they have imported the old one.
        """
        # loky replaces a worker whose memory has grown by a table's worth, which loses nothing.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        results: list[Any] = [None] * len(items)
        waiting = list(enumerate(items))
        running: dict[Future, tuple[int, ProcessPoolExecutor]] = {}
        try:
            while waiting or running:
                while waiting and len(running) < most:
                    place, item = waiting.pop(0)
                    future, worker = self._submit(function, item, code)
                    running[future] = place, worker
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    place, worker = running[future]
                    if not isinstance(future.exception(), BrokenProcessPool):
                        results[place] = future.result()
                        self._idle.append(worker)
                    del running[future]
        finally:
            for _, worker in running.values():
                worker.shutdown(kill_workers=True)
        return results

    def _submit(self, function: Callable, item: Any, code: object) -> tuple[Future, Any]:
        """Give an item to an idle worker or a new one, and return the future and that worker."""
        made_for = code, list(sys.path)
        with self._lock:
            if self._made_for != made_for:
                for worker in self._idle:
                    worker.shutdown(wait=False)
                self._idle = []
                self._made_for = made_for
            while self._idle:
                worker = self._idle.pop()
                try:
                    return worker.submit(function, item), worker
                except BrokenProcessPool:  # it was killed while it had nothing to do
                    continue
        setup: Any = {"initializer": _start, "initargs": self._lifeline[:1], "env": _ONE_THREAD}
        worker = ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, **setup)
        return worker.submit(function, item), worker


def _start(lifeline: connection.Connection) -> None:
    """Set up a new worker, so that it leaves Ctrl-C to its parent and does not outlive it."""

    def watch() -> None:
        connection.wait([lifeline])
        os._exit(1)

    show_fallbacks_plainly()
    gc.set_threshold(1_000_000)  # as on the command line: the libraries' objects are never garbage
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


WORKERS = Workers()
