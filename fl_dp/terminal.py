"""Lines for the user. Users' text in them is never read as markup or as control characters."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fl_dp.errors import FallbackWarning

_given: ContextVar[list[str]] = ContextVar("warnings")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str, kept: bool = True) -> None:
    """One that tells of training rows must not be kept."""
    if text:
        print(printable(f"Warning: {text}"), file=sys.stderr, flush=True)
        if kept:
            remember(text)


def remember(warning: str) -> None:
    _given.get([]).append(warning)


@contextmanager
def warnings_given() -> Iterator[list[str]]:
    """Collects them, for a report to repeat."""
    token = _given.set([])
    try:
        yield _given.get()
    finally:
        _given.reset(token)


def show_fallbacks_plainly() -> None:
    """In a process of our own: without the line of code that Python adds to a warning."""
    usual = warnings.formatwarning

    def plain(message: Any, category: type[Warning], *more: Any) -> str:
        ours = category is FallbackWarning
        return printable(f"Warning: {message}\n") if ours else usual(message, category, *more)

    warnings.formatwarning = plain  # type: ignore[assignment]
