"""Composes the YAML files with Hydra, once for each choice of the groups' options.

A composition takes longer than a small job trains, so those of fl_dp's own files are kept on disk.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import hydra
import omegaconf
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fl_dp.cache import remembered
from fl_dp.config import COMPONENTS, CONF, GROUPS
from fl_dp.errors import FlDpError, require, suggest
from fl_dp.identity import digest

Tree = dict[str, Any]

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError)
_SWEEPER_KEYS = ("_target_", "params", "extras", "parts", "baselines", "max_batch_size")


class Composer:
    """Hydra's config loader with a cache. `choices` always maps a group to its chosen option."""

    def __init__(self, loader: ConfigLoader, overrides: Sequence[str] = ()) -> None:
        self.loader = loader
        self.overrides = list(overrides)  # for every composition, such as of hydra.searchpath
        self._composed: dict[tuple[str, ...], tuple[Tree, Tree]] = {}
        self._options: dict[str, list[str]] = {}  # Hydra is slow to list a group's

    @classmethod
    def standalone(cls, config_dir: str | Path | None = None) -> "Composer":
        """Make a composer that leaves Hydra's global state alone, and so works in another app."""
        setup_globals()
        search_path = create_config_search_path(str(CONF))
        if config_dir is not None:
            require(Path(config_dir).is_dir(), "config_dir", config_dir, "there is no such folder.")
            folder = f"file://{Path(config_dir).resolve()}"
            search_path.prepend("user", folder, SearchPathQuery(provider="schema"))
        return cls(ConfigLoaderImpl(search_path))

    def options(self, group: str) -> list[str]:
        """List a group's options, the user's own too."""
        config = "config" if self.overrides else None  # which is slower, and finds more folders
        return self.loader.get_group_options(group, config_name=config, overrides=self.overrides)

    def check_option(self, group: str, name: object, besides: str = "") -> None:
        """Refuse a name that is no option of the group. `besides` goes before the error's words."""
        if name not in self._options.get(group, ()):
            self._options[group] = self.options(group)
        if name not in (options := self._options[group]):
            raise FlDpError(
                f"{group}={name}: {besides}no such option. {suggest(str(name), options)}"
            )

    def settings(self, choices: Tree) -> Tree:
        """Return a copy of the composed settings, not interpolated. Each group has its `name`."""
        return _copied(self._compose(choices)[0])

    def sweeper(self, choices: Tree) -> Tree:
        """Return the `hydra.sweeper` section, in which a preset has its grids."""
        return self._compose(choices)[1]

    def task(self, name: object) -> Tree:
        """Return the values in a file of conf/task/."""
        self.check_option("task", name)
        return self._load((f"+task={name}",))[0]["task"]

    def named_grid(self, group: str, name: str) -> str:
        """Return the values in a file such as conf/epsilon/amiri2022.yaml."""
        self.check_option(group, name, "not a number, and ")
        return str(self._load((f"+{group}={name}",))[1]["params"][group])

    def _compose(self, choices: Tree) -> tuple[Tree, Tree]:
        chosen = {group: choices[group] for group in GROUPS if choices.get(group) is not None}
        overrides = tuple(f"{group}={name}" for group, name in chosen.items())
        if overrides not in self._composed:
            for group, name in chosen.items():
                self.check_option(group, name)
        return self._load(overrides)

    def _load(self, overrides: tuple[str, ...]) -> tuple[Tree, Tree]:
        if overrides not in self._composed:
            compose = partial(self._compose_with_hydra, overrides)
            if self._reads_only_stock_files(overrides):
                name = f"compositions/{digest(self._stock_digest, overrides)}"
                self._composed[overrides] = tuple(remembered(name, compose))
            else:
                self._composed[overrides] = compose()
        return self._composed[overrides]

    def _compose_with_hydra(self, overrides: tuple[str, ...]) -> tuple[Tree, Tree]:
        try:
            config = self.loader.load_configuration(
                "config", [*overrides, *self.overrides], RunMode.MULTIRUN
            )
        except CONFIG_ERRORS as error:
            raise FlDpError(brief(error)) from error
        return _split(config)

    def _reads_only_stock_files(self, overrides: tuple[str, ...]) -> bool:
        """Whether a composition reads only fl_dp's conf/: no user's folder, no config store."""
        places = [source.path for source in self.loader.get_sources()]
        files = (CONF / f"{line.lstrip('+').replace('=', '/')}.yaml" for line in overrides)
        stock_places = ["hydra.conf", str(CONF), ""]  # the last is the config store
        return places == stock_places and not self.overrides and all(map(Path.exists, files))

    @cached_property
    def _stock_digest(self) -> str:
        """A digest of all that such a composition depends on: those files, this code and Hydra."""
        files = [*sorted(CONF.rglob("*.yaml")), Path(__file__)]
        contents = [(file.parts[-2:], file.read_text("utf-8")) for file in files]
        return digest(contents, COMPONENTS, hydra.__version__, omegaconf.__version__)


def _copied(node: Any) -> Any:
    """Copy nested dicts and lists, several times faster than `copy.deepcopy`."""
    if isinstance(node, dict):
        return {key: _copied(value) for key, value in node.items()}
    return [_copied(value) for value in node] if isinstance(node, list) else node


def _split(config: DictConfig) -> tuple[Tree, Tree]:
    """Check a composed config, and split it into the settings and the `hydra.sweeper` section."""
    tree = cast(Tree, OmegaConf.to_container(config))
    section = tree.pop("hydra")
    choices = section["runtime"]["choices"]
    for group in COMPONENTS:
        advice = f"choose it in the defaults list, with `- override /{group}: {tree[group]}`."
        require(isinstance(tree[group], dict), group, tree[group], advice)
        if group == "encoder" and "name" in tree[group]:  # `name` is about to hold the option
            tree[group]["model"] = tree[group].pop("name")
        tree[group] = {"name": choices[group], **tree[group]}
    advice = "start the preset's file with the line `# @package _global_`."
    require("experiment" not in tree, "experiment", choices["experiment"], advice)
    for key in section["sweeper"].keys() - _SWEEPER_KEYS:
        raise FlDpError(f"hydra.sweeper.{key}: no such key. {suggest(key, _SWEEPER_KEYS)}")
    tree["experiment"] = choices["experiment"]
    return tree, section["sweeper"]


def brief(error: Exception) -> str:
    """Return Hydra's message without its list of search paths."""
    return str(error).split("Config search path")[0].strip().replace("\n\t", " ")
