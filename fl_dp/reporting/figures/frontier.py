"""The figure of the frontier: a colour for each method, and a marker for each partition."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.figures import panels
from fl_dp.reporting.figures.panels import COLOURS, DASHES, MARKERS
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import (
    dataset_title,
    is_about_clients,
    main_label,
    references,
    split,
    titles,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.ranking import budget
from fl_dp.reporting.runs.study import Study

_MOST_PANELS = 8
_OTHERS = "other methods"
_GREY = COLOURS[-1]


def draw_frontier(
    study: Study,
    cells: list[Cell],
    on_frontier: list[Cell],
    metrics: tuple[str, str],
    by: list[str],
) -> Figure:
    """Draw a mark for each cell, filled if it is on the frontier, and a line for each baseline.

    `metrics` are those on the y and the x axis. Each value of the settings `by`, and of ε unless it
    is on the x axis, gets its own panel if there is room.
    """
    y, x = metrics
    against_epsilon = x == EPSILON
    axis = "epsilon" if against_epsilon else ""
    rivals = without_baselines(cells)
    keys = [key for key in varying(rivals, study.axes) if key != axis]
    panel_keys = _panel_keys(rivals, keys, by)
    client_keys = [key for key in keys if is_about_clients(key)]
    method_keys = [key for key in keys if key not in (*panel_keys, *client_keys)]

    methods = titles(rivals, method_keys)
    if len(rivals) < len(cells):  # beside baselines, even a lone method needs a name
        methods = {cell: name or main_label(rivals[0], "nodes") for cell, name in methods.items()}
    colours = _colours(methods, on_frontier)
    partitions = dict.fromkeys(cell.title(client_keys) for cell in rivals)
    markers = dict(zip(partitions, cycle(MARKERS), strict=False))
    groups = split(rivals, panel_keys)
    baselines_by_panel = [references(study.axes, cells, group, axis) for group in groups]
    baseline_names = dict.fromkeys(name for baselines in baselines_by_panel for name in baselines)
    dashes = dict(zip(baseline_names, DASHES, strict=False))

    handles = _legend(methods.values(), colours, markers, dashes)
    labels = [label for label in handles if label]
    figure, (subfigure,) = panels.new_figure([(len(groups), labels)], dataset_title(cells))
    subplots = panels.add_subplots(subfigure, len(groups), share_x=True, share_y=True)
    for axes, group, baselines in zip(subplots, groups, baselines_by_panel, strict=True):
        positions = {}
        if against_epsilon:
            positions = panels.use_log_x(axes, [budget(cell) for cell in rivals])
        for cell in sorted(group, key=lambda cell: cell in on_frontier):  # filled marks on top
            colour = colours.get(methods[cell], _GREY)
            look = {"color": colour, "marker": markers[cell.title(client_keys)]}
            _draw_mark(axes, cell, metrics, positions, look, filled=cell in on_frontier)
        for name, dash in dashes.items():
            if name in baselines:
                _draw_baseline(axes, baselines[name], y, positions, dash)
        panels.label_axes(axes, axis or x, y, group[0].title(panel_keys, among=group))
    for axes in subplots:
        panels.keep_in_range(axes, "" if against_epsilon else x, y)
    panels.add_legend(subfigure, handles)
    return figure


def _panel_keys(cells: list[Cell], keys: list[str], by: list[str]) -> list[str]:
    """Pick those of `keys` that get a panel for each value: `by` and ε, or only ε, or none."""
    for wanted in ((*by, "epsilon"), ("epsilon",)):
        panel_keys = [key for key in keys if key in wanted]
        if len(split(cells, panel_keys)) <= _MOST_PANELS:
            return panel_keys
    return []


def _colours(methods: dict[Cell, str], on_frontier: list[Cell]) -> dict[str, str]:
    """Give each method a colour. If there are too many, only some on the frontier get one."""
    names = list(dict.fromkeys(methods.values()))
    if len(names) > len(COLOURS):  # grey is then kept for all the others
        names = list(dict.fromkeys(methods[cell] for cell in on_frontier))[: len(COLOURS) - 1]
    return dict(zip(names, COLOURS, strict=False))


def _legend(
    methods: Iterable[str], colours: dict[str, str], markers: dict[str, str], dashes: dict[str, Any]
) -> dict[str, Line2D]:
    """Make the legend's handles, by label, for the methods, the partitions and the baselines."""
    handle = partial(Line2D, [], [], markersize=4.5)
    handles = {}
    for method in methods:
        label = method if method in colours else _OTHERS
        handles[label] = handle(color=colours.get(method, _GREY), marker="o", ls="")
    for partition, marker in markers.items():
        handles[partition] = handle(color="0.3", marker=marker, mfc="white", ls="")
    for baseline, dash in dashes.items():
        handles[baseline] = handle(color="0.35", ls=dash, lw=1)
    return handles


def _draw_mark(
    axes: Axes, cell: Cell, metrics: tuple[str, str], positions: dict, look: Any, filled: bool
) -> None:
    """Draw one cell with its error bars. `positions` places each ε, if that is on the x axis."""
    y, x = (cell.estimate(metric) for metric in metrics)
    position = positions[budget(cell)] if positions else x.mean
    if math.isfinite(position) and math.isfinite(y.mean):
        axes.errorbar(
            position,
            y.mean,
            yerr=_error_bar(y),
            xerr=None if positions else _error_bar(x),
            mfc=look["color"] if filled else "white",
            ms=4.5,
            elinewidth=0.7,
            ls="",
            **look,
        )


def _error_bar(result: Estimate) -> list[list[float]]:
    """Return the lengths of an interval's two sides, as Matplotlib takes them."""
    return [[max(result.mean - result.low, 0)], [max(result.high - result.mean, 0)]]


def _draw_baseline(axes: Axes, cells: Sequence[Cell], y: str, positions: dict, dash: Any) -> None:
    """Draw a baseline through its values at each ε, or as a level if it has only one."""
    look: Any = {"color": "0.35", "ls": dash, "lw": 1, "zorder": 1}
    on_axis = [cell for cell in cells if budget(cell) in positions]
    points = sorted((positions[budget(cell)], cell.mean(y)) for cell in on_axis)
    if len(points) > 1:
        axes.plot(*zip(*points, strict=True), **look)
    else:
        axes.axhline(cells[0].mean(y), **look)
