"""Finds the settings that a sweep varies, and names each job by its values of them."""

from collections import defaultdict
from collections.abc import Sequence

from fl_dp.config import COMPONENTS
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.tune import Trial
from fl_dp.tracking.params import label

_MOST_KEYS = 10  # in the name of a lone job
_SYMBOLS = {"epsilon": "ε=", "partition.alpha": "α=", "nodes": "n=", "rounds": "r=", "seed": "s"}
_FIRST = ("epsilon", "partition", "partition.alpha", "nodes", "rounds", "seed", "method")
_ABBREVIATED = {"clip_norm": "clip", "batch_size": "batch", "split_seed": "split"}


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


def _shown(setup: Setup, keys: Sequence[str]) -> dict[str, str]:
    wanted = (key for key in keys if key != "seed" or not isinstance(setup.tune, Trial))
    return {key: setup.shown[key] for key in wanted if setup.shown.get(key, "null") != "null"}


def _marked(setup: Setup, name: str) -> str:
    name = f"trial {name}" if isinstance(setup.tune, Trial) else name or "defaults"
    return f"{name} (synthetic data)" if setup.source.synthetic else name


def run_name(setup: Setup, keys: Sequence[str]) -> str:
    """Name a job for the terminal by its values of `keys`, as in "epsilon=1 seed=0"."""
    return _marked(setup, label(dict(_shown(setup, keys))))


def planned_name(setup: Setup, keys: Sequence[str]) -> str:
    """Name a job for a dry run, which has not read the table."""
    shown = _shown(setup, keys)
    return _marked(setup, label({key: setup.unread.get(key, shown[key]) for key in shown}))


def short_name(setup: Setup, keys: Sequence[str]) -> str:
    """Name a job's run, as in "ε=1 α=0.1 s0".

    MLflow's list shows about 22 characters of a name, so the short parts come first.
    """
    shown = _shown(setup, keys)
    if shown.get("partition") == "dirichlet" and "partition.alpha" in shown:
        del shown["partition"]
    if "epsilon" in shown and shown.get("mechanism") in ("dpsgd", "none"):
        del shown["mechanism"]
    order = [*(key for key in _FIRST if key in shown), *(k for k in shown if k not in _FIRST)]
    return _marked(setup, " ".join(_word(key, shown[key]) for key in order))


def _word(key: str, text: str) -> str:
    if key in _SYMBOLS:
        return _SYMBOLS[key] + text.replace("inf", "∞")
    # An option speaks for itself, unless another group has one of that name.
    if key in ("method", *COMPONENTS) and text not in ("none", "parity", "odds"):
        return text
    name = key.rpartition(".")[2]
    return f"{_ABBREVIATED.get(name, name)}={text}"
