"""Prints messages and warnings for the user.

They may quote the user's data, which is never read as markup or as control characters.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fl_dp.errors import FallbackWarning

_collected: ContextVar[list[str]] = ContextVar("warnings")


def printable(text: str) -> str:
    """Replace each unprintable character, except a newline, with its escape sequence."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    """Print a line on standard output, at once."""
    print(printable(text), flush=True)


def warn(text: str, kept: bool = True) -> None:
    """Print a warning on standard error, unless the text is empty.

    It is also remembered, to be stored and repeated in reports. A warning that reveals anything
    about the training rows must pass `kept=False`, so that it is only printed.
    """
    if text:
        print(printable(f"Warning: {text}"), file=sys.stderr, flush=True)
        if kept:
            remember(text)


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
