"""The trials that `tune=grid` runs for one point of a sweep."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, cast

import numpy as np

from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import MOST_JOBS
from fl_dp.config.tune import GridSearch, Trial
from fl_dp.errors import FlDpError, require
from fl_dp.federated.automatic import DELTA, RATE
from fl_dp.identity import digest
from fl_dp.tracking.params import read, spell

_TRIALS = 18  # in a default search, however many settings it has


class Search(NamedTuple):
    """The trials of one point of a sweep, and the values that they try for each key."""

    axes: dict[str, list[Any]]
    trials: list[tuple[dict[str, Any], Setup]]  # each with its values of the axes
    shares_noise: bool


def searches(setups: Iterable[Setup]) -> dict[Setup, Search]:
    """Return the search of each job that is tuned. Jobs that differ only in seed share one."""
    firsts: dict[object, Setup] = {}
    first_of = {
        setup: firsts.setdefault((setup.key(but="seed"), setup.job.seed is None), setup)
        for setup in setups
        if isinstance(setup.tune, GridSearch)
    }
    spaces = {setup: _space(setup, cast(GridSearch, setup.tune)) for setup in firsts.values()}
    if (count := sum(math.prod(map(len, axes.values())) for axes in spaces.values())) > MOST_JOBS:
        raise FlDpError(
            f"tune=grid: the sweep has {count:,} trials, and the limit is {MOST_JOBS:,}. Give "
            "fewer values in tune.space, or split the sweep."
        )
    search_of = {s: _search(s, cast(GridSearch, s.tune), axes) for s, axes in spaces.items()}
    return {setup: search_of[first] for setup, first in first_of.items()}


def _space(setup: Setup, tune: GridSearch) -> dict[str, list[Any]]:
    """Return the values to try for each key, without the keys that make the job a baseline."""
    advice = "tuning chooses on validation rows; give a share above 0."
    require(setup.validation.validation_fraction, "dataset.validation_fraction", 0, advice)
    pinned = set(setup.pinned)
    axes = {k: values for k, values in tune.axes.items() if not {k, k.partition(".")[0]} & pinned}
    for key in axes:
        advice = f"{key} is also set for the sweep; give it in one place."
        require(key not in setup.axes, f"tune.space.{key}", axes[key], advice)
    return axes if tune.axes else _default_axes(setup)


def _search(setup: Setup, tune: GridSearch, axes: dict[str, list[Any]]) -> Search:
    shares_noise = tune.noise == "shared" and setup.job.seed is not None
    trials: dict[object, tuple[dict[str, Any], Setup]] = {}
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        trial = setup.vary(
            values
            | {"seed": tune.seed, "audit": "none", "local_metrics": False}
            | _secret_defaults(setup)
        )
        trial = replace(trial, tune=Trial(tune.seed), names=trial.names | {"tune": "trial"})
        if not shares_noise:  # but every trial has the same clients and first weights
            seed = None if setup.job.seed is None else _seed_of(trial)
            trial = replace(trial, job=replace(trial.job, seed=seed, setup_seed=tune.seed))
        trials.setdefault(trial.key(), (values, trial))  # a job may ignore one of the axes
    ignored = [key for key in axes if all(_ignores(t, key) for _, t in trials.values())]
    kept = [
        ({key: value for key, value in values.items() if key not in ignored}, trial)
        for values, trial in trials.values()
    ]
    return Search({key: axes[key] for key in axes if key not in ignored}, kept, shares_noise)


def _secret_defaults(setup: Setup) -> dict[str, Any]:
    """Return the defaults that `seed=null` gave a job. Its trials are built with a seed."""
    if setup.job.seed is not None:
        return {}
    keys = "dataset.split", "dataset.schema", "decision.private"
    return {key: read(setup.params[key]) for key in keys if key in setup.params}


def _seed_of(trial: Setup) -> int:
    """Derive a trial's seed from its settings, so that its noise is independent of the others'."""
    settled = {DELTA: spell(trial.job.privacy.delta)} if trial.identifying[DELTA] == "auto" else {}
    return int(digest(trial.identifying | settled)[:12], 16)


def _ignores(setup: Setup, key: str) -> bool:
    section, _, name = key.partition(".")
    unread = section == "privacy" and name not in setup.assembly.reads
    return unread or key in setup.ignored or setup.params.get(key, "null") == "null"


def _default_axes(setup: Setup) -> dict[str, list[Any]]:
    """Return a grid around the job's defaults. A setting that the user gave is not searched."""
    job, assembly = setup.job, setup.assembly
    advice = f"{setup.typed('algorithm')} has no rate or clip norm to tune."
    require(not assembly.parts.estimator, "tune", "grid", advice)
    rate = 0.125 if RATE in job.automatic else job.training.lr
    spans = {"training.lr": (rate / 27, rate * 9)}
    if assembly.parts.solver:  # it takes no steps
        spans = {"training.l2": (job.training.l2 / 100, job.training.l2 * 100)}
    elif "clip_norm" in assembly.reads and (assembly.clips or assembly.private):
        spans["privacy.clip_norm"] = job.privacy.clip_norm / 4, job.privacy.clip_norm * 4
    fixed = [key for key in spans if key in setup.axes]
    advice = f"you have set {' and '.join(fixed)}, so name the settings to tune in tune.space."
    require(len(fixed) < len(spans) or setup.pinned, "tune", "grid", advice)
    free = [key for key in spans if key not in fixed]
    counts = (_TRIALS // 3, 3) if len(free) == 2 else (_TRIALS,) * len(free)
    return {
        key: [float(f"{value:.3g}") for value in np.geomspace(*spans[key], count)]
        for key, count in zip(free, counts, strict=True)
    }
