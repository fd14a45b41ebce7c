"""Passes the command line through Hydra, and reads what Hydra hands to a sweeper."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from fl_dp.config import CONF, GROUPS
from fl_dp.config.composing.composer import CONFIG_ERRORS, brief
from fl_dp.config.parsing.overrides import Axes, for_hydra, is_study, parse
from fl_dp.errors import FlDpError, require

# The flags and overrides as they were typed. Hydra hands its sweeper only the rewritten overrides.
typed_command: ContextVar[Namespace] = ContextVar("typed_command")

_ONE_GROUPS_OPTION = re.compile(rf"({'|'.join(GROUPS)}|hydra/\w+)=\w+")


def run_hydra(arguments: list[str], task: Callable[[Any], object]) -> None:
    """Run Hydra on the command line's arguments. Another launcher calls `task` for each pack."""
    parser = get_args_parser()
    parser.add_argument("--dry-run", action="store_true")
    parser.usage = "fl-dp [FLAGS] [key=value ...]; see --help, and --hydra-help for the flags"
    options = parser.parse_intermixed_args(arguments)
    _refuse_flags(options)
    typed_command.set(options)
    if options.shell_completion:
        _prepare_completion(options.overrides)
    else:
        sys.argv[1:] = _for_hydra(options)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and not Hydra's printer
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(task)()
    except CONFIG_ERRORS as error:
        raise FlDpError(brief(error)) from error
    finally:
        HydraConfig.instance().cfg = None


def _refuse_flags(options: Namespace) -> None:
    """Refuse the flags that cannot work, or that Hydra would answer with a traceback."""
    if options.experimental_rerun:
        raise FlDpError(
            "--experimental-rerun: fl_dp stores no pickled config. Give the config.yaml of a run "
            "in place of the settings, with rerun=true."
        )
    advice = "fl_dp has one primary config. Put your settings in a study's file, or in a preset."
    is_ours = options.config_name in (None, "config", "config.yaml")
    require(is_ours, "--config-name", options.config_name, advice)
    if folder := options.config_path:
        advice = "it needs a whole copy of fl_dp's conf/. To add your own files, use --config-dir."
        is_whole = all(Path(folder, name).exists() for name in ("config.yaml", "hydra"))
        require(is_whole, "--config-path", folder, advice)
    if options.resolve and not (options.cfg or options.help):
        raise FlDpError("--resolve goes with --cfg or --help, as in --cfg job --resolve.")
    if options.package and not options.cfg:
        raise FlDpError("--package goes with --cfg, as in --cfg job --package training.")
    shows = [bool(options.cfg), bool(options.info), options.shell_completion]
    if sum(shows) > 1 or (options.run and options.multirun):
        raise FlDpError("Give one of --cfg, --info and -sc, and one of --run and --multirun.")
    advice = "every command is a sweep, which may have one job. Leave hydra.mode unset."
    sets_run = any(line.lstrip("+") == "hydra.mode=RUN" for line in options.overrides)
    require(not sets_run, "hydra.mode", "RUN", advice)


def _prepare_completion(requests: list[str]) -> None:
    """Check what `-sc` is asked for, and leave in the line to complete only what Hydra can read."""
    request = " ".join(requests)
    if not re.fullmatch("(install|uninstall|query)=(bash|zsh|fish)", request):
        raise FlDpError(f"-sc {request}: give install=SHELL or uninstall=SHELL: bash, zsh or fish.")
    sys.argv[:] = ["fl-dp", "-sc", request]  # no shell can complete `python -m fl_dp`
    if request.startswith("query"):
        *earlier, last = os.environ.get("COMP_LINE", "fl-dp ").split(" ")
        choices = filter(_ONE_GROUPS_OPTION.fullmatch, earlier)
        if last.startswith("-"):
            raise SystemExit(0)
        os.environ["COMP_LINE"] = " ".join(["fl-dp", *choices, last])


def _for_hydra(options: Namespace) -> list[str]:
    """Write the command line again, with overrides that Hydra accepts."""
    overrides = list(options.overrides)
    flags = {
        name: getattr(options, name)
        for name in ("help", "hydra_help", "info", "config_dir", "cfg", "package", "resolve")
    }
    if options.config_path:  # Hydra would look for a relative one beside fl_dp's code
        flags["config_path"] = Path(options.config_path).resolve()
    if options.cfg in ("job", "all") and not options.help:  # only the sweeper knows the jobs
        overrides.append("dry_run=settings")
        flags |= dict.fromkeys(("cfg", "package", "resolve"))
    elif options.dry_run:
        overrides.append("dry_run=true")
    for study in filter(is_study, overrides):
        from fl_dp.config.parsing.study_file import read_study

        for folder in read_study(study).get("config_dir", ()):
            flags["config_dir"] = options.config_dir or folder
    written = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in flags.items()
        if value
    ]
    if options.cfg == "hydra":  # Hydra would refuse a sweep's values here
        overrides = [line for line in overrides if _concerns_hydra(line)]
    return written + [for_hydra(override) for override in overrides]


def _concerns_hydra(override: str) -> bool:
    is_hydras = override.lstrip("+~").startswith(("hydra.", "hydra/"))
    return is_hydras or bool(_ONE_GROUPS_OPTION.fullmatch(override.lstrip("+")))


def hydra_overrides(config: DictConfig) -> list[str]:
    """Return the overrides of the `hydra` section as they were typed, with any ${...} kept."""
    lines: Any = OmegaConf.to_container(config.hydra.overrides.hydra)
    return lines


def search_path_overrides(config: DictConfig) -> list[str]:
    """Return the overrides of `hydra.searchpath`, which each job's composition needs too."""
    typed = hydra_overrides(config)
    return [line for line in typed if line.lstrip("+").startswith("hydra.searchpath=")]


def typed_axes(config: DictConfig, arguments: list[str]) -> Axes:
    """Return the axes on the command line, including those typed as hydra.sweeper.params.KEY."""
    params: Any = OmegaConf.to_container(config.hydra.sweeper.params)
    typed = [line for line in hydra_overrides(config) if "hydra.sweeper.params." in line]
    axes = [line.partition("hydra.sweeper.params.")[2].partition("=")[0] for line in typed]
    return parse([*(f"{key}={params[key]}" for key in axes if key in params), *arguments])


def completed(jobs: Sequence[Sequence[str]], values: Sequence[object]) -> list[JobReturn]:
    """Return what a launcher owes its sweeper: each job's overrides with its value."""
    results = [JobReturn(overrides=job, status=JobStatus.COMPLETED) for job in jobs]
    for result, value in zip(results, values, strict=True):
        result.return_value = value
    return results
