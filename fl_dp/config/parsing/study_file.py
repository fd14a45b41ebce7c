"""A study's YAML file, or a run's stored config.yaml, as the axes that Python would give."""

import sys
from pathlib import Path
from typing import Any

import yaml

from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.plain_yaml import PlainLoader
from fl_dp.config.parsing.python import FlatList, axes_from
from fl_dp.errors import FlDpError

_PATHS = ("dataset.path", "dataset.test_path", "report.out", "config_dir")
_SQLITE = "sqlite:///"


class Written(Axes):
    """The settings of a method or a baseline, which are axes already."""


def read_study(path: str | Path) -> Axes:
    file = Path(path).expanduser()
    try:
        with file.open("rb") as content:
            tree = yaml.load(content, PlainLoader)
    except (OSError, yaml.YAMLError) as error:
        raise FlDpError(f"The study cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise FlDpError(f"{file} is no study: it needs settings, as in `epsilon: [1, 10]`.")
    if _is_stored(tree):
        return _of_a_run(tree, file.parent)
    if any(file.parent.glob("*.py")) and str(file.parent.resolve()) not in sys.path:
        sys.path.append(str(file.parent.resolve()))  # for the classes that it names
    usual: Axes = {"report": [True]} | ({} if "experiment" in tree else {"name": [file.stem]})
    return usual | _axes(tree, file.parent)


def _axes(tree: dict[str, Any], folder: Path) -> Axes:
    """Text for a key of no section is read as on the command line, as in `seed: range(5)`."""

    def typed(key: str, value: object) -> bool:
        return isinstance(value, str) and "." not in key and key not in ("name", *_PATHS)

    each = [f"{k}={v}" if typed(str(k), v) else {str(k): v} for k, v in tree.items()]
    axes = axes_from(each, {}, sweeps=True)
    if isinstance(joined := axes.get("dataset.positive"), FlatList):
        axes["dataset.positive"] = [list(joined)]
    for key, values in axes.items():
        values[:] = [_located(key, value, folder) for value in values]
    return axes


def _located(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, dict) and key in ("methods", "baselines"):
        return Written(_axes(value, folder))
    if isinstance(value, dict) and "." not in key:
        return {name: _located(f"{key}.{name}", each, folder) for name, each in value.items()}
    if key in _PATHS and isinstance(value, str) and not value.startswith("${"):
        return str(folder / Path(value).expanduser())
    if key == "tracking.uri" and str(value).startswith(_SQLITE):
        return f"{_SQLITE}{folder / Path(value.removeprefix(_SQLITE)).expanduser()}"
    return value


def _is_stored(tree: dict[str, Any]) -> bool:
    """Only a run's own file spells out all of these."""
    training = tree.get("training")
    whole = isinstance(training, dict) and {"lr", "l2", "class_weights"} <= training.keys()
    return whole and {"engine", "local_metrics", "audit", "privacy"} <= tree.keys()


def _of_a_run(tree: dict[str, Any], folder: Path) -> Axes:
    """One job. Its paths were typed in a working folder, unless the data now lies beside it."""
    tree.pop("tune", None)  # what it chose stands in the other settings
    if "decision" not in tree:  # b20e0ed stored it, and behaved as these later settings do
        tree["training"]["average"], tree["dataset"]["coarsen"] = 0, False
    axes = axes_from([tree], {}, sweeps=False)
    for key in axes.keys() & _PATHS:
        if axes[key][0] and (beside := folder / axes[key][0]).exists():
            axes[key] = [str(beside)]
    unread = [k for k in axes if k.startswith(("privacy.", "epsilon")) and axes[k] == [None]]
    return {key: values for key, values in axes.items() if key not in unread}
