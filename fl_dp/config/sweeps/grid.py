"""Expand the user's axes and a preset's into one assignment for each job."""

import math
from collections.abc import Iterator
from itertools import product

from fl_dp.config import GRIDS
from fl_dp.config.composing.composer import Composer, Tree
from fl_dp.config.parsing.overrides import Axes, parse
from fl_dp.config.parsing.python import axes_from
from fl_dp.config.sweeps.lists import decide_lists
from fl_dp.errors import require


def expand(composer: Composer, given: Axes) -> Iterator[Tree]:
    """Assignments may repeat, or differ only in what their job ignores."""
    for axes in _every_grid(composer, given):
        yield from (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def grid_sizes(composer: Composer, given: Axes) -> Iterator[tuple[int, bool]]:
    """How many assignments each grid has, and whether any says `baselines=true`."""
    for axes in _every_grid(composer, given):
        preset = composer.settings({"experiment": axes["experiment"][0]})
        yield math.prod(map(len, axes.values())), any(axes.get("baselines", [preset["baselines"]]))


def _every_grid(composer: Composer, given: Axes) -> Iterator[Axes]:
    given = _spell_out(composer, given)
    require(given.get("experiment", True), "experiment", "[]", "the axis has no values.")
    for experiment in given.get("experiment", [None]):
        for axes in _grids(composer, given | {"experiment": [experiment]}):
            for key, values in axes.items():
                require(values, key, "[]", "the axis has no values.")
            yield axes


def _grids(composer: Composer, given: Axes) -> Iterator[Axes]:
    preset = composer.sweeper({"experiment": given["experiment"][0]})

    def read(written: Tree) -> Axes:
        # Text is read as on the command line, and other YAML values as from Python.
        each = [f"{k}={v}" if isinstance(v, str) else {k: v} for k, v in written.items()]
        return _spell_out(composer, axes_from(each, {}, sweeps=True))

    main = decide_lists(composer, read(preset["params"] or {}) | given)
    given = {key: main[key] for key in given}
    parts = preset.get("parts", ())
    grids = [] if parts else [main]
    for extra in map(read, (*parts, *preset.get("extras", ()))):
        extra = {key: v for key, v in decide_lists(composer, main | extra).items() if key in extra}
        narrowed = {
            key: [value for value in values if value in given.get(key, values)]
            for key, values in extra.items()
        }
        if all(narrowed.values()):
            grids.append(main | narrowed)
    advice = "no part of it has the values that you gave; an override can only narrow its parts."
    require(grids, "experiment", given["experiment"][0], advice)
    yield from grids
    for baseline in map(read, preset.get("baselines", ())):
        yield from (decide_lists(composer, grid | baseline) for grid in grids)


def _spell_out(composer: Composer, axes: Axes) -> Axes:
    """Replace the names of grids by their values."""
    spelt = dict(axes)
    for key, values in axes.items():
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
