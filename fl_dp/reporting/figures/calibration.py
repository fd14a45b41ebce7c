"""Predictions beside what happened: calibration curves, decision curves, and risks over time."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from fl_dp.evaluation.metric import influence_on_mean
from fl_dp.evaluation.risks import SLOPE
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.validation import CurvePoint, curve_in
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import (
    COLOURS,
    DASHES,
    MARKERS,
    add_legend,
    add_subplots,
    label_axes,
    new_figure,
)
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import comparable, dataset_title, legend_labels
from fl_dp.reporting.runs.sites import Z
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import numbered
from fl_dp.tracking.formats import has_own_predictions

_MOST_SETTINGS = 6
_MOST_SEEDS = 5
_MOST_BINS = 10
_ROWS_IN_A_BIN = 50
_HISTOGRAM_BINS = 40
_HISTOGRAM_HEIGHT = 0.75  # in inches
_THRESHOLDS = 30
_POLICIES = "act on all", "act on none"
_THIRDS = "lowest third", "middle third", "highest third"
_CURVE = (
    "Calibration. The held-out rows are sorted by their prediction into equal bins, and each mark "
    "is a bin's mean prediction and its mean outcome, with a 95% interval for the chance in its "
    "rows. Right predictions lie on the dashed line. Below is the histogram of the predictions."
)
_DECISION = (
    "Decision curve. Acting on the rows whose risk reaches a threshold finds some events, and "
    "acts on other rows needlessly. The net benefit is the events found per row, less the needless "
    "actions weighted by the threshold's odds. A model is useful where it is above both grey lines."
)
_NOISY_CURVE = (
    "Calibration on real sites, from noisy counts of the held-out rows. Each mark is a bin's mean "
    "prediction and its share of events, with a 95% interval that covers the noise and the chance "
    "in the rows. Right predictions lie on the dashed line."
)
_OVER_TIME = (
    "Risk over time, for the held-out rows in thirds by their predicted risk. Dashed lines are the "
    "mean predictions, and steps are the Kaplan–Meier estimates, or Aalen and Johansen's where "
    "events compete. The first seed is drawn."
)


def calibration_charts(study: Study) -> Iterator[Chart]:
    """Make the calibration curve, decision curve and risks over time of comparable cells."""
    for number, cells in enumerate(comparable(study.cells), 1):
        if curve := curve_in(cells[0].runs[0].metrics):  # a study on real sites is a set by itself
            draw = partial(_draw_noisy_curve, curve, dataset_title(cells))
            yield Chart(numbered("calibration", number), _NOISY_CURVE, draw)
        drawable = [
            cell
            for cell in cells
            if cell.rows and SLOPE.name in cell.metrics and has_own_predictions(cell.runs[0])
        ]
        shown = sorted(drawable, key=lambda cell: bool(cell.baseline))[:_MOST_SETTINGS]
        if not shown:
            continue
        labels = legend_labels(shown, study.axes)
        title = dataset_title(shown)
        note = ""
        if len(shown) < len(drawable):
            note = f" {len(shown)} of {len(drawable):,} settings are drawn."
        draw = partial(_draw_calibration, labels, title)
        yield Chart(numbered("calibration", number), _CURVE + note, draw)
        if shown[0].task.predicts_risks:
            draw = partial(_draw_decision_curve, labels, title)
            yield Chart(numbered("decision_curve", number), _DECISION + note, draw)
        if shown[0].task.last_horizon:
            draw = partial(_draw_over_time, labels, title)
            yield Chart(numbered("survival", number), _OVER_TIME + note, draw)


def _bins(rows: PredictedRows, count: int) -> list[PredictedRows]:
    """Cut the rows into equal parts, in the order of their scores."""
    order = np.argsort(rows.scores, kind="stable")
    return [rows.subset(indices) for indices in np.array_split(order, count)]


def _point(rows: PredictedRows, of_risks: bool) -> CurvePoint:
    """Find a bin's mean prediction, and its mean outcome with a 95% interval.

    A share of events gets Wilson's interval, with the number of rows that its variance implies.
    That is less than their count where some are censored.
    """
    predicted, observed = float(rows.expected(rows.scores)), float(rows.observed)
    influence = influence_on_mean(rows.scores) - rows.influence_on_mean_error
    variance = float(influence @ influence)
    centre, half = observed, Z * math.sqrt(variance)
    if of_risks:
        spread = observed * (1 - observed)
        share = Z**2 * (variance / spread if spread > 0 else 1 / len(rows))  # z² over the rows
        centre = (observed + share / 2) / (1 + share)
        half = math.sqrt(share * max(spread, 0) + share**2 / 4) / (1 + share)
    return CurvePoint(predicted, observed, centre - half, centre + half)


def _draw_curve(axes: Axes, points: ArrayLike, number: int) -> Line2D:
    """Draw some `CurvePoint`s as a line with a bar at each, and return its handle."""
    predicted, observed, low, high = np.transpose(np.asarray(points))
    axes.vlines(predicted, low, high, color=COLOURS[number], linewidth=0.7)
    look: Any = {"color": COLOURS[number], "marker": MARKERS[number], "markersize": 3}
    return axes.plot(predicted, observed, linewidth=1.1, **look)[0]


def _outcome(cell: Cell) -> str:
    """Name what a cell predicts, for the label of an axis."""
    outcome = "risk" if cell.task.predicts_risks else str(cell["dataset.target"])
    horizon = cell.task.last_horizon
    return f"{outcome} by {horizon:g}" if horizon else outcome


def _draw_calibration(labels: dict[Cell, str], title: str) -> Figure:
    """Draw each cell's outcomes against its predictions, above a histogram of the predictions."""
    figure, (subfigure,) = new_figure([(1, list(labels.values()))], title)
    figure.set_figheight(figure.get_figheight() + _HISTOGRAM_HEIGHT)
    axes, below = subfigure.subplots(2, sharex=True, height_ratios=[2.6, _HISTOGRAM_HEIGHT])
    handles = {}
    scores = {}
    for number, (cell, name) in enumerate(labels.items()):
        assert cell.rows
        count = int(np.clip(cell.rows.held_out // _ROWS_IN_A_BIN, 3, _MOST_BINS))
        models = cell.predictions(cell.runs[:_MOST_SEEDS])
        if models and len(models[0]) >= count:
            of_risks = cell.task.predicts_risks
            by_seed = [[_point(rows, of_risks) for rows in _bins(m, count)] for m in models]
            handles[name] = _draw_curve(axes, np.mean(by_seed, axis=0), number)
            scores[number] = np.concatenate([model.scores for model in models])
    # The range leaves out only the rarest predictions.
    ends = [end for values in scores.values() for end in np.nanquantile(values, [0.005, 0.995])]
    low, high = _add_diagonal(axes, ends)
    edges = np.linspace(low, high, _HISTOGRAM_BINS + 1)
    for number, values in scores.items():
        percentages = 100 * np.histogram(values, edges)[0] / len(values)
        below.stairs(percentages, edges, color=COLOURS[number], linewidth=0.9)
    outcome = _outcome(next(iter(labels)))
    label_axes(axes, "", f"observed {outcome}")
    label_axes(below, f"predicted {outcome}", "% of rows")
    add_legend(subfigure, handles)
    return figure


def net_benefit(rows: PredictedRows, threshold: float, treated: np.ndarray) -> float:
    """Find the events found per row by acting on the rows `treated`, less the needless actions.

    Each of those counts as much as the threshold's odds (Vickers and Elkin 2006). With censored
    rows, the share of events among the treated is a life table's estimate.
    """
    if not treated.any():
        return 0.0
    events = float(rows.subset(np.flatnonzero(treated)).observed)
    return float(treated.mean()) * (events - (1 - events) * threshold / (1 - threshold))


def _draw_decision_curve(labels: dict[Cell, str], title: str) -> Figure:
    """Draw each cell's net benefit against the threshold, beside acting on all rows and on none."""
    figure, (subfigure,) = new_figure([(1, [*labels.values(), *_POLICIES])], title)
    (axes,) = add_subplots(subfigure, 1)
    models = {cell: cell.predictions(cell.runs[:_MOST_SEEDS]) for cell in labels}
    handles = {}
    if first := next((rows for of_cell in models.values() for rows in of_cell), None):
        highest = np.clip(np.nan_to_num(np.quantile(first.scores, 0.99)), 0.05, 0.95)
        thresholds = np.linspace(0, highest, _THRESHOLDS)
        for colour, (cell, name) in zip(COLOURS, labels.items(), strict=False):
            if by_seed := [
                [net_benefit(rows, level, rows.scores >= level) for level in thresholds]
                for rows in models[cell]
            ]:
                benefits = np.mean(by_seed, axis=0)
                handles[name] = axes.plot(thresholds, benefits, color=colour, linewidth=1.1)[0]
        of_all = [net_benefit(first, level, np.ones(len(first), bool)) for level in thresholds]
        look: Any = {"color": "0.35", "linewidth": 0.8}
        of_none = [0.0] * len(thresholds)
        for policy, line, style in zip(_POLICIES, (of_all, of_none), DASHES, strict=False):
            handles[policy] = axes.plot(thresholds, line, linestyle=style, **look)[0]
        if of_all[0] > 0:  # which is the share of events, and the most that can be gained
            axes.set(xlim=(0, highest), ylim=(-0.15 * of_all[0], 1.05 * of_all[0]))
    label_axes(axes, f"threshold of {_outcome(next(iter(labels)))}", "net benefit")
    add_legend(subfigure, handles)
    return figure


def _draw_noisy_curve(curve: list[CurvePoint], title: str) -> Figure:
    """Draw the curve that a run on real sites logged, with each point's interval."""
    figure, (subfigure,) = new_figure([(1, [])], title)
    (axes,) = add_subplots(subfigure, 1)
    _draw_curve(axes, curve, 0)
    _add_diagonal(axes)
    label_axes(axes, "predicted risk", "observed risk")
    return figure


def _add_diagonal(axes: Axes, also: Sequence[float] = ()) -> tuple[float, float]:
    """Draw the line on which right predictions lie, and return the one range of both axes.

    That range takes in the values `also`.
    """
    ends = *axes.get_xlim(), *axes.get_ylim(), *also
    low, high = min(ends), max(ends)
    axes.plot([low, high], [low, high], "--", color="0.35", linewidth=0.8, zorder=1)
    axes.set(xlim=(low, high), ylim=(low, high))
    return low, high


def _draw_over_time(labels: dict[Cell, str], title: str) -> Figure:
    """Draw a panel for each cell, with the predicted and the observed risks over time."""
    figure, (subfigure,) = new_figure([(len(labels), _THIRDS)], title)
    subplots = add_subplots(subfigure, len(labels), share_x=True, share_y=True)
    for axes, (cell, name) in zip(subplots, labels.items(), strict=True):
        for model in cell.predictions(cell.runs[:1]):
            thirds = _bins(model, min(len(_THIRDS), len(model)))
            for colour, rows in zip(COLOURS, thirds, strict=False):
                predicted = {time: rows.expected(r) for time, r in rows.risks_by_time.items()}
                times = np.linspace(0, max(predicted), 400)
                observed = rows.observed_by(times.astype(np.float32))
                axes.step(times, observed, where="post", color=colour, linewidth=0.9)
                line = [0, *predicted], [0, *predicted.values()]
                axes.plot(*line, "--", color=colour, linewidth=1.1)
        label_axes(axes, f"time ({cell['dataset.target']})", "risk of the event", name)
    handles = {third: Line2D([], [], color=COLOURS[index]) for index, third in enumerate(_THIRDS)}
    add_legend(subfigure, handles)
    return figure
