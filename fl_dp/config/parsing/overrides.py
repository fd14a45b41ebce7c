"""Parses the command line's `key=values` into axes, which are a list of values for each key."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from fl_dp.config import GRIDS, GROUPS
from fl_dp.config.parsing.plain_yaml import PlainLoader
from fl_dp.errors import FlDpError

Axes = dict[str, list[Any]]

MOST_JOBS = 200_000

# Prefixes with which `for_hydra` gets an override past Hydra, and which `parse` takes off again.
_PLAIN = "plain."  # before a key that is also the name of a folder in conf/
_WRAPPED = "wrapped.x"  # before a whole override in hex, which Hydra's grammar would refuse
# The overrides whose key ends in the name of a column or a client.
_NAMED = re.compile(
    r"(dataset\.(?:bounds|categories|missing)\..+)=(\[.*)|(dataset\.map\..+?)=(\{.*)"
    r"|(privacy\.budgets\..+)=(.*)",
    re.S,
)


@cache
def _by_hydra(text: str) -> Override | None:
    """Parse an override with Hydra's grammar, or return None if that cannot be done.

    A plain value that the grammar refuses, such as >50K or São Paulo, is taken as it stands.
    """
    key, equals, value = text.partition("=")
    parser = OverridesParser.create()
    if equals:
        for attempt in (text, f"{key}={QuotedString(value, Quote.single).with_quotes()}"):
            try:
                return parser.parse_overrides([attempt])[0]
            except HydraException:
                if value.startswith(("[", "{", "range(", "choice(")):
                    break
    return None


def _axis(text: str) -> tuple[str, list[Any]]:
    """Return an override's key and values. The name that a key ends in may have any symbols."""
    _refuse_other_operations(text)
    if named := _NAMED.fullmatch(text):
        key, value = filter(lambda part: part is not None, named.groups())
        return key, _values(f"name={value}", text)
    return text.partition("=")[0].strip(), _values(text, text)


def _refuse_other_operations(text: str) -> None:
    """Refuse what Hydra's grammar can do to a config, other than setting a value."""
    key = text.partition("=")[0]
    if key.startswith("~"):
        raise FlDpError(
            f"{text}: nothing can be deleted, since a job needs all its settings. Give it another "
            "value, or leave it out for its default. To do without a part, choose its group's "
            "`none`, as in mechanism=none, which neither clips nor adds noise."
        )
    if (group := key.partition("@")[0]) != key and group in GROUPS:
        raise FlDpError(
            f"{text}: a job has one {group}, so it cannot be put in another package. To compare "
            f"two, write {group}=a,b."
        )


def _values(text: str, typed: str) -> list[Any]:
    """Return the values of the override `text`. Errors quote `typed`, which the user wrote."""
    if (override := _by_hydra(text)) is None:
        key, _, value = text.partition("=")
        with suppress(yaml.YAMLError):  # such as [Age (years)], or {hours worked: [0, 80]}
            if value.startswith(("[", "{")) and _by_hydra(f"{key}=1"):
                return [yaml.load(value, PlainLoader)]
        raise FlDpError(
            f"{typed!r} is not a setting. Write key=value or key=a,b,c; inside [ ] or {{ }}, put "
            "quotes around text that has commas or brackets. See --help."
        )
    if not override.is_sweep_override():
        return [override.value()]
    if isinstance(pattern := override.value(), Glob):
        return [pattern]  # which `matching_options` replaces, once the user's files are known
    if override.is_interval_sweep():
        raise FlDpError(
            f"{typed}: a grid cannot cover an interval. Give a list of values or a range(...), or "
            "search it with hydra/sweeper=optuna."
        )
    advice = "give a list of values, or a range(...) whose step is not 0."
    listed = override.is_choice_sweep() or override.is_range_sweep()
    if not listed or getattr(override.value(), "step", 1) == 0:
        raise FlDpError(f"{typed}: {advice}")
    return limited(typed, override.sweep_iterator(transformer=Override._convert_value))


def matching_options(key: str, values: list[Any], options: Callable[[str], list[str]]) -> list[Any]:
    """Replace a `glob(...)` by the options of the group `key` that it matches."""
    if not (len(values) == 1 and isinstance(pattern := values[0], Glob)):
        return values
    if key not in (*GROUPS, *GRIDS):
        raise FlDpError(f"{key}: glob(...) chooses among a group's options, and this is no group.")
    if not (matches := pattern.filter(options(key))):
        raise FlDpError(f"{key}: glob(...) matches none of {', '.join(options(key))}.")
    return matches


def limited(key: str, values: Iterable[Any]) -> list[Any]:
    """List an axis's values, and refuse more than a sweep may have without making them all."""
    listed = list(islice(values, MOST_JOBS + 1))
    if len(listed) > MOST_JOBS:
        raise FlDpError(f"{key}: a sweep has at most {MOST_JOBS:,} jobs.")
    return listed


def is_study(argument: str) -> bool:
    """Say whether an argument names a study's file, and is no `key=value`."""
    is_yaml = argument.lower().endswith((".yaml", ".yml"))
    return is_yaml and ("=" not in argument or Path(argument).is_file())


def for_hydra(argument: str) -> str:
    """Rewrite an override so that Hydra accepts it.

    Hydra would take epsilon=1 for a file of conf/epsilon/, and refuse a key that only some of the
    sweep's jobs have. So values are passed as additions, and checked later against each job.
    """
    if is_study(argument):
        return f"++study={QuotedString(argument, Quote.single).with_quotes()}"
    key = argument.partition("=")[0].lstrip("+")
    if key.lstrip("~").startswith(("hydra.", "hydra/")):
        return argument
    text = argument.lstrip("+")
    _refuse_other_operations(text)
    if _NAMED.fullmatch(text) or (override := _by_hydra(text)) is None:
        _axis(text)  # refuses what is no setting
        return f"++{_WRAPPED}{text.encode().hex()}=1"
    line = str(override.input_line)
    return line if key in GROUPS else f"++{_PLAIN if key in GRIDS else ''}{line}"


def parse(arguments: Iterable[str]) -> Axes:
    """Parse overrides, as they were typed or as `for_hydra` left them. A key's last one counts."""
    axes: Axes = {}
    for argument in arguments:
        text = argument.lstrip("+").removeprefix(_PLAIN)
        if text.startswith(_WRAPPED):
            text = bytes.fromhex(text.removeprefix(_WRAPPED).partition("=")[0]).decode()
        key, values = _axis(text)
        axes[key] = [*axes.get(key, ()), *values] if key == "study" else values
    return axes
