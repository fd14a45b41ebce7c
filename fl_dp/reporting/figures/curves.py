"""What each column adds to an additive model's prediction, with its spread over the seeds."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_dp.data.encoding.curves import Curve, curves_of
from fl_dp.data.encoding.features import Category, Encoding, Number
from fl_dp.errors import FlDpError
from fl_dp.reporting.content import Chart, Section
from fl_dp.reporting.figures.panels import COLOURS, HEIGHT, WIDTH
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import TASK, dataset_title, varying, without_baselines
from fl_dp.reporting.runs.stored_task import has_positive
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import further_settings, joined, numbered
from fl_dp.tasks.task import Effect
from fl_dp.tracking.models import Stored, read_folder
from fl_dp.tracking.runs import PARENT_TAG

_MOST_SETTINGS = 3
_MOST_FIGURES = 3  # for each setting
_CURVES_IN_A_FIGURE = 12
_CURVES_ACROSS = 3
_MOST_LEVELS = 8  # the categories of one column that are drawn
_UNITS = {"log": " (log scale)", "year": " (year)", "month": " (month)"}
_ABOUT = (
    "An additive model's prediction is a sum with one term for each column. A curve shows that "
    "term, less its mean over the marked points, so only differences along a curve have a meaning. "
    "All curves have one scale, and bands and bars span the seeds. The curves describe the model, "
    "and are no causal effects."
)
_WITHOUT_CURVES = (
    "An MLP mixes its columns, so it has no curve for each. To see what each column does, run the "
    "study with model=additive. For effects with intervals, use algorithm=newton."
)


class Shape(NamedTuple):
    """One column's curve, in the model of each seed."""

    feature: Number | Category
    points: list[Any]  # the numbers between which it is straight, or the categories' names
    effects: np.ndarray  # (seeds, points)
    label: str  # of the scale on which the effects add up


def model_curves(study: Study) -> Section:
    """Make the section that draws the additive models' curves, or says how to get some."""
    section = Section("What the model has learnt")
    rivals = without_baselines(study.cells)
    cells = [cell for cell in rivals if cell["model"] == "additive"]
    keys = [key for key in varying(cells, study.axes) if key not in ("dataset", "encoder")]
    learnt = {cell: shapes for cell in cells[:_MOST_SETTINGS] if (shapes := _shapes_of(cell))}
    if learnt:
        section.parts.append(_ABOUT)
    elif not cells and any(cell["model"] == "mlp" for cell in rivals):
        section.parts.append(_WITHOUT_CURVES)
    for number, (cell, shapes) in enumerate(learnt.items(), 1):
        alike = (learnt[other] for other in learnt if not varying([cell, other], TASK))
        span = _span([shape for other in alike for shape in other])
        title = joined(dataset_title([cell]), cell.title(keys or ["epsilon"]))
        section.parts.extend(_charts(shapes, numbered("curves", number), title, span))
    if learnt:
        section.parts.extend(further_settings(len(cells) - _MOST_SETTINGS))
    return section


def _charts(
    shapes: list[Shape], name: str, title: str, span: tuple[float, float]
) -> Iterator[Chart]:
    """Make the figures of one cell's curves, whose y axes all have the range `span`."""
    starts = range(0, len(shapes), _CURVES_IN_A_FIGURE)
    for page, first in enumerate(starts[:_MOST_FIGURES], 1):
        shown = shapes[first : first + _CURVES_IN_A_FIGURE]
        caption = f"Each column's effect on the prediction, the largest first ({title})."
        if len(shown) < len(shapes):
            caption += f" These are columns {first + 1} to {first + len(shown)} of {len(shapes):,}."
        draw = partial(_draw, shown, title, span)
        yield Chart(f"{name}_page_{page}" if page > 1 else name, caption, draw)


def _span(shapes: list[Shape]) -> tuple[float, float]:
    """Find a range that holds all the curves, with a margin."""
    low = min(float(shape.effects.min()) for shape in shapes)
    high = max(float(shape.effects.max()) for shape in shapes)
    margin = (high - low) / 20 or 1
    return low - margin, high + margin


def _shapes_of(cell: Cell) -> list[Shape]:
    """Read the curves of a cell's models, the largest first. There are none if those are gone."""
    try:
        models = [_read_model(cell, run.id) for run in cell.runs]
        # An estimated schema has no spellings, but the study that a forecast belongs to has.
        study_run = cell.runs[0].tags.get(PARENT_TAG)
        spelt_by = _read_model(cell, study_run) if study_run else models[0]
    except FlDpError:
        return []
    effects = [_effect(model, cell) for model in models]
    by_seed = [
        list(curves_of(Encoding.from_json(stored["encoding"]), effect.weights[:, None]))
        for (stored, _), effect in zip(models, effects, strict=True)
        if effect
    ]
    if not (effects[0] and by_seed):
        return []
    features = Encoding.from_json(spelt_by[0]["encoding"]).features
    spellings = {f.column: f.spellings for f in features if isinstance(f, Category)}
    every_curve = [curve for curves in by_seed for curve in curves]
    shapes = [
        _shape(curve, every_curve, spellings.get(curve.feature.column, {}), effects[0].label)
        for curve in by_seed[0]
        if len(curve.points) > 1
    ]
    return sorted(shapes, key=lambda shape: -np.ptp(shape.effects.mean(axis=0)))


def _read_model(cell: Cell, run_id: str) -> Stored:
    """Read a run's model from its files alone, so that the report need not wait for MLflow."""
    with cell.store.artifact(run_id, "model") as folder:
        return read_folder(folder)


def _shape(
    curve: Curve, every_curve: list[Curve], spellings: Mapping[str, str], label: str
) -> Shape:
    """Centre each seed's curve of one column on its mean, at the points of the first seed's.

    Seeds that estimate their schemas can have other knots and categories. One that lacks any of
    these categories is left out.
    """

    def role(feature: Number | Category) -> tuple[str, str]:
        return feature.column, getattr(feature, "reader", "")

    feature, points = curve.feature, curve.points
    by_seed = [other for other in every_curve if role(other.feature) == role(feature)]
    if isinstance(feature, Number):
        if max(abs(points[0]), abs(points[-1])) > 1e29 and len(points) > 3:
            points = points[1:-1]  # a column without bounds has its ends far out
        rows = [np.interp(points, other.points, other.effects[:, 0]) for other in by_seed]
    else:
        rows = [
            other.effects[[other.points.index(point) for point in points], 0]
            for other in by_seed
            if set(points) <= set(other.points)
        ]
        points = [spellings.get(point, point) or "(missing)" for point in points]
    effects = np.array(rows)
    return Shape(feature, points, effects - effects.mean(axis=1, keepdims=True), label)


def _effect(model: Stored, cell: Cell) -> Effect | None:
    """Ask the task which effect the curves show. Many classes without a positive one have none."""
    stored, state = model
    task = cell.task.from_json(stored.get("task", {}))
    weights = state["0.weight"].astype(float).T
    return task.effect(weights, stored["target"], stored["classes"], has_positive(cell.runs[0]))


def _draw(shapes: list[Shape], title: str, span: tuple[float, float]) -> Figure:
    """Draw a small panel for each column. They share a y axis, whose range is `span`."""
    rows = math.ceil(len(shapes) / _CURVES_ACROSS)
    across = min(len(shapes), _CURVES_ACROSS)
    with_long_names = {
        place // _CURVES_ACROSS for place, shape in enumerate(shapes) if _is_crowded(_levels(shape))
    }
    height = min(1.35 * rows + 0.75 * len(with_long_names) + 0.6, HEIGHT)
    figure = Figure((WIDTH, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, 66))
    label = textwrap.shorten(shapes[0].label, 22 * rows + 8, placeholder="…")
    figure.supylabel(label, size="medium")
    for place, shape in enumerate(shapes):
        axes = figure.add_subplot(rows, across, place + 1)
        feature = shape.feature
        if isinstance(feature, Number):
            _draw_numeric(axes, shape)
        else:
            _draw_categories(axes, shape)
        name = feature.column + _UNITS.get(getattr(feature, "reader", ""), "")
        axes.set_title(textwrap.fill(name, 18, max_lines=2, placeholder="…"))
        axes.set_ylim(span)
        axes.tick_params(labelsize=8.5, labelleft=place % across == 0)
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    return figure


def _draw_numeric(axes: Axes, shape: Shape) -> None:
    """Draw a numeric column's curve, with a band that spans the seeds."""
    x = np.array(shape.points)
    effects = shape.effects
    if getattr(shape.feature, "reader", "") == "log":
        x = np.sign(x) * np.expm1(abs(x))
        axes.set_xscale("symlog")
        axes.set_xticks(x[[0, -1]], [f"{float(f'{end:.3g}'):,.10g}" for end in x[[0, -1]]])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(2, steps=[1, 2, 5, 10]))
    axes.plot(x, effects.mean(axis=0), color=COLOURS[0], linewidth=1.1, marker="o", markersize=2)
    axes.fill_between(
        x, effects.min(axis=0), effects.max(axis=0), color=COLOURS[0], alpha=0.2, lw=0
    )


def _levels(shape: Shape) -> dict[int, str]:
    """Name the categories to draw, by their places. Of many, the middle is left out."""
    if isinstance(shape.feature, Number):
        return {}
    order = np.argsort(shape.effects.mean(axis=0)).tolist()
    if len(order) > _MOST_LEVELS:
        half = _MOST_LEVELS // 2
        order = order[:half] + order[-half:]
    names = {place: shape.points[place] for place in order}
    return {p: name if len(name) <= 14 else f"{name[:7]}…{name[-6:]}" for p, name in names.items()}


def _is_crowded(levels: dict[int, str]) -> bool:
    """Tell whether the categories' names must stand upright to fit below a panel."""
    return sum(len(name) + 2 for name in levels.values()) > 14


def _draw_categories(axes: Axes, shape: Shape) -> None:
    """Draw each category's effect, with a bar that spans the seeds."""
    levels = _levels(shape)
    effects = shape.effects[:, list(levels)]
    mean = effects.mean(axis=0)
    bars = abs(np.array([effects.min(axis=0), effects.max(axis=0)]) - mean)
    places = range(len(levels))
    axes.errorbar(places, mean, bars, fmt="o", ms=2.5, elinewidth=0.7, color=COLOURS[0])
    axes.set_xticks(places, levels.values(), rotation=90 if _is_crowded(levels) else 0)
    axes.set_xlim(-0.6, len(levels) - 0.4)
