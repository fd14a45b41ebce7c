"""Settings given from Python, as the same axes that the command line gives."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fl_dp.config.overrides import Axes, parse
from fl_dp.errors import FlDpError
from fl_dp.tracking.store import Store

Settings = str | Mapping[str, Any]

# One value of these is itself a list, so only a list of lists sweeps them.
_LISTS = ("protected", "privileged", "features", "drop", "hidden", "class_weights")


def axes_from(arguments: Iterable[Settings], keywords: Mapping[str, Any], sweeps: bool) -> Axes:
    axes: Axes = {}
    for given in (*arguments, keywords):
        if isinstance(given, str):
            axes |= parse([given])
        elif isinstance(given, Mapping):
            for key, value in _flatten(given):
                axes[key] = value if sweeps and _is_axis(key, value) else [value]
        else:
            raise FlDpError(
                f'Give settings as "key=value" or a dict, not a {type(given).__name__}.'
            )
    if "dataset.frame" in axes:
        axes.setdefault("dataset", ["table"])
    return axes


def _flatten(settings: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = section if section and name == "name" else f"{section}.{name}".lstrip(".")
        if key in ("data", "dataset") and hasattr(value, "columns"):
            yield "dataset.frame", value
        elif key == "data":
            raise FlDpError(
                "data takes a DataFrame. For a file, set dataset=table and dataset.path."
            )
        elif isinstance(value, Mapping) and "." not in key:
            yield from _flatten(value, key)
        else:
            yield key, _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_axis(key: str, value: Any) -> bool:
    if not isinstance(value, list):
        return False
    holds_a_list = key.rpartition(".")[2] in _LISTS or key.count(".") > 1
    return not holds_a_list or any(isinstance(item, list) for item in value)


def store_from(
    arguments: Iterable[Settings], keywords: Mapping[str, Any], experiment: str | None = None
) -> Store:
    """The store that the `tracking` settings name."""
    given = {key: values[0] for key, values in axes_from(arguments, keywords, False).items()}
    uri, preset = given.pop("tracking.uri", None), given.pop("experiment", None)
    named = given.pop("tracking.experiment", None)
    if given:
        raise FlDpError(f"{min(given)}: only tracking.uri and tracking.experiment apply here.")
    return Store.at(uri, str(experiment or named or preset or "fl_dp"))
