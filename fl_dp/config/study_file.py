"""A study's YAML file, or a run's stored config.yaml, as the axes that Python would give."""

import re
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from fl_dp.config.overrides import Axes
from fl_dp.config.python import axes_from
from fl_dp.errors import FlDpError

_PATHS = ("dataset.path", "dataset.test_path", "report.out", "config_dir")
_SQLITE = "sqlite:///"
_TAG = "tag:yaml.org,2002:"
# As on the command line: 1e-5 is a number, and yes, 010 and 2020-01-01 are text.
_SCALARS = {
    "null": r"~|null|",
    "bool": r"[Tt]rue|[Ff]alse",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf",
    "merge": r"<<",
}


class Written(Axes):
    """The settings of a method or a baseline, which are axes already."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"^({form})$")) for kind, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(f"{key.value} is given twice", key.start_mark)
        return super().construct_mapping(node, deep)


def read_study(path: str | Path) -> Axes:
    file = Path(path).expanduser()
    try:
        with file.open("rb") as content:
            tree = yaml.load(content, _Loader)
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
    if "decision" not in tree:  # release b20e0ed stored it, and had no other recipe
        tree["recipe"] = "fixed"
    axes = axes_from([tree], {}, sweeps=False)
    for key in axes.keys() & _PATHS:
        if axes[key][0] and (beside := folder / axes[key][0]).exists():
            axes[key] = [str(beside)]
    unread = [k for k in axes if k.startswith(("privacy.", "epsilon")) and axes[k] == [None]]
    return {key: values for key, values in axes.items() if key not in unread}
