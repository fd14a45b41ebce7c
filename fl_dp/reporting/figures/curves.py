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

_MOST_SETTINGS, _MOST_FIGURES, _IN_A_FIGURE, _ACROSS, _MOST_LEVELS = 3, 3, 12, 3, 8
_UNITS = {"log": " (log scale)", "year": " (year)", "month": " (month)"}
_ABOUT = (
    "An additive model's prediction is a sum with one term for each column. A curve shows that "
    "term, less its mean over the marked points, so only differences along a curve have a meaning. "
    "Bands and bars span the seeds. The curves describe the model, and are no causal effects."
)


class Shape(NamedTuple):
    """One column's curve, in the model of each seed."""

    curve: Curve  # of the first seed
    effects: np.ndarray  # (seeds, points)


def model_curves(study: Study) -> Section:
    """Make the section that draws the curves of the study's additive models."""
    section = Section("What the model has learnt")
    cells = [cell for cell in without_baselines(study.cells) if cell["model"] == "additive"]
    keys = [k for k in varying(cells, study.axes) if k not in ("dataset", "encoder")] or ["epsilon"]
    charts = (c for n, cell in enumerate(cells[:_MOST_SETTINGS], 1) for c in _charts(cell, n, keys))
    if drawn := list(charts):
        section.parts.extend([_ABOUT, *drawn])
        if rest := len(cells[_MOST_SETTINGS:]):
            section.parts.append(f"{plural(rest, 'further setting')} can be chosen with --rows.")
    return section


def _charts(cell: Cell, number: int, keys: list[str]) -> Iterator[Chart]:
    try:
        models = [read_model(cell.store, run.id) for run in cell.runs]
    except FlDpError:  # its artifacts are gone
        return
    models = [model for model in models if model[0]["encoding"] == models[0][0]["encoding"]]
    if not (by_seed := [effect for model in models if (effect := _effect(model, cell))]):
        return
    encoding, shapes = Encoding.from_json(models[0][0]["encoding"]), []
    curves = (curves_of(encoding, effect.weights[:, None]) for effect in by_seed)
    for same in zip(*curves, strict=True):
        if len(same[0].points) > 1:
            effects = np.array([curve.effects[:, 0] for curve in same])
            shapes.append(Shape(same[0], effects - effects.mean(axis=1, keepdims=True)))
    shapes.sort(key=lambda shape: -np.ptp(shape.effects.mean(axis=0)))
    title, most = joined(dataset_title([cell]), cell.title(keys)), _IN_A_FIGURE * _MOST_FIGURES
    for page, first in enumerate(range(0, min(len(shapes), most), _IN_A_FIGURE), 1):
        some = shapes[first : first + _IN_A_FIGURE]
        caption = f"Each column's effect on the prediction, the largest first ({title})."
        if len(some) < len(shapes):
            caption += f" These are columns {first + 1} to {first + len(some)} of {len(shapes):,}."
        name = numbered("curves", number) + (f"_page_{page}" if page > 1 else "")
        yield Chart(name, caption, partial(_draw, some, title, by_seed[0].label))


def _effect(model: Stored, cell: Cell) -> Effect | None:
    """Ask the task what a curve shows. Of many classes without a positive one, it is nothing."""
    stored, state = model
    task, weights = cell.task.from_json(stored.get("task", {})), state["0.weight"].astype(float).T
    return task.effect(weights, stored["target"], stored["classes"], has_positive(cell.runs[0]))


def _draw(shapes: list[Shape], title: str, label: str) -> Figure:
    rows, across = math.ceil(len(shapes) / _ACROSS), min(len(shapes), _ACROSS)
    figure = Figure((WIDTH, 1.62 * rows + 0.9), layout="constrained")
    figure.suptitle(textwrap.fill(title, 66))
    figure.supylabel(textwrap.shorten(label, 22 * rows + 8, placeholder="…"), size="medium")
    for place, shape in enumerate(shapes):
        axes = figure.add_subplot(rows, across, place + 1)
        feature = shape.curve.feature
        (_number if isinstance(feature, Number) else _categories)(axes, shape)
        name = feature.column + _UNITS.get(getattr(feature, "reader", ""), "")
        axes.set_title(textwrap.fill(name, 18, max_lines=2, placeholder="…"))
        axes.tick_params(labelsize=8.5)
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    return figure


def _number(axes: Axes, shape: Shape) -> None:
    x, effects = np.array(shape.curve.points), shape.effects
    if abs(x[[0, -1]]).max() > 1e29 and len(x) > 3:  # a column that has no bounds
        x, effects = x[1:-1], effects[:, 1:-1] - effects[:, 1:-1].mean(axis=1, keepdims=True)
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


def _categories(axes: Axes, shape: Shape) -> None:
    """Draw each category's effect. Of many, only the lowest and the highest are drawn."""
    mean, half = shape.effects.mean(axis=0), _MOST_LEVELS // 2
    order = np.argsort(mean)
    order = np.concatenate([order[:half], order[-half:]]) if len(order) > _MOST_LEVELS else order
    bars = abs(np.array([of(shape.effects, axis=0) for of in (np.min, np.max)]) - mean)[:, order]
    axes.errorbar(
        range(len(order)), mean[order], bars, fmt="o", ms=2.5, elinewidth=0.7, color=COLOURS[0]
    )
    names = [shape.curve.points[place] or "(missing)" for place in order]
    names = [name if len(name) <= 14 else f"{name[:7]}…{name[-6:]}" for name in names]
    crowded = sum(map(len, names)) + 2 * len(names) > 14
    axes.set_xticks(range(len(order)), names, rotation=90 if crowded else 0)
    axes.set_xlim(-0.6, len(order) - 0.4)
