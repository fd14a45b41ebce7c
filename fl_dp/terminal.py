"""Prints messages and warnings for the user.

They may quote the user's data, which is never read as markup or as control characters.
"""

import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fl_dp.errors import FallbackWarning, FlDpError

_collected: ContextVar[list[str]] = ContextVar("warnings")
_log: ContextVar[Path | None] = ContextVar("log", default=None)
_clock_is_shown = threading.Event()
_CLEAR_LINE = "\x1b[K"


def printable(text: str) -> str:
    """Replace each unprintable character, except a newline, with its escape sequence."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    """Print a line on standard output, at once."""
    _clear_clock()
    print(printable(text), flush=True)
    _write_to_log(text)


def warn(text: str, kept: bool = True) -> None:
    """Print a warning on standard error, unless the text is empty.

    It is also remembered, to be stored and repeated in reports. A warning that reveals anything
    about the training rows must pass `kept=False`, so that it is only printed.
    """
    if text:
        _clear_clock()
        print(printable(f"Warning: {text}"), file=sys.stderr, flush=True)
        if kept:
            remember(text)
            _write_to_log(f"Warning: {text}")


@contextmanager
def clock(doing: str, after: float = 2.0) -> Iterator[None]:
    """On a terminal, say what the block is doing and for how long, once it has taken a while."""
    stream, began, ended = sys.stderr, time.monotonic(), threading.Event()

    def tick() -> None:
        wait = after
        while not ended.wait(wait):
            wait = 1.0
            if sys.stderr is stream:  # a progress bar replaces the stream while it is shown
                line = f"{_CLEAR_LINE}{doing}: {time.monotonic() - began:.0f} s"
                print(line, end="\r", file=stream, flush=True)
                _clock_is_shown.set()

    if not stream.isatty():
        yield
        return
    ticking = threading.Thread(target=tick, daemon=True)
    ticking.start()
    try:
        yield
    finally:
        ended.set()
        ticking.join()
        _clear_clock()


def _clear_clock() -> None:
    if _clock_is_shown.is_set():
        _clock_is_shown.clear()
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


@contextmanager
def logged_to(file: Path) -> Iterator[None]:
    """Add to a file all that `say` prints within the block, and the warnings that may be kept.

    An error's message may quote a row, so the file only notes that there was one.
    """
    token = _log.set(file)
    try:
        yield
    except (FlDpError, KeyboardInterrupt) as error:
        _write_to_log("Stopped by an error." if isinstance(error, FlDpError) else "Interrupted.")
        raise
    finally:
        _log.reset(token)


def _write_to_log(text: str) -> None:
    if file := _log.get():
        with suppress(OSError), file.open("a", encoding="utf-8") as log:  # the terminal has it
            print(printable(text), file=log)


def remember(warning: str) -> None:
    """Add a warning to those that `warnings_given` is collecting, without printing it."""
    _collected.get([]).append(warning)


@contextmanager
def warnings_given() -> Iterator[list[str]]:
    """Collect the warnings that are remembered within the block, for a report to repeat."""
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)


def show_fallbacks_plainly() -> None:
    """Have Python print a `FallbackWarning` as our other warnings, without a line of code.

    This changes the whole process, so call it only in a process that fl_dp owns.
    """
    default_format = warnings.formatwarning

    def plain(message: Any, category: type[Warning], *more: Any) -> str:
        if category is FallbackWarning:
            return printable(f"Warning: {message}\n")
        return default_format(message, category, *more)

    warnings.formatwarning = plain  # type: ignore[assignment]
