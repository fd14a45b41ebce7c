"""Predictions beside what happened: calibration curves, and risks over time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl_dp.evaluation.risks import SLOPE
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import (
    COLOURS,
    MARKERS,
    add_legend,
    label_axes,
    new_figure,
    slots,
)
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import comparable, dataset_title, varying
from fl_dp.reporting.runs.predictions import read_predictions
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import joined, numbered
from fl_dp.tracking.formats import has_own_predictions

_MOST_SETTINGS, _MOST_SEEDS, _MOST_BINS, _ROWS_IN_A_BIN = 6, 5, 10, 50
_THIRDS = "lowest third", "middle third", "highest third"
_CURVE = (
    "Calibration. The held-out rows are sorted by their prediction into equal bins, and each mark "
    "is a bin's mean prediction and its mean outcome. Right predictions lie on the dashed line."
)
_OVER_TIME = (
    "Risk over time, for the held-out rows in thirds by their predicted risk. Dashed lines are the "
    "mean predictions, and steps are the Kaplan–Meier estimates. The first seed is drawn."
)


def calibration_charts(study: Study) -> Iterator[Chart]:
    """Make a calibration curve for each set of comparable cells, and their risks over time."""
    for number, cells in enumerate(comparable(study.cells), 1):
        able = [c for c in cells if c.rows and SLOPE.name in c.metrics]
        able = [cell for cell in able if has_own_predictions(cell.runs[0])]
        if not (shown := sorted(able, key=lambda cell: bool(cell.baseline))[:_MOST_SETTINGS]):
            continue
        keys = varying(shown, study.axes)
        named = {cell: joined(cell.baseline, cell.title(keys)) for cell in shown}
        plain = [cell for cell in shown if cell.baseline and not cell.private]
        names = [cell.baseline for cell in plain]
        named |= {cell: cell.baseline for cell in plain if names.count(cell.baseline) == 1}
        title = dataset_title(shown)
        some = f" {len(shown)} of {len(able):,} settings are drawn." if able[len(shown) :] else ""
        yield Chart(numbered("calibration", number), _CURVE + some, partial(_curves, named, title))
        if shown[0].task.last_horizon:
            draw = partial(_over_time, named, title)
            yield Chart(numbered("survival", number), _OVER_TIME + some, draw)


def _bins(rows: PredictedRows, count: int) -> list[PredictedRows]:
    """Cut the rows into equal parts, in the order of their scores."""
    order = np.argsort(rows.scores, kind="stable")
    return [rows.subset(indices) for indices in np.array_split(order, count)]


def _curves(named: dict[Cell, str], title: str) -> Figure:
    figure, (part,) = new_figure([(1, list(named.values()))], title)
    (axes,) = slots(part, 1)
    handles, first = {}, next(iter(named))
    for colour, (cell, name) in enumerate(named.items()):
        assert cell.rows
        count = int(np.clip(cell.rows.held_out // _ROWS_IN_A_BIN, 3, _MOST_BINS))
        points = [
            [(rows.mean(rows.scores), rows.observed) for rows in _bins(model, count)]
            for model in read_predictions(cell.store, cell.runs[:_MOST_SEEDS]) or ()
            if len(model) >= count
        ]
        if points:
            look: Any = {"color": COLOURS[colour], "marker": MARKERS[colour], "markersize": 3.5}
            handles[name] = axes.plot(*np.mean(points, axis=0).T, linewidth=1.1, **look)[0]
    low, high = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
    axes.plot([low, high], [low, high], "--", color="0.35", linewidth=0.8, zorder=1)
    axes.set(xlim=(low, high), ylim=(low, high))
    what = "risk" if first.task.predicts_risks else str(first["dataset.target"])
    if horizon := first.task.last_horizon:
        what += f" by {horizon:g}"
    label_axes(axes, f"predicted {what}", f"observed {what}")
    add_legend(part, handles)
    return figure


def _over_time(named: dict[Cell, str], title: str) -> Figure:
    figure, (part,) = new_figure([(len(named), _THIRDS)], title)
    for axes, (cell, name) in zip(slots(part, len(named), True, True), named.items(), strict=True):
        for model in read_predictions(cell.store, cell.runs[:1]) or ():
            thirds = _bins(model, min(len(_THIRDS), len(model)))
            for colour, rows in zip(COLOURS, thirds, strict=False):
                predicted = {time: rows.mean(risks) for time, risks in rows.risks_by_time.items()}
                times = np.linspace(0, max(predicted), 400)
                observed = rows.observed_by(times.astype(np.float32))
                axes.step(times, observed, where="post", color=colour, linewidth=0.9)
                line = [0, *predicted], [0, *predicted.values()]
                axes.plot(*line, "--", color=colour, linewidth=1.1)
        label_axes(axes, f"time ({cell['dataset.target']})", "risk of the event", name)
    add_legend(part, {n: Line2D([], [], color=c) for n, c in zip(_THIRDS, COLOURS, strict=False)})
    return figure
