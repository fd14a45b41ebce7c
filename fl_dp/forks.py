"""Shares work among forked copies of this process, which start at once and have all its objects."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def can_fork() -> bool:
    """Say whether `in_forks` may be used. Only Linux forks safely, and a daemon may not."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def in_forks(
    function: Callable[[Item], Result], items: Sequence[Item], most: int
) -> list[Result | None]:
    """Apply a function to each item, in up to `most` forks, and raise any error that it raises.

    A fork takes the next item as soon as it is free. The result is None where its fork died.
    """
    results: list[Result | None] = [None] * len(items)
    waiting = deque(range(len(items)))
    forks: dict[Connection, BaseProcess] = {}
    busy: dict[Connection, int] = {}  # the place of the item that each fork has
    try:
        while waiting or busy:
            while waiting and len(busy) < most:
                place = waiting.popleft()
                line, process = _fork(lambda place: function(items[place]), place)
                forks[line], busy[line] = process, place
            for line in ready(list(busy)):
                place, error = busy.pop(line), None
                try:
                    results[place], error = line.recv()
                    if waiting:
                        line.send(waiting[0])
                        busy[line] = waiting.popleft()
                except (EOFError, OSError):  # it died, so another fork will take its turn
                    pass
                if error:
                    raise error
    finally:
        for line, process in forks.items():
            process.kill()
            process.join()
            line.close()
    return results


def ready(lines: Sequence[Connection]) -> list[Connection]:
    """Wait until some of these lines have a message or have ended, and return those, in order."""
    found = wait(lines)
    return [line for line in lines if line in found]


def follow_parent() -> None:
    """Have a child process leave Ctrl-C to its parent, and end when that does, however it does."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        wait([parent.sentinel])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


def _fork(work: Callable[[int], object], first: int) -> tuple[Connection, BaseProcess]:
    """Start a fork on one place, and return the line on which it answers and is given the next."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_work, args=(work, first, theirs))
    with warnings.catch_warnings():
        # Python warns of any fork beside threads. `_work` allows for those that show progress.
        warnings.simplefilter("ignore", DeprecationWarning)
        process.start()
    theirs.close()  # so that the line ends when the fork does
    return ours, process


def _work(work: Callable[[int], object], place: int, line: Connection) -> None:
    """Answer for one place after another, until this fork is killed."""
    follow_parent()
    # A thread that showed progress may have held the streams' locks, and is not here to free them.
    as_text: dict[str, Any] = {"buffering": 1, "errors": "backslashreplace", "closefd": False}
    sys.stdout, sys.stderr = (os.fdopen(number, "w", **as_text) for number in (1, 2))
    while True:
        try:
            line.send((work(place), None))
        except Exception as error:
            line.send((None, error))
        place = line.recv()
