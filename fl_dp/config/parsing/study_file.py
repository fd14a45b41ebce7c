"""Reads a study's YAML file, or a run's stored config.yaml, into axes."""

import sys
from pathlib import Path
from typing import Any

import yaml

from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.plain_yaml import PlainLoader
from fl_dp.config.parsing.python import FlatList, axes_from
from fl_dp.errors import FlDpError
from fl_dp.tracking.formats import upgraded_config
from fl_dp.tracking.sqlite import SQLITE

_PATHS = ("dataset.path", "dataset.test_path", "report.out", "config_dir")


class Written(Axes):
    """The settings of a method or a baseline from a study's file, which are axes already."""


def read_study(path: str | Path) -> Axes:
    """Read a study's file or a run's config.yaml. Paths in it are relative to its folder."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as content:
            tree = yaml.load(content, PlainLoader)
    except (OSError, yaml.YAMLError) as error:
        raise FlDpError(f"The study cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise FlDpError(f"{file} is no study: it needs settings, as in `epsilon: [1, 10]`.")
    if _is_stored(tree):
        return _axes_of_run(upgraded_config(tree), file.parent)
    if any(file.parent.glob("*.py")) and str(file.parent.resolve()) not in sys.path:
        sys.path.append(str(file.parent.resolve()))  # for the classes that it names
    defaults: Axes = {"report": [True]}
    if "experiment" not in tree:
        defaults["name"] = [file.stem]
    return defaults | _axes(tree, file.parent)


def _axes(tree: dict[str, Any], folder: Path) -> Axes:
    """Turn YAML settings into axes.

    Text for a key outside any section is read as on the command line, as in `seed: range(5)`.
    """

    def is_override(key: str, value: object) -> bool:
        return isinstance(value, str) and "." not in key and key not in ("name", *_PATHS)

    settings = [f"{k}={v}" if is_override(str(k), v) else {str(k): v} for k, v in tree.items()]
    axes = axes_from(settings, {}, sweeps=True)
    if isinstance(positives := axes.get("dataset.positive"), FlatList):
        axes["dataset.positive"] = [list(positives)]
    for key, values in axes.items():
        values[:] = [_located(key, value, folder) for value in values]  # a `FlatList` stays one
    return axes


def _located(key: str, value: Any, folder: Path) -> Any:
    """Return a setting's value with any path in it resolved against `folder`."""
    if isinstance(value, dict) and key in ("methods", "baselines"):
        return Written(_axes(value, folder))
    if isinstance(value, dict) and "." not in key:
        return {name: _located(f"{key}.{name}", item, folder) for name, item in value.items()}
    if key in _PATHS and isinstance(value, str) and not value.startswith(("${", "hf://")):
        return str(folder / Path(value).expanduser())
    if key == "tracking.uri" and str(value).startswith(SQLITE):
        return f"{SQLITE}{folder / Path(value.removeprefix(SQLITE)).expanduser()}"
    return value


def _is_stored(tree: dict[str, Any]) -> bool:
    """Say whether a file is a run's config.yaml, which alone spells out all of these keys."""
    training = tree.get("training")
    whole = isinstance(training, dict) and {"lr", "l2", "class_weights"} <= training.keys()
    return whole and {"engine", "local_metrics", "audit", "privacy"} <= tree.keys()


def _axes_of_run(tree: dict[str, Any], folder: Path) -> Axes:
    """Turn a run's config.yaml into the axes of one job.

    Its paths stay relative to the working folder, unless the data lies beside the file.
    """
    tree.pop("tune", None)  # what it chose stands in the other settings
    axes = axes_from([tree], {}, sweeps=False)
    for key in axes.keys() & _PATHS:
        if axes[key][0] and (beside := folder / axes[key][0]).exists():
            axes[key] = [str(beside)]
    unread = [k for k in axes if k.startswith(("privacy.", "epsilon")) and axes[k] == [None]]
    return {key: values for key, values in axes.items() if key not in unread}
