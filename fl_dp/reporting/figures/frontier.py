"""The figure of the frontier: a colour for each method, and a marker for each partition."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.figures import panels
from fl_dp.reporting.figures.panels import COLOURS, DASHES, MARKERS
from fl_dp.reporting.runs.baselines import references
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import (
    dataset_title,
    is_about_clients,
    main_label,
    split,
    titles,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.ranking import budget
from fl_dp.reporting.runs.study import Study

_MOST_PANELS = 8
_OTHERS = "other methods"


def draw_frontier(
    study: Study, cells: list[Cell], kept: list[Cell], metrics: tuple[str, str], by: list[str]
) -> Figure:
    (y, x), own = metrics, without_baselines(cells)
    against_epsilon = x == EPSILON
    keys = [key for key in varying(own, study.axes) if not (against_epsilon and key == "epsilon")]
    # The settings that get a panel for each value: as many of `by` and ε as fit.
    candidates = (
        [k for k in keys if k in wanted] for wanted in ((*by, "epsilon"), ("epsilon",), ())
    )
    apart = next(each for each in candidates if len(split(own, each)) <= _MOST_PANELS)
    clients = [key for key in keys if is_about_clients(key)]
    rest = [key for key in keys if key not in (*apart, *clients)]
    methods = titles(own, rest)
    if len(own) < len(cells):
        methods = {cell: name or main_label(own[0], "nodes") for cell, name in methods.items()}
    named = list(dict.fromkeys(methods[cell] for cell in own))
    if len(named) > len(COLOURS):  # the last colour is grey
        named = list(dict.fromkeys(methods[cell] for cell in kept))[: len(COLOURS) - 1]
    colours = dict(zip(named, COLOURS, strict=False))
    partitions = list(dict.fromkeys(cell.title(clients) for cell in own))
    markers = {name: MARKERS[place % len(MARKERS)] for place, name in enumerate(partitions)}

    groups, axis = split(own, apart), "epsilon" if against_epsilon else ""
    lines = [references(study, cells, group, axis) for group in groups]
    dashes = dict(zip(dict.fromkeys(n for each in lines for n in each), DASHES, strict=False))
    colour_of = {methods[cell]: colours.get(methods[cell], COLOURS[-1]) for cell in own}
    handles = {
        name if name in colours else _OTHERS: _key(color=colour, marker="o", ls="")
        for name, colour in colour_of.items()
    }
    handles |= {
        name: _key(color="0.3", marker=m, mfc="white", ls="") for name, m in markers.items()
    }
    handles |= {name: _key(color="0.35", ls=dash, lw=1) for name, dash in dashes.items()}
    figure, (part,) = panels.new_figure(
        [(len(groups), list(filter(None, handles)))], dataset_title(cells)
    )
    subplots = panels.slots(part, len(groups), share_x=True, share_y=True)
    for axes, group, baselines in zip(subplots, groups, lines, strict=True):
        places = panels.log_places(axes, [budget(cell) for cell in own]) if against_epsilon else {}
        for cell in sorted(group, key=lambda cell: cell in kept):
            look = {"color": colour_of[methods[cell]], "marker": markers[cell.title(clients)]}
            _mark(axes, cell, metrics, places, look, cell in kept)
        for name in (name for name in dashes if name in baselines):
            _reference(axes, baselines[name], y, places, dashes[name])
        panels.label_axes(axes, axis or x, y, group[0].title(apart))
    for axes in subplots:
        panels.keep_in_range(axes, "" if against_epsilon else x, y)
    panels.add_legend(part, handles)
    return figure


def _key(**look: Any) -> Line2D:
    return Line2D([], [], markersize=4.5, **look)


def _mark(
    axes: Axes, cell: Cell, metrics: tuple[str, str], places: dict, look: Any, filled: bool
) -> None:
    up, across = (cell.estimate(metric) for metric in metrics)
    sides = [[[max(e.mean - e.low, 0)], [max(e.high - e.mean, 0)]] for e in (up, across)]
    place = places[budget(cell)] if places else across.mean
    if math.isfinite(place) and math.isfinite(up.mean):
        face = look["color"] if filled else "white"
        bars: Any = sides[0], None if places else sides[1]
        axes.errorbar(place, up.mean, *bars, mfc=face, ms=4.5, elinewidth=0.7, ls="", **look)


def _reference(axes: Axes, cells: Sequence[Cell], y: str, places: dict, dash: Any) -> None:
    look: Any = {"color": "0.35", "ls": dash, "lw": 1, "zorder": 1}
    points = sorted((places[budget(c)], c.mean(y)) for c in cells if budget(c) in places)
    if len(points) > 1:
        axes.plot(*zip(*points, strict=True), **look)
    else:
        axes.axhline(cells[0].mean(y), **look)
