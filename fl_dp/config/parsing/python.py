"""Settings given from Python, as the same axes that the command line gives."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fl_dp.config.parsing.overrides import Axes, is_study, limited, parse
from fl_dp.errors import FlDpError

Settings = str | os.PathLike | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class FlatList(list):
    """An axis, or one value of a setting that takes a list. The setting's class will tell."""


def axes_from(arguments: Iterable[Settings], keywords: Mapping[str, Any], sweeps: bool) -> Axes:
    axes: Axes = {}
    for given in (*arguments, keywords):
        if isinstance(given, os.PathLike) or (isinstance(given, str) and is_study(given)):
            axes.setdefault("study", []).append(os.fspath(given))
        elif isinstance(given, str):
            axes |= parse([given])
        elif isinstance(given, list | tuple) and all(isinstance(each, Mapping) for each in given):
            axes["methods"] = list(given)
        elif isinstance(given, Mapping):
            for key, value in _flatten(given):
                axes[key] = _as_axis(key, value) if sweeps else [value]
        else:
            raise FlDpError(
                'Give settings as "key=value", a dict, a list of dicts or a YAML file, not a '
                f"{type(given).__name__}."
            )
    if "dataset.frame" in axes:
        axes.setdefault(
            "dataset", ["arrays" if isinstance(axes["dataset.frame"][0], dict) else "table"]
        )
    return axes


def _flatten(settings: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = section if section and name == "name" else f"{section}.{name}".lstrip(".")
        if key in ("data", "dataset") and hasattr(value, "columns"):
            yield "dataset.frame", value
        elif key == "data" and isinstance(value, Mapping):
            yield "dataset.frame", {str(name): as_array(each, name) for name, each in value.items()}
        elif key == "data":
            raise FlDpError(
                "data takes a DataFrame, or a dict of arrays with `inputs` and `labels`. For a "
                "file, set dataset.path, and dataset=table or arrays."
            )
        elif key in ("model", "model._target_") and not isinstance(value, Mapping):
            many = isinstance(value, list | tuple)
            yield key, list(map(_model, value)) if many else _model(value)
        elif key == "methods" and not isinstance(value, list | tuple):
            raise FlDpError("methods: give a list, each with a `name` and its own settings.")
        elif key in ("methods", "baselines") and isinstance(value, list | tuple):
            yield key, list(value)
        elif isinstance(value, Mapping) and "." not in key:
            yield from _flatten(value, key)
        else:
            yield key, _plain(value)


def _model(value: Any) -> Any:
    if isinstance(value, type) or not hasattr(value, "state_dict"):
        return _plain(value)
    from fl_dp.models.adapters import Instance

    return Instance(value)


def as_array(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise FlDpError(f"{name} cannot be read as an array: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [
            _plain(item)
            for item in (limited(repr(value), value) if isinstance(value, range) else value)
        ]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_axis(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or key.startswith("tune.space."):
        return [value]
    if "." not in key or key.endswith("._target_") or any(isinstance(v, list) for v in value):
        return value
    return [value] if key.count(".") > 1 else FlatList(value)


def tracking_from(
    arguments: Iterable[Settings], keywords: Mapping[str, Any], experiment: str | None = None
) -> tuple[str | None, str]:
    """The store's address and the experiment's name, from the `tracking` settings."""
    given = {key: values[0] for key, values in axes_from(arguments, keywords, False).items()}
    uri, preset = given.pop("tracking.uri", None), given.pop("experiment", None)
    named = given.pop("tracking.experiment", None)
    if given:
        raise FlDpError(f"{min(given)}: only tracking.uri and tracking.experiment apply here.")
    return uri, str(experiment or named or preset or "fl_dp")
