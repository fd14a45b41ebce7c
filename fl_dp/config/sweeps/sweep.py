"""A whole sweep's jobs: each one checked, and none twice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import MOST_JOBS, Axes
from fl_dp.config.sweeps.baselines import BASELINES_OF_A_JOB, baselines_of
from fl_dp.config.sweeps.design import Design, Variant
from fl_dp.config.sweeps.grid import expand, grid_sizes
from fl_dp.config.sweeps.trials import searches
from fl_dp.errors import FlDpError, suggest


def plan_sweep(composer: Composer, given: Axes | Design) -> list[Setup]:
    design = given if isinstance(given, Design) else Design.of(given)
    _refuse_too_many(composer, design)
    distinct: dict[object, Setup] = {}
    for setup in _asked_for(composer, design):
        first = distinct.setdefault(key := setup.key(), setup)
        names: dict[str, Any] = {
            kind: tuple(dict.fromkeys(getattr(first, kind) + getattr(setup, kind)))
            for kind in ("methods", "baselines")
        }
        differing = {name for name in setup.ignored if first.params[name] != setup.params[name]}
        idle = first.stands_for | differing.intersection(first.axes, setup.axes)
        distinct[key] = replace(max(first, setup, key=_insistence), stands_for=idle, **names)
    setups = list(distinct.values())
    trials = {trial for search in searches(setups).values() for _, trial in search.trials}
    variants = None, *design.methods, *design.baselines
    given = {k: v for each in variants for grid in design.grids(each) for k, v in grid.items()}
    _refuse_unknown([*setups, *trials], given)
    _refuse_twins(setups)
    return setups


def _refuse_too_many(composer: Composer, design: Design) -> None:
    """Jobs are counted before any is built, so those that turn out the same count each time."""

    def sizes(*variants: Variant | None) -> list[tuple[int, bool]]:
        grids = (grid for variant in variants for grid in design.grids(variant))
        return [each for grid in grids for each in grid_sizes(composer, grid)]

    own = sizes(*design.methods)
    shared = sizes(None) if not own or any(baselines for _, baselines in own) else []
    count = sum(size for size, _ in (own or shared) + sizes(*design.baselines))
    count += BASELINES_OF_A_JOB * sum(size for size, baselines in shared if baselines)
    if count > MOST_JOBS:
        raise FlDpError(
            f"The sweep has up to {count:,} jobs, and the limit is {MOST_JOBS:,}. Split it into "
            "several, as by seed."
        )


def _asked_for(composer: Composer, design: Design) -> Iterator[Setup]:
    """Beside named methods, the baselines vary the shared settings, and no method's."""

    def built(variant: Variant | None = None) -> list[Setup]:
        grids = design.grids(variant)
        return [build(composer, each) for grid in grids for each in expand(composer, grid)]

    own = [replace(s, methods=(each.name,)) for each in design.methods for s in built(each)]
    shared = built() if not own or any(setup.basics.baselines for setup in own) else []
    yield from own or shared
    yield from baselines_of(shared, named=bool(own))
    yield from (
        replace(s, baselines=(each.name,)) for each in design.baselines for s in built(each)
    )


def _refuse_twins(setups: Sequence[Setup]) -> None:
    jobs = defaultdict(list)
    for place, setup in enumerate(setups):
        for name in setup.methods:
            jobs[name].append(place)
    first: dict[tuple[int, ...], str] = {}
    for name, own in jobs.items():
        if (other := first.setdefault(tuple(own), name)) != name:
            raise FlDpError(
                f"The methods {other!r} and {name!r} make the same jobs. Give them settings that "
                "differ and take effect, or leave one out."
            )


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
