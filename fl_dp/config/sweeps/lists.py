"""Decides whether a list from Python or YAML is an axis, or one value of a list-valued setting."""

import inspect
from dataclasses import is_dataclass
from itertools import product
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic.errors import PydanticUserError

from fl_dp.config import COMPONENTS
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import SECTIONS, option_of
from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.python import FlatList

# These take one value or a list alike, or belong to a model that may not say which it takes.
_USUALLY_LISTS = {"protected", "privileged", "features", "drop", "dates", "missing"}
_USUALLY_LISTS |= {"hidden", "class_weights", "horizons", "competing"}


def decide_lists(composer: Composer, axes: Axes) -> Axes:
    """Return the axes with each `FlatList` settled by the classes that have its setting."""
    decided = dict(axes)
    for key, values in axes.items():
        if isinstance(values, FlatList):
            section, _, name = key.partition(".")
            owners = _owners(composer, axes, section)
            whole = any(_takes_whole(kind, node, name, list(values)) for kind, node in owners)
            decided[key] = [list(values)] if whole else list(values)
    return decided


def _owners(composer: Composer, axes: Axes, section: str) -> list[tuple[Any, dict[str, Any]]]:
    """Return each class that the section has in this sweep, with its YAML values."""
    if section not in COMPONENTS:
        return [(SECTIONS[section], {})] if section in SECTIONS else []
    keys = [key for key in ("experiment", section, f"{section}._target_") if key in axes]
    combinations = product(*(axes[key] for key in keys))
    choices = (dict(zip(keys, values, strict=True)) for values in combinations)
    return [option_of(composer, choice, section) for choice in choices]


def _takes_whole(kind: Any, node: dict[str, Any], name: str, values: list[Any]) -> bool:
    """Say whether a class takes `values` as one value of its setting `name`.

    The annotation decides if it can, and otherwise the setting's default or its name does.
    """
    parameter = inspect.signature(kind).parameters.get(name)
    try:
        annotated = kind if is_dataclass(kind) or not inspect.isclass(kind) else kind.__init__
        adapter = TypeAdapter(get_type_hints(annotated).get(name, Any))
    except (NameError, PydanticUserError):  # an annotation of a user's model that says nothing here
        adapter = TypeAdapter(Any)
    fits_whole = _fits(adapter, values)
    fits_one_by_one = bool(values) and all(_fits(adapter, value) for value in values)
    if fits_whole != fits_one_by_one:
        return fits_whole
    default = node.get(name, parameter and parameter.default)
    return isinstance(default, list | tuple) or name in _USUALLY_LISTS


def _fits(adapter: TypeAdapter, value: Any) -> bool:
    try:
        adapter.validate_python(value)
    except ValidationError:
        return False
    return True
