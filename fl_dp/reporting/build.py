"""Put a report together."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fl_dp.config.report_options import ReportOptions
from fl_dp.errors import FlDpError, require, suggest
from fl_dp.evaluation.metrics import F1
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures import standard
from fl_dp.reporting.figures.curves import model_curves
from fl_dp.reporting.options import Options
from fl_dp.reporting.page.write import Report, write_page
from fl_dp.reporting.runs.grouping import setting_keys
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections import summary
from fl_dp.reporting.sections.best_settings import best_settings
from fl_dp.reporting.sections.clients import clients
from fl_dp.reporting.sections.joining import who_gains
from fl_dp.reporting.sections.missing import missing_results
from fl_dp.reporting.sections.new_sites import at_new_sites
from fl_dp.reporting.sections.privacy_cost import cost_of_privacy
from fl_dp.reporting.sections.winners import which_wins
from fl_dp.reporting.tables import metrics
from fl_dp.reporting.words import about, metrics_declared_by
from fl_dp.terminal import warn
from fl_dp.tracking.experiment import attach_report
from fl_dp.tracking.store import Store

Paper = Callable[[Study], list[Section]]  # gives a preset's own sections

# Drawing takes most of a report's time, and a paper brings its own figures.
_MOST_CHARTS, _MOST_WITH_A_PAPER = 24, 6


def write_report(store: Store, asked: ReportOptions, paper: Paper | None = None) -> Report:
    """Write the report of a store's experiment to a folder, and link it from MLflow's UI."""
    study = Study.load(store, asked)
    with metrics_declared_by(store.runs_so_far()):
        return _write(store, study, asked, paper)


def _write(store: Store, study: Study, asked: ReportOptions, paper: Paper | None) -> Report:
    name = store.experiment
    if study.table.empty:
        raise FlDpError(f"The experiment {name!r} has no runs of fl_dp yet.")
    sections = paper(study) if paper else []
    absent = [job for section in sections for job in section.missing]
    missing = list(dict.fromkeys([*absent, *study.never_started]))
    if study.cells:
        if not asked.best and any(cell["decision"] == "f1" for cell in study.cells):
            asked = replace(asked, best=F1)  # the user chose a threshold for it
        keys, headline = setting_keys(study.cells), study.cells[0].headline
        options = Options.of(asked, study.metrics, keys, headline)
        options.require_directions(about)
        caption = "Every setting, as its mean over the seeds, with 95% intervals."
        results = metrics.results_table("results", caption, study.cells, study, options)
        most = _MOST_WITH_A_PAPER if paper else _MOST_CHARTS
        sections += [
            cost_of_privacy(study, options),
            which_wins(study, options),
            who_gains(study),
            at_new_sites(study),
            model_curves(study),
            Section("Results", [results], folded=True),
            best_settings(study, options),
            standard.charts(study, options, None if asked.figures else most),
            clients(study),
            summary.how_to_read(study),
        ]
        if asked.figures:
            _drop_unwanted_figures(sections, options)
    findings = [finding for section in sections for finding in section.findings]
    varied = [key for key in ("dataset", "dataset.target") if study.table[key].nunique() > 1]
    brief = study.table[["run_id", *varied, "name", "status"]]
    caption = "Every run. The CSV file has all its settings and final metrics."
    sections = [
        summary.failed_audits(study),
        Section("What was found", list(findings)),
        summary.what_was_run(study, missing),
        *sections,
        missing_results(study, missing),
        Section("Runs", [Table("runs", caption, study.table, brief)], folded=True),
    ]
    folder = Path(asked.out or Path("reports") / re.sub(r"[^\w-]+", "_", name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report = write_page(name, [section for section in sections if section.parts], folder)
    except OSError as error:
        raise FlDpError(f"The report cannot be written to {folder}: {error}") from error
    try:
        with store.reachable():
            attach_report(store, report.page, report.files)
    except FlDpError as error:
        warn(f"The report is written, but MLflow's UI will not link to it. {error}")
    return report


def _drop_unwanted_figures(sections: list[Section], options: Options) -> None:
    drawn = [part.name for s in sections for part in s.parts if isinstance(part, Chart)]
    for start in options.figures:
        advice = f"these runs have no such figure. {suggest(start, drawn)}"
        require(any(name.startswith(start) for name in drawn), "figures", start, advice)
    wanted = (*options.figures, *(standard.plot_name(*plot) for plot in options.plots))
    for parts in (section.parts for section in sections):
        parts[:] = [p for p in parts if not isinstance(p, Chart) or p.name.startswith(wanted)]
