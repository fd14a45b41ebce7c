"""Reports as users ask for them, each with its preset's own sections if it has any.

The plotting code is imported only when a report is written, so that other commands start quickly.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import is_study
from fl_dp.config.parsing.python import Settings, axes_from, tracking_from
from fl_dp.config.report_options import ReportOptions
from fl_dp.config.sweeps.design import Design
from fl_dp.reporting.options import check_before_training
from fl_dp.terminal import clock, say
from fl_dp.tracking.store import Store

if TYPE_CHECKING:
    from fl_dp.reporting.page.write import Report

# The module whose `sections` gives each preset's own part of its report.
_SECTIONS = {
    "amiri2022": "amiri.report",
    "amiri2022_ablation": "amiri.report",
    "pustozerova2023": "pustozerova.report",
    "published": "published",
    "remedies": "remedies",
    "states": "states",
    "trust": "trust",
}
_TRACKING = ("tracking.uri", "tracking.experiment", "experiment")


def write(store: Store, options: ReportOptions) -> "Report":
    """Write the report of the store's experiment, with its preset's sections if it has any."""
    from fl_dp.reporting.build import write_report

    module = _SECTIONS.get(store.experiment)
    preset_sections = import_module(f"fl_dp.papers.{module}").sections if module else None
    if store.experiment.startswith("amiri2022") and not options.best:
        options = replace(options, best="f1")  # the paper's own measure
    with clock("Writing the report"):
        return write_report(store, options, preset_sections)


def report_on(of: str | Path, settings: Iterable[Settings], more: Mapping[str, Any]) -> "Report":
    """Write the report of an experiment or a study file. Options in `more` override the file's."""
    options = {key: value for key, value in more.items() if not key.startswith("tracking")}
    tracking = {key: value for key, value in more.items() if key not in options}
    is_study_file = isinstance(of, Path) or is_study(of)
    design = Design.of(axes_from([of] if is_study_file else [], {"report": options}, sweeps=True))
    stated = {key: values[0] for key, values in design.axes.items() if key in _TRACKING}
    uri, name = tracking_from([stated, *settings], tracking, None if is_study_file else str(of))
    return write(Store.at(uri, name), design.report)


def check(design: Design, setups: Sequence[Setup]) -> None:
    """Refuse the options of a sweep's report before any training, if they cannot be met."""
    if design.writes_report:
        has_preset_sections = any(setup.tracking.experiment in _SECTIONS for setup in setups)
        check_before_training(design.report, setups, has_preset_sections)


def after_sweep(design: Design, stores: Iterable[Store]) -> None:
    """Write a report for each of a sweep's experiments, if the sweep asks for reports."""
    if not design.writes_report:
        return
    for store in dict.fromkeys(stores):
        say(f"Report:      {write(store, design.report).page}")
