"""What each column adds to an additive model's prediction, with its spread over the seeds."""

import math
import textwrap
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_dp.data.encoding.curves import Curve, curves_of
from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.errors import FlDpError
from fl_dp.reporting.content import Chart, Section
from fl_dp.reporting.figures.panels import COLOURS, WIDTH
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import dataset_title, varying, without_baselines
from fl_dp.reporting.runs.stored_task import has_positive
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import joined, numbered, plural
from fl_dp.tasks.task import Effect
from fl_dp.tracking.models import Stored, read_model

_MOST_SETTINGS = 3
_MOST_FIGURES = 3  # for each setting
_CURVES_IN_A_FIGURE = 12
_CURVES_ACROSS = 3
_MOST_LEVELS = 8  # the categories of one column that are drawn
_UNITS = {"log": " (log scale)", "year": " (year)", "month": " (month)"}
_ABOUT = (
    "An additive model's prediction is a sum with one term for each column. A curve shows that "
    "term, less its mean over the marked points, so only differences along a curve have a meaning. "
    "Bands and bars span the seeds. The curves describe the model, and are no causal effects."
)


class Shape(NamedTuple):
    """One column's curve, in the model of each seed."""

    curve: Curve  # the first seed's curve, which gives the column and its points
    effects: np.ndarray  # (seeds, points)


def model_curves(study: Study) -> Section:
    """Make the section that draws the curves of the study's additive models."""
    section = Section("What the model has learnt")
    cells = [cell for cell in without_baselines(study.cells) if cell["model"] == "additive"]
    keys = [key for key in varying(cells, study.axes) if key not in ("dataset", "encoder")]
    charts: list[Chart] = []
    for number, cell in enumerate(cells[:_MOST_SETTINGS], 1):
        charts += _charts(cell, number, keys or ["epsilon"])
    if charts:
        section.parts.extend([_ABOUT, *charts])
        if rest := len(cells[_MOST_SETTINGS:]):
            section.parts.append(f"{plural(rest, 'further setting')} can be chosen with --rows.")
    return section


def _charts(cell: Cell, number: int, keys: list[str]) -> Iterator[Chart]:
    """Make the figures of one cell's curves, from the seeds that share the first one's encoding."""
    try:
        models = [read_model(cell.store, run.id) for run in cell.runs]
    except FlDpError:  # its artifacts are gone
        return
    encoding = models[0][0]["encoding"]
    models = [model for model in models if model[0]["encoding"] == encoding]
    if not (by_seed := [effect for model in models if (effect := _effect(model, cell))]):
        return
    shapes = _shapes(Encoding.from_json(encoding), by_seed)
    title = joined(dataset_title([cell]), cell.title(keys))
    starts = range(0, len(shapes), _CURVES_IN_A_FIGURE)
    for page, first in enumerate(starts[:_MOST_FIGURES], 1):
        shown = shapes[first : first + _CURVES_IN_A_FIGURE]
        caption = f"Each column's effect on the prediction, the largest first ({title})."
        if len(shown) < len(shapes):
            caption += f" These are columns {first + 1} to {first + len(shown)} of {len(shapes):,}."
        name = numbered("curves", number) + (f"_page_{page}" if page > 1 else "")
        yield Chart(name, caption, partial(_draw, shown, title, by_seed[0].label))


def _shapes(encoding: Encoding, by_seed: list[Effect]) -> list[Shape]:
    """Find each column's curves, centred on their means, with the largest effect first."""
    curves_by_seed = (curves_of(encoding, effect.weights[:, None]) for effect in by_seed)
    shapes = []
    for curves in zip(*curves_by_seed, strict=True):  # one column's curve in each seed
        if len(curves[0].points) > 1:
            effects = np.array([curve.effects[:, 0] for curve in curves])
            shapes.append(Shape(curves[0], effects - effects.mean(axis=1, keepdims=True)))
    return sorted(shapes, key=lambda shape: -np.ptp(shape.effects.mean(axis=0)))


def _effect(model: Stored, cell: Cell) -> Effect | None:
    """Ask the task which effect the curves show. Many classes without a positive one have none."""
    stored, state = model
    task = cell.task.from_json(stored.get("task", {}))
    weights = state["0.weight"].astype(float).T
    return task.effect(weights, stored["target"], stored["classes"], has_positive(cell.runs[0]))


def _draw(shapes: list[Shape], title: str, label: str) -> Figure:
    """Draw a small panel for each column. `label` names the y axis that they have in common."""
    rows = math.ceil(len(shapes) / _CURVES_ACROSS)
    across = min(len(shapes), _CURVES_ACROSS)
    figure = Figure((WIDTH, 1.62 * rows + 0.9), layout="constrained")
    figure.suptitle(textwrap.fill(title, 66))
    figure.supylabel(textwrap.shorten(label, 22 * rows + 8, placeholder="…"), size="medium")
    for place, shape in enumerate(shapes):
        axes = figure.add_subplot(rows, across, place + 1)
        feature = shape.curve.feature
        if isinstance(feature, Number):
            _draw_numeric(axes, shape)
        else:
            _draw_categories(axes, shape)
        name = feature.column + _UNITS.get(getattr(feature, "reader", ""), "")
        axes.set_title(textwrap.fill(name, 18, max_lines=2, placeholder="…"))
        axes.tick_params(labelsize=8.5)
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    return figure


def _draw_numeric(axes: Axes, shape: Shape) -> None:
    """Draw a numeric column's curve, with a band that spans the seeds."""
    x = np.array(shape.curve.points)
    effects = shape.effects
    if abs(x[[0, -1]]).max() > 1e29 and len(x) > 3:  # a column without bounds has its ends far out
        x = x[1:-1]
        effects = effects[:, 1:-1] - effects[:, 1:-1].mean(axis=1, keepdims=True)
    if getattr(shape.curve.feature, "reader", "") == "log":
        x = np.sign(x) * np.expm1(abs(x))
        axes.set_xscale("symlog")
        axes.set_xticks(x[[0, -1]], [f"{float(f'{end:.3g}'):,.10g}" for end in x[[0, -1]]])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(2, steps=[1, 2, 5, 10]))
    axes.plot(x, effects.mean(axis=0), color=COLOURS[0], linewidth=1.1, marker="o", markersize=2)
    axes.fill_between(
        x, effects.min(axis=0), effects.max(axis=0), color=COLOURS[0], alpha=0.2, lw=0
    )


def _draw_categories(axes: Axes, shape: Shape) -> None:
    """Draw each category's effect. Of many, only the lowest and the highest are drawn."""
    mean = shape.effects.mean(axis=0)
    order = np.argsort(mean)
    if len(order) > _MOST_LEVELS:
        half = _MOST_LEVELS // 2
        order = np.concatenate([order[:half], order[-half:]])
    extremes = np.array([shape.effects.min(axis=0), shape.effects.max(axis=0)])
    bars = abs(extremes - mean)[:, order]
    axes.errorbar(
        range(len(order)), mean[order], bars, fmt="o", ms=2.5, elinewidth=0.7, color=COLOURS[0]
    )
    names = [shape.curve.points[place] or "(missing)" for place in order]
    names = [name if len(name) <= 14 else f"{name[:7]}…{name[-6:]}" for name in names]
    crowded = sum(map(len, names)) + 2 * len(names) > 14
    axes.set_xticks(range(len(order)), names, rotation=90 if crowded else 0)
    axes.set_xlim(-0.6, len(order) - 0.4)
