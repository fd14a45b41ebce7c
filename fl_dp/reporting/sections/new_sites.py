"""How a model does at sites that it was not trained on (internal-external cross-validation)."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.pooling import Pooled, pooled
from fl_dp.evaluation.risks import MEAN_ERROR, SLOPE
from fl_dp.reporting.content import Chart, Note, Section, Table
from fl_dp.reporting.figures.forest import Forest, chart_of_sites
from fl_dp.reporting.runs.cell import within
from fl_dp.reporting.runs.grouping import dataset_title, without_baselines
from fl_dp.reporting.runs.sites import (
    NOT_JUDGED,
    Sites,
    Z,
    comparable_runs,
    declared_metrics,
    read_sites,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import joined, numbered, plural
from fl_dp.reporting.words import about, name_of

_IF_CALIBRATED = {MEAN_ERROR.name: 0.0, SLOPE.name: 1.0}  # the values of a calibrated model
_POOLED_ROWS = "(pooled)", "(a new site)"  # the keys of the two rows that are no sites
_MOST_SETTINGS = 6
_METHOD = (
    "Each site here is scored by a model that was trained without it. The pooled estimate is a "
    "random-effects meta-analysis of the judged sites. The range for a new site is its 95% "
    f"prediction interval, which is wide where the sites differ. {NOT_JUDGED}"
)

Marks = dict[str, dict[str, Estimate]]  # by metric, and by site or pooled row


def at_new_sites(study: Study) -> Section:
    """Make the section on the settings whose held-out rows are whole sites."""
    section = Section("At sites that were left out")
    cells = [cell for cell in without_baselines(study.cells) if cell.holds_out_sites]
    for number, cell in enumerate(cells[:_MOST_SETTINGS], 1):
        sites = read_sites(cell, comparable_runs(cell)[0], "site")
        if not (sites and sites.table["judged"].any()):
            continue
        wanted = *cell.main_metrics[:1], *_IF_CALIBRATED, *declared_metrics(cell, sites)
        metrics = [metric for metric in wanted if sites.samples.get(metric)]
        marks = {metric: _marks(sites, metric) for metric in metrics}
        name = numbered("new_sites", number)
        setting = study.full_name(cell)
        if not section.parts:
            section.parts.append(_METHOD)
        section.parts.append(_chart(name, sites, marks, joined(dataset_title([cell]), setting)))
        section.parts.append(_table(name, sites, marks, setting))
        if metrics and _POOLED_ROWS[0] in marks[metrics[0]]:
            section.parts.append(_in_words(marks, setting))
    if section.parts and len(cells) > _MOST_SETTINGS:
        rest = len(cells) - _MOST_SETTINGS
        section.parts.append(f"{plural(rest, 'further setting')} can be chosen with --rows.")
    return section


def _marks(sites: Sites, metric: str) -> dict[str, Estimate]:
    """Estimate a metric at each judged site and, if there are several, pooled over them."""
    marks = {site: sample.estimate() for site, sample in sites.samples[metric].items()}
    if len(usable := [mark for mark in marks.values() if mark.half > 0]) > 1:
        marks |= zip(_POOLED_ROWS, _pooled(usable, metric), strict=True)
    return {key: within(mark, metric) for key, mark in marks.items()}


def _pooled(by_site: list[Estimate], metric: str) -> Pooled:
    """Pool the sites' estimates, on the scale that the metric asks for."""
    values, errors = np.array([(site.mean, site.half / Z) for site in by_site]).T
    if not about(metric).pooled_as_log_odds:
        return pooled(values, errors)
    values = values.clip(1e-3, 1 - 1e-3)
    log_odds_errors = errors / (values * (1 - values))  # by the delta method
    return Pooled._make(map(_from_log_odds, pooled(logit(values), log_odds_errors)))


def _from_log_odds(log_odds: Estimate) -> Estimate:
    """Turn an estimate of log-odds into one of a probability."""
    mean, low, high = expit(log_odds[:3]).tolist()
    return Estimate(mean, low, high, log_odds.count)


def _in_words(marks: Marks, setting: str) -> Note:
    """Write a paragraph on the first metric, pooled over the sites."""
    metric = next(iter(marks))
    mean, new = (marks[metric][key] for key in _POOLED_ROWS)
    text = (
        f"Over the {plural(mean.count, 'site')} that can be judged, each left out of training, the "
        f"pooled {name_of(metric)} is {mean.in_words()}."
    )
    if new.half > 0:
        text += f" A new site can expect from {new.low:.3f} to {new.high:.3f}."
    return Note(f"Would it work at a new site ({setting})?", text, leads=True)


def _pooled_rows(marks: Marks) -> list[str]:
    """List the keys of the pooled rows, if any metric has them."""
    return [key for key in _POOLED_ROWS if any(key in by_row for by_row in marks.values())]


def _chart(name: str, sites: Sites, marks: Marks, title: str) -> Chart:
    """Make the forest plot of the largest judged sites, with the pooled rows below them."""
    judged = sites.table[sites.table["judged"]]["rows"].rename(str).to_dict()
    panels = [
        Forest(name_of(metric), {"": by_row}, _IF_CALIBRATED.get(metric))
        for metric, by_row in marks.items()
    ]
    caption = "Each site that was left out, with 95% intervals, and its rows in brackets."
    count = len(sites.table)
    chart = chart_of_sites(name, caption, title, judged, count, panels, _pooled_rows(marks))
    return replace(chart, leads=True)


def _table(name: str, sites: Sites, marks: Marks, setting: str) -> Table:
    """Tabulate the pooled rows and every site, judged or not."""
    keys = [*_pooled_rows(marks), *sites.table.index]
    results = sites.table.reindex(keys)
    table = TableBuilder.starting_with(site=keys)
    for column in results.columns.intersection(["rows", "events", "predicted", "observed"]):
        table.stored[column] = results[column].tolist()
        form = ".0f" if column in ("rows", "events") else "z.3f"
        table.shown[column] = [format(value, form).replace("nan", "") for value in results[column]]
    for metric, by_row in marks.items():
        table.add_estimates(metric, name_of(metric), [by_row.get(key) for key in keys])
    table.add("note", ["" if judged else "not judged" for judged in results["judged"].fillna(True)])
    return table.build(name, f"Each site that was left out ({setting}).")
