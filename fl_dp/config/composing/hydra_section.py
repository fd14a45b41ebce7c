"""Does for a sweep what Hydra's own launcher does for a job with the config's `hydra` section.

That is its folder, with `.hydra/` and a log, its environment, and its logging. Hydra cannot do it,
since it never sees a job's final settings, and since many jobs train as one pack.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import configure_log, env_override
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from fl_dp.config.composing.command import hydra_overrides, typed_command
from fl_dp.config.composing.composer import Tree
from fl_dp.config.composing.construct import imported
from fl_dp.config.jobs.setup import Setup
from fl_dp.errors import FlDpError, require, suggest
from fl_dp.terminal import logged_to
from fl_dp.tracking.store import hide_passwords

_DIFFERS = "???"  # Hydra's mark for a value that has yet to be given
_JOB_HOOKS = ("on_run_start", "on_run_end", "on_job_start", "on_job_end")


def adopt(config: DictConfig) -> None:
    """Refuse what the `hydra` section asks for in vain, and let settings use `${hydra:...}`."""
    advice = (
        "the store, the data and the checkpoints are found from the working folder, so it stays. "
        "The sweep's own files go to hydra.run.dir."
    )
    require(not config.hydra.job.chdir, "hydra.job.chdir", "true", advice)
    for name, node in config.hydra.callbacks.items():
        kind = imported(f"hydra.callbacks.{name}._target_", node.get("_target_"))
        for hook in _JOB_HOOKS:
            if getattr(kind, hook, None) not in (None, getattr(Callback, hook)):
                raise FlDpError(
                    f"hydra.callbacks.{name} has {hook}, but jobs train together in packs, so only "
                    "on_multirun_start and on_multirun_end are called."
                )
    HydraConfig.instance().set_config(config)


def shown_settings(config: DictConfig, setups: Sequence[Setup]) -> str:
    """Return what `--cfg` prints: a YAML document for each job, narrowed to any `--package`."""
    options = typed_command.get()
    trees = [setup.settings | setup.unread for setup in setups]
    if options.cfg == "all":
        section = _hydra_tree(_of_job(config, setups[0], 0), options.resolve)
        trees = [{"hydra": section} | tree for tree in trees]
    if options.package in (None, "_global_"):
        return _as_yaml(*trees)
    nodes: list[Any] = trees
    for name in options.package.split("."):
        sections = [node for node in nodes if isinstance(node, dict)]
        nodes = [section[name] for section in sections if name in section]
        advice = f"there is no {name}. {suggest(name, (k for node in sections for k in node))}"
        require(nodes, "--package", options.package, advice)
    if isinstance(nodes[0], dict):
        return f"# @package {options.package}\n{_as_yaml(*nodes)}"
    return "\n".join(_as_yaml(node).removesuffix("...\n").rstrip() for node in nodes)


@contextmanager
def sweep_folder(config: DictConfig, setups: Sequence[Setup], first: int = 0) -> Iterator[Path]:
    """Write the sweep's folder, and keep its log and its environment for the block.

    `first` is the number of the first job, which is not 0 in an optimising sweeper's later batches.
    """
    section = config.hydra
    of_first = _of_job(config, setups[0], first)
    folder = Path(of_first.hydra.sweep.dir)
    with flag_override(section, "readonly", False):  # for whatever else writes there
        section.sweep.dir = str(folder)
        section.runtime.output_dir = str(folder.resolve())
    try:
        if first == 0:
            shared = _shared([setup.settings for setup in setups])
            _write(folder / "multirun.yaml", {"hydra": _hydra_tree(of_first)} | shared)
            _write_config(folder, of_first, shared)
        if OmegaConf.is_interpolation(section.sweep, "subdir") or section.sweep.subdir != ".":
            _write_job_folders(folder, config, setups, first)
    except OSError as error:
        raise FlDpError(
            f"The sweep's folder cannot be written: {error}. Set hydra.run.dir to another."
        ) from error
    HydraConfig.instance().set_config(config)
    configure_log(section.job_logging, section.verbose)
    if section.verbose and not logging.getLogger().handlers:
        logging.basicConfig()
    with ExitStack() as stack:
        stack.enter_context(env_override(section.job.env_set))
        if section.runtime.choices.get("hydra/job_logging") != "disabled":
            stack.enter_context(logged_to(folder / f"{section.job.name}.log"))
        yield folder


def pack_overrides(config: DictConfig) -> tuple[str, ...]:
    """Return the overrides with which another launcher runs a pack, and spares the folder."""
    folder = QuotedString(config.hydra.sweep.dir, Quote.single).with_quotes()
    overrides = f"hydra.sweep.dir={folder}", "hydra.sweep.subdir=.", "hydra.output_subdir=null"
    preset = config.hydra.runtime.choices.experiment  # it may be what chose the launcher
    return (f"experiment={preset}", *overrides) if preset else overrides


def _of_job(config: DictConfig, setup: Setup, number: int) -> DictConfig:
    """Return the config as Hydra would have composed it for this job, and make it the current."""
    _ = OmegaConf.select(config, "hydra.run.dir", throw_on_resolution_failure=False)  # fixes ${now}
    of_job = copy.deepcopy(config)
    with flag_override(of_job, ["struct", "readonly"], False):
        OmegaConf.set_readonly(of_job.hydra, None)
        for key, value in setup.settings.items():
            of_job[key] = value
        section = of_job.hydra
        section.job.num = section.job.id = number
        section.runtime.choices.update(setup.names)
        typed = typed_command.get().overrides
        section.overrides.task = [line for line in typed if line not in hydra_overrides(config)]
        naming = section.job.config.override_dirname
        section.job.override_dirname = get_overrides_dirname(
            OverridesParser.create().parse_overrides(_overrides_of(setup)),
            naming.exclude_keys,
            naming.item_sep,
            naming.kv_sep,
        ).replace("'", "")
    HydraConfig.instance().set_config(of_job)
    return of_job


def _overrides_of(setup: Setup) -> list[str]:
    """Write the values that the sweep gave a job as overrides, with no slash in them."""
    values = {key: setup.params[key].replace("/", "_") for key in setup.axes if key in setup.params}
    return [f"{k}={QuotedString(text, Quote.single).with_quotes()}" for k, text in values.items()]


def _write_job_folders(
    folder: Path, config: DictConfig, setups: Sequence[Setup], first: int
) -> None:
    """Give each job the folder that `hydra.sweep.subdir` names, with its own settings."""
    for number, setup in enumerate(setups, first):
        of_job = _of_job(config, setup, number)
        _write_config(folder / str(of_job.hydra.sweep.subdir), of_job, setup.settings)


def _write_config(folder: Path, config: DictConfig, settings: Tree) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (name := config.hydra.output_subdir) is not None:
        section = _hydra_tree(config)
        _write(folder / name / "config.yaml", settings)
        _write(folder / name / "hydra.yaml", {"hydra": section})
        _write(folder / name / "overrides.yaml", section["overrides"]["task"])


def _hydra_tree(config: DictConfig, resolve: bool = False) -> Tree:
    """Return the `hydra` section as plain values, without the texts of its help."""
    tree: Any = OmegaConf.to_container(config.hydra, resolve=resolve, enum_to_str=True)
    return {key: node for key, node in tree.items() if key not in ("help", "hydra_help")}


def _shared(values: Sequence[Any]) -> Any:
    """Return the settings that all the jobs have, with a mark where they differ."""
    if all(value == values[0] for value in values):
        return values[0]
    if not all(isinstance(value, dict) for value in values):
        return _DIFFERS
    keys = dict.fromkeys(key for value in values for key in value)
    return {key: _shared([value.get(key, _DIFFERS) for value in values]) for key in keys}


def _as_yaml(*documents: Any) -> str:
    return hide_passwords(yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True))


def _write(file: Path, content: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(_as_yaml(content), encoding="utf-8")
