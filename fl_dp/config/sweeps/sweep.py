"""Plans a whole sweep, so that each job is checked and none comes twice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from fl_dp.config import COMPONENTS
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import MOST_JOBS, Axes
from fl_dp.config.sweeps.baselines import BASELINES_OF_A_JOB, baselines_of
from fl_dp.config.sweeps.design import Design, Variant
from fl_dp.config.sweeps.grid import expand, grid_sizes
from fl_dp.config.sweeps.trials import searches
from fl_dp.errors import FlDpError, suggest

# What PyTorch, Opacus and Flower call some of the settings.
_OTHER_LIBRARIES = {
    "weight_decay": "training.l2",
    "learning_rate": "training.lr",
    "epochs": "training.local_epochs",
    "max_grad_norm": "privacy.clip_norm",
    "target_epsilon": "epsilon",
    "target_delta": "privacy.delta",
    "num_rounds": "rounds",
    "clients": "nodes",
    "num_clients": "nodes",
}


def plan_sweep(composer: Composer, asked: Axes | Design) -> list[Setup]:
    """Build a sweep's distinct jobs, baselines included. It reads no table and no store."""
    design = asked if isinstance(asked, Design) else Design.of(asked)
    _refuse_too_many(composer, design)
    distinct: dict[object, Setup] = {}
    for setup in _asked_for(composer, design):
        key = setup.key()
        distinct[key] = _as_one(distinct.get(key, setup), setup)
    setups = list(distinct.values())
    trials = {trial for search in searches(setups).values() for _, trial in search.trials}
    variants = None, *design.methods, *design.baselines
    keys_set = {key for variant in variants for grid in design.grids(variant) for key in grid}
    _refuse_unknown([*setups, *trials], keys_set)
    _refuse_twins(setups)
    return setups


def _as_one(first: Setup, second: Setup) -> Setup:
    """Merge two setups of the same job, keeping the names of both and noting how they differed."""
    differing = {key for key in second.ignored if first.params[key] != second.params[key]}
    if first.job.privacy.clip_norm != second.job.privacy.clip_norm:  # which their params leave out
        differing.add("privacy.clip_norm")
    return replace(
        max(first, second, key=_device_rank),
        stands_for=first.stands_for | differing.intersection(first.axes, second.axes),
        methods=tuple(dict.fromkeys(first.methods + second.methods)),
        baselines=tuple(dict.fromkeys(first.baselines + second.baselines)),
    )


def _refuse_too_many(composer: Composer, design: Design) -> None:
    """Refuse too large a sweep before any job is built. Jobs that are the same count each time."""

    def sizes(*variants: Variant | None) -> list[tuple[int, bool]]:
        grids = (grid for variant in variants for grid in design.grids(variant))
        return [size for grid in grids for size in grid_sizes(composer, grid)]

    of_methods = sizes(*design.methods)
    needs_shared = not of_methods or any(baselines for _, baselines in of_methods)
    shared = sizes(None) if needs_shared else []
    count = sum(size for size, _ in (of_methods or shared) + sizes(*design.baselines))
    count += BASELINES_OF_A_JOB * sum(size for size, baselines in shared if baselines)
    if count > MOST_JOBS:
        raise FlDpError(
            f"The sweep has up to {count:,} jobs, and the limit is {MOST_JOBS:,}. Split it into "
            "several, as by seed."
        )


def _asked_for(composer: Composer, design: Design) -> Iterator[Setup]:
    """Yield every job, repeats too. `baselines=true` varies the shared axes, not a method's."""

    def built(variant: Variant | None = None) -> list[Setup]:
        grids = design.grids(variant)
        return [build(composer, point) for grid in grids for point in expand(composer, grid)]

    of_methods = [
        replace(setup, methods=(method.name,))
        for method in design.methods
        for setup in built(method)
    ]
    needs_shared = not of_methods or any(setup.basics.baselines for setup in of_methods)
    shared = built() if needs_shared else []
    yield from of_methods or shared
    yield from baselines_of(shared, named=bool(of_methods))
    for baseline in design.baselines:
        yield from (replace(setup, baselines=(baseline.name,)) for setup in built(baseline))


def _refuse_twins(setups: Sequence[Setup]) -> None:
    """Refuse two named methods that make exactly the same jobs."""
    jobs_of = defaultdict(list)
    for place, setup in enumerate(setups):
        for name in setup.methods:
            jobs_of[name].append(place)
    first_name: dict[tuple[int, ...], str] = {}
    for name, places in jobs_of.items():
        if (other := first_name.setdefault(tuple(places), name)) != name:
            raise FlDpError(
                f"The methods {other!r} and {name!r} make the same jobs. Give them settings that "
                "differ and take effect, or leave one out."
            )


def _device_rank(setup: Setup) -> int:
    """Rank a job by its device. Of jobs that differ only in that, the highest is run."""
    return ("auto", "cpu", "cuda").index(setup.job.device)


def _refuse_unknown(setups: Sequence[Setup], keys_set: set[str]) -> None:
    """Refuse a key that applies to no job. It may apply to some only, as partition.alpha does."""
    known = frozenset().union(*(setup.known for setup in setups))
    asked = {".".join(key.removeprefix("tune.space.").split(".")[:2]) for key in keys_set}
    for key in sorted(frozenset().union(*(setup.unused for setup in setups)) - known):
        group = key.partition(".")[0]
        if key not in asked and group in keys_set:
            continue  # a preset's key, for an option that the user has replaced
        chosen = sorted({setup.names[group] for setup in setups if group in setup.names})
        where = f" for {group}={','.join(chosen)}" if chosen else ""
        raise FlDpError(f"{key}: there is no such setting{where}. {_advice(key, sorted(known))}")


def _advice(key: str, known: list[str]) -> str:
    """Suggest the setting that an unknown key stands for, or list those of its section."""
    section, _, name = key.rpartition(".")
    if (ours := _OTHER_LIBRARIES.get(name)) in known:
        return f"Did you mean {ours!r}?"
    in_section = {k.partition(".")[2]: k for k in known if k.startswith(f"{section}.")}
    # Whole keys would all be near, by the section that they share.
    near = [in_section[match] for match in get_close_matches(name, in_section, n=1)]
    namesakes = [other for other in known if other.rpartition(".")[2] == name]
    if section in COMPONENTS:  # another group's setting of this name would mean something else
        namesakes = []
    if meant := namesakes or near:
        return f"Did you mean {meant[0]!r}?"
    if in_section:
        return f"Choose from: {', '.join(in_section.values())}."
    return f"Choose another {section}." if section in COMPONENTS else suggest(key, known)
