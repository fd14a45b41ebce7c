"""A cohort's survival or incidence by group, with its numbers at risk below."""

import textwrap

import pandas as pd
from matplotlib.figure import Figure

from fl_dp.cohort.estimates import Description
from fl_dp.cohort.layout import ALL
from fl_dp.reporting.figures.panels import COLOURS, MARKERS, WIDTH

# For each statistic, the name of its figure's files and the label of its axis.
CURVES = {
    "survival": ("survival", "Survival"),
    "incidence": ("incidence", "Cumulative incidence of the event"),
    "competing_incidence": ("competing_incidence", "Cumulative incidence of competing events"),
}
MOST_CURVES = len(COLOURS)
_PANEL_HEIGHT, _LINE_HEIGHT = 2.7, 0.19  # in inches
_LONGEST_NAME = 18
_MOST_INSIDE = 3  # a legend of more groups would hide the curves


def draw_curves(description: Description, statistic: str) -> Figure:
    """Draw one statistic's curves."""
    curves, ticks = description.curves, description.ticks
    at_risk = curves[(curves["statistic"] == "at_risk") & curves["time"].isin(ticks)]
    groups = _groups_to_draw(at_risk)
    heights = [_PANEL_HEIGHT, _LINE_HEIGHT * len(groups)]
    figure = Figure((WIDTH, sum(heights) + 0.8), layout="constrained")
    axes, below = figure.subplots(2, height_ratios=heights)

    for place, group in enumerate(groups):
        colour = COLOURS[place]
        points = curves[(curves["statistic"] == statistic) & (curves["group"] == group)]
        times = points["time"]
        look = {"color": colour, "marker": MARKERS[place], "markersize": 2, "linewidth": 1.1}
        axes.plot(times, points["value"], **look)
        axes.fill_between(times, points["ci_low"], points["ci_high"], color=colour, alpha=0.2, lw=0)
        for time, count in at_risk.loc[at_risk["group"] == group, ["time", "value"]].to_numpy():
            below.text(time, place, f"{count:,.0f}", color=colour, ha="center", va="center")

    margin = (ticks[-1] - ticks[0]) / 14  # room for the first and the last number at risk
    span = ticks[0] - margin, ticks[-1] + margin
    bottom, top = axes.get_ylim()
    axes.set(xlim=span, ylim=(max(bottom, -0.005), min(top, 1.005)), xlabel=description.time)
    axes.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
    axes.set_ylabel(textwrap.fill(CURVES[statistic][1], 28))
    if groups != [ALL]:
        legend = axes.legend(axes.lines, map(_short, groups), title=_short(description.grouped_by))
        if len(groups) > _MOST_INSIDE:
            legend.set_loc("upper left")
            legend.set_bbox_to_anchor((1, 1))
    below.set(xlim=span, ylim=(len(groups) - 0.5, -0.5), xticks=[], frame_on=False)
    below.set_yticks(range(len(groups)), list(map(_short, groups)))
    below.set_title("Number at risk, with noise", loc="left")
    below.tick_params(length=0)
    below.grid(False)
    return figure


def _groups_to_draw(at_risk: pd.DataFrame) -> list[str]:
    """Return the largest groups in their own order, or all the rows if there are no groups."""
    sizes = at_risk.groupby("group", sort=False)["value"].max().drop(ALL)
    largest = sizes.nlargest(MOST_CURVES).index
    return [group for group in sizes.index if group in largest] or [ALL]


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
