"""A whole sweep's jobs: each one checked, none twice, and named for what varies."""

from collections.abc import Iterable, Sequence

from fl_dp.config.baselines import baselines_of
from fl_dp.config.build import build
from fl_dp.config.compose import Composer, Tree
from fl_dp.config.grid import expand
from fl_dp.config.overrides import Axes
from fl_dp.config.params import label
from fl_dp.config.setup import Setup
from fl_dp.config.trials import searches
from fl_dp.config.tune import Trial
from fl_dp.errors import FlDpError, suggest


def plan_sweep(composer: Composer, given: Axes) -> list[Setup]:
    return build_all(composer, expand(composer, given), given)


def build_all(composer: Composer, assignments: Iterable[Tree], given: Axes) -> list[Setup]:
    own = [build(composer, assignment) for assignment in assignments]
    distinct: dict[object, Setup] = {}
    for setup in (*own, *baselines_of(own)):
        key = setup.key()
        distinct[key] = max(distinct.get(key, setup), setup, key=_insistence)
    setups = list(distinct.values())
    trials = {trial for search in searches(setups).values() for _, trial in search.trials}
    _refuse_unknown([*setups, *trials], given)
    return setups


def _insistence(setup: Setup) -> int:
    """Of jobs that differ only in their device, the one that asks for the most is run."""
    return ("auto", "cpu", "cuda").index(setup.job.device)


def _refuse_unknown(setups: Sequence[Setup], given: Axes) -> None:
    """A key may apply to some jobs only, as partition.alpha does. It must apply to one."""
    known = frozenset().union(*(setup.known for setup in setups))
    asked = {".".join(key.removeprefix("tune.space.").split(".")[:2]) for key in given}
    for key in sorted(frozenset().union(*(setup.unused for setup in setups)) - known):
        group = key.partition(".")[0]
        if key not in asked and group in given:
            continue  # a preset's key, for an option that the user has replaced
        chosen = sorted({setup.names[group] for setup in setups if group in setup.names})
        where = f" for {group}={','.join(chosen)}" if chosen else ""
        near = [name for name in sorted(known) if not chosen or name.startswith(f"{group}.")]
        near = [name for name in near if name.endswith(f".{key}")] or near
        advice = suggest(key, near) if near else f"Choose another {group}."
        raise FlDpError(f"{key}: there is no such setting{where}. {advice}")


def varied(setups: Sequence[Setup]) -> list[str]:
    """The sweep's axes that differ between its jobs; for a lone job, those that were set."""
    axes = list(dict.fromkeys(key for setup in setups for key in setup.axes))
    differing = [key for key in axes if len({s.params.get(key, "null") for s in setups}) > 1]
    main = [key for key in axes if key in setups[0].params and not key.startswith("dataset.")]
    return differing or main or ["epsilon"]


def run_name(setup: Setup, keys: Sequence[str]) -> str:
    shown = {key: setup.params[key] for key in keys if setup.params.get(key, "null") != "null"}
    if isinstance(setup.tune, Trial):
        name = f"trial {label({key: text for key, text in shown.items() if key != 'seed'})}"
    else:
        name = label(dict(shown)) or "defaults"
    return f"{name} (synthetic data)" if setup.source.synthetic else name
