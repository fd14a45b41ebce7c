"""The figure of the frontier: a colour for each method, and a marker for each partition."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl_dp.reporting.figures.panels import (
    COLOURS,
    DASHES,
    MARKERS,
    add_legend,
    keep_in_range,
    label_axes,
    log_places,
    new_figure,
    slots,
)
from fl_dp.reporting.runs.baselines import references
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.ranking import budget
from fl_dp.reporting.runs.study import Study, about, of_clients, split, varying
from fl_dp.reporting.words import EPSILON

_MOST_PANELS = 8
_OTHERS = "other methods"


def draw_frontier(
    study: Study, cells: list[Cell], kept: list[Cell], metrics: tuple[str, str], by: list[str]
) -> Figure:
    (y, x), own = metrics, [cell for cell in cells if not cell.baseline]
    keys = varying(own, study.axes)
    tried: Any = ([*by, "epsilon"], ["epsilon"], [])
    options = ([k for k in keys if k in each and (k, x) != ("epsilon", EPSILON)] for each in tried)
    apart = next(option for option in options if len(split(own, option)) <= _MOST_PANELS)
    clients = [key for key in keys if of_clients(key)]
    rest = [k for k in keys if k not in (*apart, *clients) and (k, x) != ("epsilon", EPSILON)]
    methods = study.titles(own, rest)
    named = list(dict.fromkeys(methods[cell] for cell in own))
    if len(named) > len(COLOURS):  # the last colour is grey
        named = list(dict.fromkeys(methods[cell] for cell in kept))[: len(COLOURS) - 1]
    colours = dict(zip(named, COLOURS, strict=False))
    partitions = list(dict.fromkeys(cell.title(clients) for cell in own))
    markers = {name: MARKERS[place % len(MARKERS)] for place, name in enumerate(partitions)}

    groups = split(own, apart)
    lines = [references(study, cells, group, "epsilon" * (x == EPSILON)) for group in groups]
    dashes = dict(zip(dict.fromkeys(n for each in lines for n in each), DASHES, strict=False))
    colour_of = {methods[cell]: colours.get(methods[cell], COLOURS[-1]) for cell in own}
    handles = {
        **{
            n if n in colours else _OTHERS: _key(color=c, marker="o", ls="")
            for n, c in colour_of.items()
        },
        **{name: _key(color="0.3", marker=m, mfc="white", ls="") for name, m in markers.items()},
        **{name: _key(color="0.35", ls=dash, lw=1) for name, dash in dashes.items()},
    }
    figure, (part,) = new_figure([(len(groups), list(filter(None, handles)))], about(cells))
    panels = slots(part, len(groups), share_x=True, share_y=True)
    for axes, group, baselines in zip(panels, groups, lines, strict=True):
        places = log_places(axes, [budget(cell) for cell in own]) if x == EPSILON else {}
        for cell in sorted(group, key=lambda cell: cell in kept):
            look = {"color": colour_of[methods[cell]], "marker": markers[cell.title(clients)]}
            _mark(axes, cell, metrics, places, look, cell in kept)
        for name in (name for name in dashes if name in baselines):
            _reference(axes, baselines[name], y, places, dashes[name])
        label_axes(axes, "epsilon" if x == EPSILON else x, y, group[0].title(apart))
    for axes in panels:
        keep_in_range(axes, x * (x != EPSILON), y)
    add_legend(part, handles)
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
