"""How a model does at sites that it was not trained on (internal-external cross-validation)."""

from functools import partial

import numpy as np
from scipy.special import expit, logit

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.pooling import Pooled, pooled
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.forest import MOST_ROWS, Forest, draw_forest, row_label
from fl_dp.reporting.runs.cell import Cell, within
from fl_dp.reporting.runs.grouping import dataset_title, varying, without_baselines
from fl_dp.reporting.runs.sites import (
    NOT_JUDGED,
    Sites,
    Z,
    comparable_runs,
    main_metrics,
    read_sites,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import joined, numbered, plural
from fl_dp.reporting.words import name_of

_MEAN_ERROR, _SLOPE = "calibration/mean_error", "calibration/slope"
_RIGHT = {_MEAN_ERROR: 0.0, _SLOPE: 1.0}
_POOLED = "(pooled)", "(a new site)"
_MOST_SETTINGS = 6
_METHOD = (
    "Each site here is scored by a model that was trained without it. The pooled estimate is a "
    "random-effects meta-analysis of the judged sites. The range for a new site is its 95% "
    f"prediction interval, which is wide where the sites differ. {NOT_JUDGED}"
)


def at_new_sites(study: Study) -> Section:
    section, own = Section("At sites that were left out"), without_baselines(study.cells)
    own = [cell for cell in own if "clients" in (cell["dataset.folds"], cell["dataset.hold_out"])]
    keys = varying(own, study.axes)
    for number, cell in enumerate(own[:_MOST_SETTINGS], 1):
        sites = read_sites(cell, comparable_runs(cell)[0], "site")
        if not (sites and sites.table["judged"].any()):
            continue
        metrics = [m for m in (*main_metrics(cell)[:1], *_RIGHT) if sites.samples.get(m)]
        marks = {metric: _marks(sites, metric) for metric in metrics}
        name, setting = numbered("new_sites", number), cell.title(keys or ["epsilon"])
        section.parts.extend([] if section.parts else [_METHOD])
        section.parts.append(_chart(name, sites, marks, joined(dataset_title([cell]), setting)))
        section.parts.append(_table(name, sites, marks, setting))
        if metrics and _POOLED[0] in marks[metrics[0]]:
            section.findings.append(_in_words(sites, marks, cell, setting))
    if section.parts and len(own) > _MOST_SETTINGS:
        rest = len(own) - _MOST_SETTINGS
        section.parts.append(f"{plural(rest, 'further setting')} can be chosen with --rows.")
    return section


def _marks(sites: Sites, metric: str) -> dict[str, Estimate]:
    marks = {site: sample.estimate() for site, sample in sites.samples[metric].items()}
    if len(usable := [each for each in marks.values() if each.half > 0]) > 1:
        marks |= zip(_POOLED, _pooled(usable, metric), strict=True)
    return {key: within(each, metric) for key, each in marks.items()}


def _pooled(found: list[Estimate], metric: str) -> Pooled:
    """An AUC or a C-index is pooled as log-odds (Snell et al. 2018)."""
    values, errors = np.array([(each.mean, each.half / Z) for each in found]).T
    if metric not in ("roc_auc", "c_index"):
        return pooled(values, errors)
    values = values.clip(1e-3, 1 - 1e-3)
    both = pooled(logit(values), errors / (values * (1 - values)))
    return Pooled._make(Estimate._make([*expit(each[:3]).tolist(), each.count]) for each in both)


def _in_words(sites: Sites, marks: dict[str, dict[str, Estimate]], cell: Cell, setting: str) -> str:
    metric = next(iter(marks))
    mean, new = (marks[metric][key] for key in _POOLED)
    text = (
        f"At {plural(mean.count, 'site')} that the model had not seen ({setting}), the pooled "
        f"{name_of(metric)} is {mean.in_words()}."
    )
    if new.half > 0:
        text += f" A new site can expect from {new.low:.3f} to {new.high:.3f}."
    if errors := {s: e for s, e in marks.get(_MEAN_ERROR, {}).items() if s not in _POOLED}:
        site = max(errors, key=lambda site: abs(errors[site].mean) / (errors[site].half or np.inf))
        if errors[site].low > 0 or errors[site].high < 0:
            form, own = ".3g" if "mse" in cell.metrics else ".0%", sites.table.loc[site]
            text += (
                f" The mean prediction is most clearly off at {site}, where it is "
                f"{own['predicted']:{form}} and the outcome is {own['observed']:{form}}."
            )
    return text


def _chart(name: str, sites: Sites, marks: dict[str, dict[str, Estimate]], title: str) -> Chart:
    judged = sites.table[sites.table["judged"]]["rows"][: MOST_ROWS - len(_POOLED)]
    rows = {str(site): row_label(str(site), size) for site, size in judged.items()}
    rows |= {key: key.strip("()") for key in _POOLED if any(key in own for own in marks.values())}
    panels = [Forest(name_of(m), {"": own}, _RIGHT.get(m)) for m, own in marks.items()]
    caption = "Each site that was left out, with 95% intervals, and its rows in brackets."
    if len(judged) < len(sites.table):
        caption += f" It shows the {len(judged)} largest of the sites that can be judged."
    return Chart(name, caption, partial(draw_forest, rows, panels, title))


def _table(name: str, sites: Sites, marks: dict[str, dict[str, Estimate]], setting: str) -> Table:
    keys = [
        *(key for key in _POOLED if any(key in own for own in marks.values())),
        *sites.table.index,
    ]
    known = sites.table.reindex(keys)
    table = TableBuilder.starting_with(site=keys)
    for column in known.columns.intersection(["rows", "events", "predicted", "observed"]):
        table.stored[column] = known[column].tolist()
        form = ".0f" if column in ("rows", "events") else "z.3f"
        table.shown[column] = [format(value, form).replace("nan", "") for value in known[column]]
    for metric, own in marks.items():
        table.add_estimates(metric, name_of(metric), [own.get(key) for key in keys])
    table.add("note", ["" if judged else "not judged" for judged in known["judged"].fillna(True)])
    return table.build(name, f"Each site that was left out ({setting}).")
