"""The command line's way through Hydra, and what Hydra hands to a sweeper."""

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

_TAKES_A_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i", "--config-dir", "-cd")
_ALSO_TAKES_ONE = ("--config-path", "-cp", "--config-name", "-cn")


def run_hydra(arguments: list[str], task: Callable[[Any], object]) -> None:
    sys.argv[1:] = _for_hydra(arguments)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and not Hydra's printer
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(task)()
    except CONFIG_ERRORS as error:
        raise FlDpError(brief(error)) from error


def _for_hydra(arguments: list[str]) -> list[str]:
    """Flags first, since Hydra's parser wants all the overrides together."""
    flags, overrides, rest = [], [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            overrides.append(argument)
        elif argument == "--dry-run":
            overrides.append("dry_run=true")
        elif argument in (*_TAKES_A_VALUE, *_ALSO_TAKES_ONE):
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
    """The axes on the command line, those given as hydra.sweeper.params too."""
    params: Any = OmegaConf.to_container(config.hydra.sweeper.params)
    typed = [line for line in config.hydra.overrides.hydra if "hydra.sweeper.params." in line]
    axes = [line.partition("hydra.sweeper.params.")[2].partition("=")[0] for line in typed]
    return parse([*(f"{key}={params[key]}" for key in axes if key in params), *arguments])


def completed(jobs: Sequence[Sequence[str]], values: Sequence[object]) -> list[JobReturn]:
    returns = [JobReturn(overrides=job, status=JobStatus.COMPLETED) for job in jobs]
    for each, value in zip(returns, values, strict=True):
        each.return_value = value
    return returns
