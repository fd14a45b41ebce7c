"""Turns settings that are given from Python into the same axes that the command line gives."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fl_dp.config.parsing.overrides import Axes, is_study, limited, parse
from fl_dp.errors import FlDpError

Settings = str | os.PathLike | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class FlatList(list):
    """A list that may be an axis, or one value. `decide_lists` settles which, by its setting."""


def axes_from(arguments: Iterable[Settings], keywords: Mapping[str, Any], sweeps: bool) -> Axes:
    """Turn the arguments and keywords of a function such as `fl_dp.run` into axes.

    With `sweeps`, a list of values may be an axis. Without, every setting has one value.
    """
    axes: Axes = {}
    for argument in (*arguments, keywords):
        if isinstance(argument, os.PathLike) or (isinstance(argument, str) and is_study(argument)):
            axes.setdefault("study", []).append(os.fspath(argument))
        elif isinstance(argument, str):
            axes |= parse([argument])
        elif isinstance(argument, list | tuple) and all(isinstance(m, Mapping) for m in argument):
            axes["methods"] = list(argument)
        elif isinstance(argument, Mapping):
            for key, value in _flatten(argument):
                axes[key] = _as_axis(key, value) if sweeps else [value]
        else:
            raise FlDpError(
                'Give settings as "key=value", a dict, a list of dicts or a YAML file, not a '
                f"{type(argument).__name__}."
            )
    if "dataset.frame" in axes:
        has_arrays = isinstance(axes["dataset.frame"][0], dict)
        axes.setdefault("dataset", ["arrays" if has_arrays else "table"])
    return axes


def _flatten(settings: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings with dotted keys. Rows that are given become `dataset.frame`."""
    for name, value in settings.items():
        key = section if section and name == "name" else f"{section}.{name}".lstrip(".")
        if key in ("data", "dataset") and hasattr(value, "columns"):
            yield "dataset.frame", value
        elif key == "data" and isinstance(value, Mapping):
            yield "dataset.frame", {str(name): as_array(item, name) for name, item in value.items()}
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
    """Wrap a PyTorch module that is already built. Its class or a name passes as it is."""
    if isinstance(value, type) or not hasattr(value, "state_dict"):
        return _plain(value)
    from fl_dp.models.adapters import Instance

    return Instance(value)


def as_array(value: Any, name: str) -> np.ndarray:
    """Turn a tensor or anything like an array into a NumPy array. An error calls it `name`."""
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise FlDpError(f"{name} cannot be read as an array: {error}") from error


def _plain(value: Any) -> Any:
    """Turn NumPy's values, tuples, ranges and paths into the plain values that YAML has."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, range):
        return limited(repr(value), value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_axis(key: str, value: Any) -> list[Any]:
    """Return a setting's values in a sweep, as a `FlatList` where its key alone cannot tell."""
    if not isinstance(value, list) or key.startswith("tune.space."):
        return [value]
    if "." not in key or key.endswith("._target_") or any(isinstance(v, list) for v in value):
        return value
    return [value] if key.count(".") > 1 else FlatList(value)


def tracking_from(
    arguments: Iterable[Settings], keywords: Mapping[str, Any], experiment: str | None = None
) -> tuple[str | None, str]:
    """Return the store's address and the experiment's name. Any other setting is refused."""
    axes = axes_from(arguments, keywords, sweeps=False)
    settings = {key: values[0] for key, values in axes.items()}
    uri = settings.pop("tracking.uri", None)
    preset = settings.pop("experiment", None)
    named = settings.pop("tracking.experiment", None)
    if settings:
        raise FlDpError(f"{min(settings)}: only tracking.uri and tracking.experiment apply here.")
    return uri, str(experiment or named or preset or "fl_dp")
