"""How a model does at sites that it was not trained on (internal-external cross-validation)."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.pooling import Pooled, pooled
from fl_dp.reporting.content import Chart, Note, Section, Table
from fl_dp.reporting.figures.forest import Forest, chart_of_sites
from fl_dp.reporting.runs.cell import Cell, within
from fl_dp.reporting.runs.estimates import NOT_JUDGED, Result, Site, distinct, select
from fl_dp.reporting.runs.grouping import dataset_title, without_baselines
from fl_dp.reporting.runs.sites import (
    IF_CALIBRATED,
    WHO_IS_JUDGED,
    Z,
    declared_metrics,
    results_by_site,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import further_settings, joined, numbered, plural
from fl_dp.reporting.words import about, name_of

_POOLED = Site("(pooled)"), Site("(a new site)")  # the two rows that are no real sites
# The format of each number that describes a site.
_DESCRIPTIONS = {"rows": ".0f", "events": ".0f", "predicted": "z.3f", "observed": "z.3f"}
_MOST_SETTINGS = 6
_METHOD = (
    "Each site here is scored by a model that was trained without it. The pooled estimate is a "
    "random-effects meta-analysis of the judged sites. The range for a new site is its 95% "
    f"prediction interval, which is wide where the sites differ. {WHO_IS_JUDGED}"
)


def at_new_sites(study: Study) -> Section:
    """Make the section on the settings whose held-out rows are whole sites."""
    section = Section("At sites that were left out")
    cells = [cell for cell in without_baselines(study.cells) if cell.holds_out_sites]
    for number, cell in enumerate(cells[:_MOST_SETTINGS], 1):
        metrics = dict.fromkeys([*cell.main_metrics[:1], *IF_CALIBRATED, *declared_metrics(cell)])
        if not (results := [row for metric in metrics for row in _with_pooled(cell, metric)]):
            continue
        name = numbered("new_sites", number)
        setting = study.full_name(cell)
        if not section.parts:
            section.parts.append(_METHOD)
        section.parts.append(_chart(name, results, joined(dataset_title([cell]), setting)))
        section.parts.append(_table(name, results, setting))
        if results[0].site in _POOLED:
            section.parts.append(_in_words(results[0], results[1], setting))
    if section.parts:
        section.parts.extend(further_settings(len(cells) - _MOST_SETTINGS))
    return section


def _with_pooled(cell: Cell, metric: str) -> list[Result]:
    """Estimate a metric at each site, after the two pooled rows if several sites can be pooled.

    There are no results unless some site has an interval.
    """
    results = results_by_site(cell, metric, "site")
    if not any(result.estimate.count for result in results):
        return []
    if len(usable := [row.estimate for row in results if row.estimate.half > 0]) > 1:
        over_sites = zip(_pooled(usable, metric), _POOLED, strict=True)
        results = [Result(cell, metric, estimate, site) for estimate, site in over_sites] + results
    return [row._replace(estimate=within(row.estimate, metric)) for row in results]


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


def _in_words(over_sites: Result, at_new_site: Result, setting: str) -> Note:
    """Write a paragraph on one metric's two pooled rows."""
    mean, new = over_sites.estimate, at_new_site.estimate
    text = (
        f"Over the {plural(mean.count, 'site')} that can be judged, each left out of training, the "
        f"pooled {name_of(over_sites.metric)} is {mean.in_words()}."
    )
    if new.half > 0:
        text += f" A new site can expect from {new.low:.3f} to {new.high:.3f}."
    return Note(f"Would it work at a new site ({setting})?", text, leads=True)


def _sites(results: list[Result]) -> tuple[list[Site], list[Site]]:
    """List the pooled rows, if any metric has them, and the real sites."""
    first_metric = select(results, metric=results[0].metric)
    pooled_rows = [site for site in _POOLED if select(results, site=site)]
    return pooled_rows, [row.site for row in first_metric if row.site not in _POOLED]


def _estimates(results: list[Result], metric: str) -> dict[str, Estimate]:
    """Pick a metric's estimates that have an interval, by the site's name."""
    rows = select(results, metric=metric)
    return {row.site.name: row.estimate for row in rows if row.estimate.count}


def _chart(name: str, results: list[Result], title: str) -> Chart:
    """Make the forest plot of the largest judged sites, with the pooled rows below them."""
    pooled_rows, sites = _sites(results)
    panels = [
        Forest(name_of(metric), {"": _estimates(results, metric)}, IF_CALIBRATED.get(metric))
        for metric in distinct(results, "metric")
    ]
    caption = "Each site that was left out, with 95% intervals, and its rows in brackets."
    judged = {site.name: site.rows for site in sites if site.judged}
    last_rows = [site.name for site in pooled_rows]
    chart = chart_of_sites(name, caption, title, judged, len(sites), panels, last_rows)
    return replace(chart, leads=True)


def _table(name: str, results: list[Result], setting: str) -> Table:
    """Tabulate the pooled rows and every site, judged or not."""
    pooled_rows, sites = _sites(results)
    rows = [*pooled_rows, *sites]
    table = TableBuilder.starting_with(site=[site.name for site in rows])
    for column, form in _DESCRIPTIONS.items():
        values = [getattr(site, column) for site in rows]
        if not all(map(math.isnan, values)):
            table.stored[column] = values
            table.shown[column] = [format(value, form).replace("nan", "") for value in values]
    for metric in distinct(results, "metric"):
        estimates = _estimates(results, metric)
        table.add_estimates(metric, name_of(metric), [estimates.get(site.name) for site in rows])
    table.add("note", ["" if site.judged else NOT_JUDGED for site in rows])
    return table.build(name, f"Each site that was left out ({setting}).")
