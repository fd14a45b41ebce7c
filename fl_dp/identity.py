"""Digests that tell whether two jobs are the same, so that one's run can stand for the other's."""

import hashlib
import inspect
import json
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def own_code(parts: Iterable[Any]) -> list[str]:
    """The code of those classes and functions that are the user's, and of their base classes."""
    family = [member for part in parts for member in getattr(part, "__mro__", [part])]
    libraries = ("fl_dp", "torch", "opacus", *sys.stdlib_module_names)
    own = [part for part in family if part.__module__.partition(".")[0] not in libraries]
    return [_code(part) for part in dict.fromkeys(own)]


def _code(part: Any) -> str:
    """A module's whole file. A script also holds its sweep, which may change, so there only the
    part itself counts, by its bytecode, since a notebook keeps no source."""
    if part.__module__ != "__main__":
        try:
            return inspect.getsource(sys.modules[part.__module__])
        except (KeyError, OSError, TypeError):
            pass
    members = vars(part).values() if isinstance(part, type) else [part]
    functions = [getattr(member, "fget", member) for member in members]
    return "".join(_bytecode(f.__code__) for f in functions if inspect.isfunction(f))


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return f"{code.co_code.hex()}{code.co_names}{constants}"
