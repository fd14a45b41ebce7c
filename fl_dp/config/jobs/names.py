"""Finds the settings that a sweep varies, and names each job by its values of them."""

from collections import defaultdict
from collections.abc import Sequence

from fl_dp.config.jobs.setup import Setup
from fl_dp.config.tune import Trial
from fl_dp.tracking.params import label

_MOST_KEYS = 10  # in the name of a lone job


def varied(setups: Sequence[Setup]) -> list[str]:
    """Return the keys of the axes in which a sweep's jobs differ, or those set for a lone job.

    Where the sweep has named methods, the key `method` stands for their own settings.
    """
    axes = list(dict.fromkeys(key for setup in setups for key in setup.axes))
    by_method = defaultdict(list)
    for setup in setups:
        by_method[setup.shown["method"]].append(setup)
    differing = [key for key in axes if any(_differ(jobs, key) for jobs in by_method.values())]
    if by_method.keys() != {"null"}:
        return ["method", *differing]
    if differing:
        return differing
    main = [key for key in axes if key in setups[0].params and not key.startswith("dataset.")]
    return main if 0 < len(main) <= _MOST_KEYS else ["epsilon"]


def _differ(setups: Sequence[Setup], key: str) -> bool:
    return len({setup.shown.get(key, "null") for setup in setups}) > 1


def shown_values(setup: Setup, keys: Sequence[str]) -> dict[str, str]:
    """Return a job's values of those `keys` that apply to it. A trial's seed is left out."""
    wanted = (key for key in keys if key != "seed" or not isinstance(setup.tune, Trial))
    return {key: setup.shown[key] for key in wanted if setup.shown.get(key, "null") != "null"}


def marked(setup: Setup, name: str) -> str:
    """Add to a name whether its job is a trial or a forecast, and whether its data is synthetic."""
    name = f"{setup.role} {name}" if setup.role else name or "defaults"
    return f"{name} (synthetic data)" if setup.source.synthetic else name


def run_name(setup: Setup, keys: Sequence[str]) -> str:
    """Name a job for the terminal by its values of `keys`, as in "epsilon=1 seed=0"."""
    return marked(setup, label(dict(shown_values(setup, keys))))


def planned_name(setup: Setup, keys: Sequence[str]) -> str:
    """Name a job for a dry run, which has not read the table."""
    shown = shown_values(setup, keys)
    return marked(setup, label({key: setup.unread.get(key, shown[key]) for key in shown}))
