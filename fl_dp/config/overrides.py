"""The command line's `key=values`, as axes: a list of values for each key."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from fl_dp.config import GRIDS, GROUPS
from fl_dp.errors import FlDpError

Axes = dict[str, list[Any]]

_PLAIN = "plain."


@cache
def _parse(text: str) -> Override:
    """A value that Hydra's grammar refuses, such as >50K or São Paulo, is taken as it stands."""
    key, equals, value = text.partition("=")
    parser = OverridesParser.create()
    if equals and not key.startswith("~"):
        for attempt in (text, f"{key}={QuotedString(value, Quote.single).with_quotes()}"):
            try:
                return parser.parse_overrides([attempt])[0]
            except HydraException:
                if value.startswith(("[", "{", "range(", "choice(")):
                    break
    raise FlDpError(
        f"{text!r} is not a setting. Write key=value or key=a,b,c; inside [ ] or {{ }}, put "
        "quotes around text with symbols. See --help."
    )


def is_study(argument: str) -> bool:
    """Whether an argument names a study's file, and is no `key=value`."""
    is_yaml = argument.lower().endswith((".yaml", ".yml"))
    return is_yaml and ("=" not in argument or Path(argument).is_file())


def for_hydra(argument: str) -> str:
    """An override as Hydra accepts it.

    Hydra would take epsilon=1 for a file of conf/epsilon/, and refuse a key that only some of the
    sweep's jobs have. So values are passed as additions, and checked later against each job.
    """
    if is_study(argument):
        return f"++study={QuotedString(argument, Quote.single).with_quotes()}"
    key = argument.partition("=")[0].lstrip("+")
    if key.lstrip("~").startswith(("hydra.", "hydra/")):
        return argument
    line = str(_parse(argument.lstrip("+")).input_line)
    return line if key in GROUPS else f"++{_PLAIN if key in GRIDS else ''}{line}"


def parse(arguments: Iterable[str]) -> Axes:
    axes: Axes = {}
    for argument in arguments:
        override = _parse(argument.lstrip("+").removeprefix(_PLAIN))
        if override.key_or_group == "study":
            axes.setdefault("study", []).append(override.value())
        elif not override.is_sweep_override():
            axes[override.key_or_group] = [override.value()]
        elif override.is_choice_sweep() or override.is_range_sweep():
            values = override.sweep_iterator(transformer=Override._convert_value)
            axes[override.key_or_group] = list(values)
        else:
            raise FlDpError(f"{override.input_line}: give a list of values, or a range(...).")
    return axes
