"""Passes the command line through Hydra, and reads what Hydra hands to a sweeper."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import hydra
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from fl_dp.config import CONF
from fl_dp.config.composing.composer import CONFIG_ERRORS, brief
from fl_dp.config.parsing.overrides import Axes, for_hydra, is_study, parse
from fl_dp.errors import FlDpError

_FLAGS_WITH_A_VALUE = (
    *("--cfg", "-c", "--package", "-p", "--info", "-i"),
    *("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"),
)


def run_hydra(arguments: list[str], task: Callable[[Any], object]) -> None:
    """Run Hydra on the command line's arguments. Another launcher calls `task` for each pack."""
    sys.argv[1:] = _for_hydra(arguments)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and not Hydra's printer
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(task)()
    except CONFIG_ERRORS as error:
        raise FlDpError(brief(error)) from error


def _for_hydra(arguments: list[str]) -> list[str]:
    """Rewrite the arguments for Hydra's parser, which wants the flags first."""
    flags, overrides = [], []
    rest = iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            overrides.append(argument)
        elif argument == "--dry-run":
            overrides.append("dry_run=true")
        elif argument in _FLAGS_WITH_A_VALUE:
            value = next(rest, "all")
            if argument in ("--cfg", "-c") and value == "job":
                overrides.append("dry_run=settings")
            else:
                flags += [argument, value]
        else:
            flags.append(argument)
    for study in filter(is_study, overrides):
        from fl_dp.config.parsing.study_file import read_study

        flags = [f"--config-dir={d}" for d in read_study(study).get("config_dir", ())] + flags
    return flags + [for_hydra(override) for override in overrides]


def typed_axes(config: DictConfig, arguments: list[str]) -> Axes:
    """Return the axes on the command line, including those typed as hydra.sweeper.params.KEY."""
    params: Any = OmegaConf.to_container(config.hydra.sweeper.params)
    typed = [line for line in config.hydra.overrides.hydra if "hydra.sweeper.params." in line]
    axes = [line.partition("hydra.sweeper.params.")[2].partition("=")[0] for line in typed]
    return parse([*(f"{key}={params[key]}" for key in axes if key in params), *arguments])


def completed(jobs: Sequence[Sequence[str]], values: Sequence[object]) -> list[JobReturn]:
    """Return what a launcher owes its sweeper: each job's overrides with its value."""
    results = [JobReturn(overrides=job, status=JobStatus.COMPLETED) for job in jobs]
    for result, value in zip(results, values, strict=True):
        result.return_value = value
    return results
