"""Errors that a user can mend. The command line prints them without a traceback."""

import sysconfig
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class FlDpError(ValueError):
    """A setting, a file or the store is wrong. The message says which, and what to do."""


class UnavailableError(FlDpError):
    """A dataset can be neither downloaded nor read from `dataset.path`."""


class StoppedError(FlDpError):
    """The machine stopped the work, by a full disk or a killed worker. No setting is at fault."""


class FallbackWarning(RuntimeWarning):
    """A fast path has failed, and a slower one that gives the same results is used instead."""


def require(holds: object, setting: str, value: object, advice: str) -> None:
    """Raise `FlDpError` with the message "setting=value: advice", unless `holds` is true."""
    if not holds:
        raise FlDpError(f"{setting}={value}: {advice}")


def suggest(name: str, known: Iterable[str]) -> str:
    """Suggest the option in `known` that is nearest to a misspelt `name`, or else list them."""
    spellings = {option.casefold(): option for option in known}
    if nearest := get_close_matches(name.casefold(), spellings, n=1):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    options = list(spellings.values())
    return f"Choose from: {', '.join(options[:15])}{', ...' if len(options) > 15 else '.'}"


def first_line(error: BaseException) -> str:
    """Summarise an error as its class's name and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]


def with_place(error: Exception) -> str:
    """Describe an unexpected error, with its innermost line that is outside the libraries."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = sysconfig.get_path("purelib")
    frame = next((f for f in reversed(frames) if not f.filename.startswith(libraries)), frames[-1])
    return f"{error!r}, in {frame.name} at {Path(frame.filename).name}:{frame.lineno}"
