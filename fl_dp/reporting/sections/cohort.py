"""A cohort's description as a page: its table, and any curves."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from fl_dp.cohort.estimates import Description
from fl_dp.cohort.layout import ALL
from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Chart, Section, Table, Terms
from fl_dp.reporting.figures.cohort import CURVES, MOST_CURVES, draw_curves
from fl_dp.reporting.text import listed
from fl_dp.reporting.words import PRIVACY_TERMS

_OF_NUMBERS = {
    "mean": "mean",
    "sd": "SD",
    "q1": "lower quartile",
    "median": "median",
    "q3": "upper quartile",
}


def cohort_sections(description: Description, privacy: Mapping[str, Any]) -> list[Section]:
    """Make the sections of a description that had this privacy report."""
    units = "people" if privacy["unit"] == "person" else "rows"
    by = f", by {description.grouped_by}" if description.grouped_by else ""
    caption = (
        f"The cohort{by}, at ε = {privacy['epsilon']:.3g}. Each 95% interval covers the noise. A "
        f"percentage is of all the group's {units}, including those that lack a value."
    )
    table = Table("table_1", caption, description.table, _shown(description, units), unfolded=True)
    charts = _charts(description, by)
    size = description.table.set_index(["column", "group"])["value"].loc[[("", ALL)]].iloc[0]
    sentence = (
        f"This describes about {size:,.0f} {units}{by}, with DP at ε = {privacy['epsilon']:.3g}, "
        "so every number has some noise."
    )
    sections = [Section("Table 1", [sentence, Terms(PRIVACY_TERMS), *charts[:1], table])]
    if not description.curves.empty:
        sections.append(Section("Curves", [*charts[1:], _curve_table(description)]))
    return [*sections, Section("How to read it", list(_notes(description, privacy)))]


def _shown(description: Description, units: str) -> pd.DataFrame:
    """Lay the table out as a paper has it, with a column for each group."""
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for column, level, group, statistic, *estimate in description.table.to_numpy():
        if not column:
            label, text = (units, "number"), _text(estimate, 1)
        elif statistic == "share":
            label, text = (column, f"{level}, %"), _text([100 * share for share in estimate], 1)
        elif statistic in _OF_NUMBERS:
            low, high = description.bounds[column]
            digits = max(2 - math.floor(math.log10(high - low)), 1)
            label, text = (column, _OF_NUMBERS[statistic]), _text(estimate, digits)
        else:
            continue
        # The line break puts the groups under one header, and the space keeps a name as it is.
        header = "all" if group == ALL else f"{description.grouped_by}\n{group} "
        lines.setdefault(label, {})[header] = text
    shown = pd.DataFrame(lines.values())
    names = pd.Series([column for column, _ in lines])
    shown.insert(0, "column", names.mask(names == names.shift(), ""))
    shown.insert(1, "statistic", [label for _, label in lines])
    return shown


def _text(estimate: list[float], digits: int) -> str:
    """Write a value with its interval, or nothing if it is undefined."""
    value, low, high = estimate
    return "" if math.isnan(value) else Estimate(value, low, high, 1).text(True, digits)


def _charts(description: Description, by: str) -> list[Chart]:
    """Make a figure of each kind of curve that the description has. The first one leads."""
    curves = description.curves
    charts: list[Chart] = []
    for statistic, (name, label) in CURVES.items():
        if not curves.empty and (curves["statistic"] == statistic).any():
            caption = f"{label}{by}, with 95% bands for the noise and noisy numbers at risk."
            if curves["group"].nunique() > MOST_CURVES + 1:
                caption += f" Only the {MOST_CURVES} largest groups are drawn."
            draw = partial(draw_curves, description, statistic)
            charts.append(Chart(name, caption, draw, leads=not charts))
    return charts


def _curve_table(description: Description) -> Table:
    """Tabulate every point of the curves for the CSV file, and those at the ticks for the page."""
    curves = description.curves
    at_ticks = curves[curves["time"].isin(description.ticks)]
    shown = pd.DataFrame(
        {
            "group": at_ticks["group"],
            "statistic": at_ticks["statistic"].str.replace("_", " "),
            "time": at_ticks["time"].map("{:g}".format),
            "value": [
                _text(estimate, 1 if statistic == "at_risk" else 3)
                for _, _, statistic, *estimate in at_ticks.to_numpy()
            ],
        }
    )
    caption = "The curves and the numbers at risk. The CSV file has every point."
    return Table("curves", caption, curves, shown)


def _notes(description: Description, privacy: Mapping[str, Any]) -> Iterator[str]:
    """Write the paragraphs on what the numbers and their intervals cover."""
    yield (
        "Every number has noise, as privacy.md explains. An interval says how far the noise may "
        "have moved it from this cohort's own figure, and nothing about a wider population. Where "
        "the noise could hide a group, its shares and means are left empty."
    )
    yield (
        "A value that was not declared counts as (missing), or as (other) where the column has "
        "that line. So does a cell that could not be read."
    )
    if privacy["unit"] == "person":
        yield "Each person counts once, with their first row."
    if bounds := description.bounds:
        ranges = listed(
            [f"{name} from {low:g} to {high:g}" for name, (low, high) in bounds.items()]
        )
        yield (
            f"A number beyond its bounds counts as the bound: {ranges}. Quartiles come from bins "
            "between those, and their intervals cover that too."
        )
    if not description.curves.empty:
        yield (
            "The curves are estimated at the marked times, and joined by straight lines. A row "
            "that enters or is censored between two of them is at risk for half of that interval. "
            "The bands do not cover the error in that, which matters where many are censored on "
            "one day. A band covers each time by itself, and a curve ends where the noise could "
            "hide the number at risk."
        )
