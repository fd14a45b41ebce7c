"""Expands the user's axes and a preset's into one assignment for each job."""

import math
from collections.abc import Iterator
from itertools import product

from fl_dp.config import GRIDS
from fl_dp.config.composing.composer import Composer, Tree
from fl_dp.config.parsing.overrides import Axes, matching_options, parse
from fl_dp.config.parsing.python import axes_from
from fl_dp.config.sweeps.lists import decide_lists
from fl_dp.errors import require


def expand(composer: Composer, asked: Axes) -> Iterator[Tree]:
    """Yield an assignment for each point of each grid.

    Assignments may repeat, or differ only in what their job ignores.
    """
    for axes in _every_grid(composer, asked):
        yield from (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def grid_sizes(composer: Composer, asked: Axes) -> Iterator[tuple[int, bool]]:
    """Yield how many assignments each grid has, and whether any says `baselines=true`."""
    for axes in _every_grid(composer, asked):
        preset = composer.settings({"experiment": axes["experiment"][0]})
        yield math.prod(map(len, axes.values())), any(axes.get("baselines", [preset["baselines"]]))


def _every_grid(composer: Composer, asked: Axes) -> Iterator[Axes]:
    asked = _spell_out(composer, asked)
    require(asked.get("experiment", True), "experiment", "[]", "the axis has no values.")
    for experiment in asked.get("experiment", [None]):
        for axes in _grids(composer, asked | {"experiment": [experiment]}):
            for key, values in axes.items():
                require(values, key, "[]", "the axis has no values.")
                if key.startswith(("tracking.tags", "tracking.run_name")):
                    advice = "a label makes no other job, so give one; quote text that has commas."
                    require(len(values) == 1, key, ",".join(map(str, values)), advice)
            yield axes


def _grids(composer: Composer, asked: Axes) -> Iterator[Axes]:
    """Yield the grids of one preset: its main grid or its parts, its extras, and its baselines."""
    preset = composer.sweeper({"experiment": asked["experiment"][0]})

    def read(written: Tree) -> Axes:
        # Text is read as on the command line, and other YAML values as from Python.
        settings = [f"{k}={v}" if isinstance(v, str) else {k: v} for k, v in written.items()]
        return _spell_out(composer, axes_from(settings, {}, sweeps=True))

    main = decide_lists(composer, read(preset["params"] or {}) | asked)
    asked = {key: main[key] for key in asked}
    parts = preset.get("parts", ())
    grids = [] if parts else [main]
    for extra in map(read, (*parts, *preset.get("extras", ()))):
        extra = {key: v for key, v in decide_lists(composer, main | extra).items() if key in extra}
        narrowed = {
            key: [value for value in values if value in asked.get(key, values)]
            for key, values in extra.items()
        }
        if all(narrowed.values()):
            grids.append(main | narrowed)
    advice = "no part of it has the values that you gave; an override can only narrow its parts."
    require(grids, "experiment", asked["experiment"][0], advice)
    yield from grids
    for baseline in map(read, preset.get("baselines", ())):
        yield from (decide_lists(composer, grid | baseline) for grid in grids)


def _spell_out(composer: Composer, axes: Axes) -> Axes:
    """Replace the names of grids by their values, and a `glob(...)` by the names it matches."""
    spelt = {key: matching_options(key, values, composer.options) for key, values in axes.items()}
    for key, values in spelt.items():
        if key in GRIDS:
            spelt[key] = [number for value in values for number in _numbers(composer, key, value)]
    return spelt


def _numbers(composer: Composer, key: str, value: object) -> list[object]:
    if not isinstance(value, str) or "${" in value:
        return [value]
    try:
        return [float(value)]
    except ValueError:
        return parse([f"{key}={composer.named_grid(key, value)}"])[key]
