"""What privacy costs an effect estimate: each fit's intervals, beside those of the exact fit."""

import io
import math
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Chart, Note, Section, Table
from fl_dp.reporting.figures.forest import MOST_PANELS, Forest, draw_forest
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import Study
from fl_dp.tracking.models import read_effects

_WIDEST = 1.25  # times the exact fit's interval, on the scale of the coefficient
_TERM = ["column", "level", "reference"]

_Fits = list[pd.DataFrame]  # the effects of each seed, by term


def effects(study: Study) -> Section:
    """Make the section on the runs that estimated effects. It is empty if none did."""
    candidates = [cell for cell in study.cells if not (cell.baseline and cell.private)]
    fits = {cell: seeds for cell in candidates if (seeds := _fits_of(cell))}
    lines = {
        study.name_of(line): [cell for cell in study.with_counterparts(line) if cell in fits]
        for line in study.lines
        if line[0] in fits
    }
    in_a_line = {cell for line in lines.values() for cell in line}
    lines |= {study.full_name(cell): [cell] for cell in fits if cell not in in_a_line}

    section = Section("Effects")
    for number, (label, line) in enumerate(lines.items(), 1):
        name = "effects" if len(lines) == 1 else f"effects_{number}"
        _add_line(section, name, label, {cell: fits[cell] for cell in line})
    return section


def _fits_of(cell: Cell) -> _Fits:
    """Read the effects that each of a cell's seeds estimated, if any."""
    files = (read_effects(cell.store, run) for run in cell.runs)
    as_text = dict.fromkeys([*_TERM, "note"], str)
    tables = (pd.read_csv(io.BytesIO(file), converters=as_text) for file in files if file)
    return [table.set_index(_TERM) for table in tables]


def _add_line(section: Section, name: str, label: str, fits: dict[Cell, _Fits]) -> None:
    """Add the figure, the table and the findings of fits that differ only in ε."""
    firsts = {_row_name(cell): seeds[0] for cell, seeds in fits.items()}
    last = list(firsts.values())[-1]
    exposure = list(last.index[last["exposure"]])
    setting = f" With {label}." if label else ""
    caption = f"Effects with 95% intervals for sampling and noise, from the first seed.{setting}"
    is_asked = next(iter(fits))["algorithm"] == "newton"  # then the effects open the report
    terms = (exposure or list(last.index))[:MOST_PANELS]
    section.parts.append(Chart(f"{name}_forest", caption, partial(_draw, firsts, terms), is_asked))
    frame = pd.concat(firsts, names=["fit"]).reset_index()
    texts = {row: table.apply(_text, axis=1) for row, table in firsts.items()}
    shown = pd.concat(texts, axis=1).fillna("").reset_index()
    section.parts.append(Table(name, caption, frame, shown, ends=True))
    if len(fits) > 1 and not list(fits)[-1].private:
        for term in exposure[:MOST_PANELS]:
            if finding := _least_epsilon(fits, term):
                note = Note("What does privacy cost the effect?", finding + setting, leads=True)
                section.parts.append(note)


def _least_epsilon(fits: dict[Cell, _Fits], term: tuple[str, ...]) -> str:
    """Say from which ε the term's interval is nearly as narrow as the exact fit's."""
    *private, exact = fits
    exact_row = fits[exact][0].loc[term]
    if not (effect := _estimate(exact_row)).count:
        return ""
    in_words = effect.in_words(_digits(effect))
    start = f"Without DP, the {exact_row['measure']} of {_title(term)} is {in_words}."
    if not all(term in seed.index for cell in private for seed in fits[cell]):
        return f"{start} Not every private fit has this term. For a curve, set its dataset.knots."
    for cell in private:
        errors = [seed["standard_error"][term] for seed in fits[cell]]
        width = np.median(np.nan_to_num(errors, nan=math.inf)) / exact_row["standard_error"]
        if width <= _WIDEST:
            return (
                f"{start} The least ε at which its interval is within a quarter of that width is "
                f"{cell.claimed_epsilon:g}, where it is {width:.2f} times as wide."
            )
    return f"{start} At no ε that was run is its interval within a quarter of that width."


def _row_name(cell: Cell) -> str:
    """Name a fit by its budget, for its row in a figure or a table."""
    return cell.budget if cell.private else "exact"


def _title(term: tuple[str, ...]) -> str:
    """Name a term by its column, its level and any level that it is compared with."""
    column, name, reference = term
    return f"{column} {name} against {reference}" if reference else f"{column} {name}"


def _estimate(row: pd.Series) -> Estimate:
    """Read an effect and its interval from its row. The count is 0 if it is not estimable."""
    count = 0 if math.isnan(row["ratio"]) else 1
    return Estimate(row["ratio"], row["ci_low"], row["ci_high"], count)


def _digits(effect: Estimate) -> int:
    """Count the digits after the point that give two of an effect's interval's width."""
    width = min(effect.high - effect.low, 1) or 1
    return max(1 - math.floor(math.log10(width)), 2)


def _text(row: pd.Series) -> str:
    """Write an effect with its interval, for a table."""
    effect = _estimate(row)
    return effect.text(with_ends=True, digits=_digits(effect)) if effect.count else "not estimable"


def _draw(tables: dict[str, pd.DataFrame], terms: list[tuple[str, ...]]) -> Figure:
    """Draw a panel for each term, and in it a row for each fit."""
    measure = next(iter(tables.values()))["measure"].iloc[0]
    is_ratio = measure.endswith("ratio")
    panels = []
    rows = {name: name for name in tables}
    for term in terms:
        marks = {}
        for name, table in tables.items():
            if term in table.index and (effect := _estimate(table.loc[term])).count:
                marks[name] = effect
            else:
                rows[name] = f"{name} (not estimable)" if len(terms) == 1 else name
        panels.append(Forest(_title(term), {"": marks}, float(is_ratio)))
    figure = draw_forest(rows, panels, f"The {measure} by ε")
    for axes in figure.axes if is_ratio else ():
        limits = axes.get_xlim()
        if limits[1] > 10 * max(limits[0], 0):  # a narrow range looks alike on either scale
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
    return figure
