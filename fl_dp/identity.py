"""Digests that tell whether two jobs are the same, so that one's run can stand for the other's."""

import hashlib
import inspect
import json
import secrets
import sys
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

LIBRARIES = ("fl_dp", "torch", "opacus", *sys.stdlib_module_names)
_PLAIN = (bool, int, float, str, type(None))
_tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # for the parts that have no source


def digest(*parts: object) -> str:
    """Hash values that JSON can hold to 20 hexadecimal digits, the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def value_key(value: Any) -> Hashable:
    """Return a key that is equal, in this process, for parts of one class with equal fields."""
    if is_dataclass(value) and not isinstance(value, type):
        return type(value), *(value_key(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, dict):
        return tuple((key, value_key(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(value_key, value))
    return (type(value), value) if isinstance(value, Hashable) else id(value)


def with_bases(parts: Iterable[Any]) -> list[Any]:
    """List these classes and functions, each class followed by its bases, and none twice."""
    return list(dict.fromkeys(base for part in parts for base in getattr(part, "__mro__", [part])))


def is_users(part: Any) -> bool:
    """Say whether a class or function comes from outside fl_dp, PyTorch, Opacus and Python."""
    return part.__module__.partition(".")[0] not in LIBRARIES


def revisions(parts: Iterable[Any]) -> list[str]:
    """Return the name and `revision` of each class or base that declares one past the first."""
    declared = [(part.__qualname__, _revision(part)) for part in with_bases(parts)]
    return [f"{name} {revision}" for name, revision in declared if revision not in (None, 1)]


def _revision(part: Any) -> object:
    return vars(part).get("revision")


def own_code(parts: Iterable[Any]) -> list[str]:
    """Return the name and source of each of these parts, or their bases, that is the user's."""
    users_parts = filter(is_users, with_bases(parts))
    return [f"{part.__qualname__}\n{_source(part)}" for part in users_parts]


def _source(part: Any) -> str:
    """Return the text by which a change in a part is noticed, usually its module's whole file.

    A script or a notebook also holds its sweep, which may change, so there only the part counts.
    """
    try:
        if part.__module__ != "__main__":
            return inspect.getsource(sys.modules[part.__module__])
        members = vars(part) if isinstance(part, type) else {part.__name__: part}
        return "\n".join(filter(None, map(_member_source, members, members.values())))
    except (KeyError, OSError, TypeError):
        return "" if _revision(part) is not None else _token(part)


def _member_source(name: str, member: Any) -> str:
    """Return one member's source or value. A notebook keeps no source of a whole class."""
    if isinstance(member, (*_PLAIN, tuple)):
        return "" if name.startswith("__") else f"{name} = {plain_values(member)}"
    function = script_function(member)
    return inspect.getsource(function) if function else ""


def script_function(member: Any) -> FunctionType | None:
    """Return the function behind a method or a property, if a script or a notebook wrote it."""
    function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
    if not inspect.isfunction(function) or function.__module__ != "__main__":
        return None
    generated = function.__code__.co_qualname.startswith("__create_fn__")  # by `dataclass`
    return None if generated else function


def plain_values(value: Any) -> str:
    """Write numbers, text and sequences of them as JSON. Anything else becomes null."""
    return json.dumps(value, default=lambda _: None, skipkeys=True)


def _token(part: Any) -> str:
    """Return a random stand-in for a part's missing source, which lasts for this session."""
    if part not in _tokens:
        _tokens[part] = secrets.token_hex(8)
        warnings.warn(
            f"{part.__qualname__} has no source to notice a change by, so a later session will "
            "run its jobs again. Put it in a file, or give it a `revision` and raise that by hand.",
            stacklevel=2,
        )
    return _tokens[part]
