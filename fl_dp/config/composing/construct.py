"""Builds the dataclasses that the code runs on from settings, which their annotations check."""

import re
import sys
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, Literal, TypeVar

from hydra.utils import get_object
from pydantic import TypeAdapter, ValidationError

from fl_dp.config.composing.composer import Tree
from fl_dp.engines.select import DeviceSetting, EngineSetting
from fl_dp.errors import FlDpError, require, suggest

T = TypeVar("T")


@dataclass(frozen=True)
class Basics:
    """The settings that belong to no section."""

    epsilon: float
    nodes: int
    rounds: int
    seed: int | None
    device: DeviceSetting
    engine: EngineSetting
    calibration: Literal["auto", "none"]
    local_metrics: bool
    baselines: bool
    forecast: bool | Literal["auto"]
    rerun: bool
    dry_run: bool | Literal["settings"]
    skip_unavailable: bool


@dataclass(frozen=True)
class Tracking:
    """The `tracking` settings, which say where a run is stored and how it is labelled.

    Two are equal if they name the same place, since a label makes no other job.
    """

    uri: str | None
    experiment: str | int | None
    run_name: str | int | float | None = field(default=None, compare=False)
    tags: dict[str, str | bool | int | float] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        require(self.run_name != "", "tracking.run_name", "", "give a name, or leave it unset.")
        for key, value in self.tags.items():
            advice = (
                "a tag's name has up to 250 letters, digits, _ and -. Dots are for fl_dp's own."
            )
            require(re.fullmatch(r"[\w-]{1,250}", key), f"tracking.tags.{key}", value, advice)
            advice = "a tag holds up to 5,000 characters."
            require(len(str(value)) <= 5000, f"tracking.tags.{key}", "...", advice)


def locate(group: str, target: object) -> Any:
    """Return the class that a group's `_target_` names. It must name one."""
    require(target is not None, f"{group}._target_", "null", "name a class, as in my_module.Net.")
    return imported(f"{group}._target_", target)


def imported(setting: str, target: object) -> Any:
    """Import what a dotted name stands for. Anything but text is returned as it is."""
    try:
        return get_object(target) if isinstance(target, str) else target
    except Exception as error:
        cause: object = error.__cause__ or error
        module, _, name = str(target).rpartition(".")
        if module in sys.modules and not hasattr(sys.modules[module], name):
            public = [member for member in dir(sys.modules[module]) if member[0] != "_"]
            cause = f"{module} has no {name}. {suggest(name, public)}"
        raise FlDpError(f"{setting}={target} cannot be imported: {cause}") from error


def field_names(kind: type) -> list[str]:
    """Return the names of the settings that a part's class takes. It must be a dataclass."""
    require(is_dataclass(kind), "_target_", kind.__name__, "make it a frozen dataclass.")
    return [field.name for field in fields(kind)]


_adapter: Any = cache(TypeAdapter)


def construct(kind: type[T], values: Tree, prefix: str = "") -> T:
    """Build a dataclass from those of `values` that are its fields.

    An error names the first setting that does not fit, with `prefix` before its name.
    """
    try:
        settings = {name: values[name] for name in field_names(kind) if name in values}
        return _adapter(kind).validate_python(settings)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), FlDpError):
            raise cause from None
        if not first["loc"]:
            raise FlDpError(f"{prefix.rstrip('.')}: {first['msg']}.") from None
        name = str(first["loc"][0])
        advice = first["msg"][0].lower() + first["msg"][1:].replace("valid tuple", "list, in [ ]")
        raise FlDpError(f"{prefix}{name}={values.get(name, '')}: {advice}.") from None
