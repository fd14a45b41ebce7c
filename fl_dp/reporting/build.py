"""Put a report together."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fl_dp.config.report_options import ReportOptions
from fl_dp.errors import FlDpError, require, suggest
from fl_dp.evaluation.metrics import F1
from fl_dp.reporting.content import Chart, Note, Section, Table
from fl_dp.reporting.figures import standard
from fl_dp.reporting.figures.curves import model_curves
from fl_dp.reporting.options import Options
from fl_dp.reporting.page.write import Report, write_page
from fl_dp.reporting.runs.grouping import setting_keys
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections import summary
from fl_dp.reporting.sections.best_settings import best_settings
from fl_dp.reporting.sections.clients import clients
from fl_dp.reporting.sections.effects import effects
from fl_dp.reporting.sections.joining import who_gains
from fl_dp.reporting.sections.methods import methods_section
from fl_dp.reporting.sections.new_sites import at_new_sites
from fl_dp.reporting.sections.opening import opening
from fl_dp.reporting.sections.privacy_cost import cost_of_privacy
from fl_dp.reporting.sections.site_calibration import calibration_by_site
from fl_dp.reporting.sections.winners import which_wins
from fl_dp.reporting.tables import metrics
from fl_dp.reporting.words import about, metrics_declared_by
from fl_dp.terminal import warn
from fl_dp.tracking.experiment import attach_report
from fl_dp.tracking.store import Store

Paper = Callable[[Study], list[Section]]  # gives a preset's own sections

# Drawing takes most of a report's time, and a paper brings its own figures.
_MOST_CHARTS = 24
_MOST_WITH_A_PAPER = 6


def write_report(store: Store, asked: ReportOptions, paper: Paper | None = None) -> Report:
    """Write the report of a store's experiment to a folder, and link it from MLflow's UI."""
    study = Study.load(store, asked)
    with metrics_declared_by(store.runs_so_far()):
        return _write(store, study, asked, paper)


def _write(store: Store, study: Study, asked: ReportOptions, paper: Paper | None) -> Report:
    """Write the report's files, and attach them to the experiment."""
    name = store.experiment
    if study.table.empty:
        raise FlDpError(f"The experiment {name!r} has no runs of fl_dp yet.")
    sections = [section for section in _sections(study, asked, paper) if section.parts]
    folder = Path(asked.out or Path("reports") / re.sub(r"[^\w-]+", "_", name))
    try:
        report = write_page(name, sections, folder, asked)
    except OSError as error:
        raise FlDpError(f"The report cannot be written to {folder}: {error}") from error
    if not asked.rows:  # MLflow's UI keeps its link to the report on all the runs
        _attach(store, report)
    return report


def _attach(store: Store, report: Report) -> None:
    """Link a report from MLflow's UI, or warn that this failed."""
    try:
        with store.reachable():
            attach_report(store, report.page, report.files)
    except FlDpError as error:
        warn(f"The report is written, but MLflow's UI will not link to it. {error}")


def _sections(study: Study, asked: ReportOptions, paper: Paper | None) -> list[Section]:
    """Make every section, in the order of the page. Some of them may be empty."""
    results = paper(study) if paper else []
    needed_by_paper = [job for section in results for job in section.missing]
    missing = list(dict.fromkeys([*needed_by_paper, *study.never_started]))
    first_screen = []
    methods = []
    if study.cells:
        options = _options(study, asked)
        most_charts = _MOST_WITH_A_PAPER if paper else _MOST_CHARTS
        findings = _take_findings(results)  # A paper's verdict is enough for one screen.
        results += _standard_results(study, options, None if asked.figures else most_charts)
        findings = findings or _take_findings(results)
        if asked.figures:
            _drop_unwanted_figures(results, options)
        first_screen = [opening(study, options, _take_lead(results), findings)]
        methods = [methods_section(study)]
    return [
        summary.failed_audits(study),
        *first_screen,
        summary.what_was_run(study, missing),
        *results,
        _missing_results(study, missing),
        _every_run(study),
        *methods,
    ]


def _take_findings(sections: list[Section]) -> list[Note]:
    """Take out of each section the first paragraph that asks for the first screen."""
    findings = []
    for section in sections:
        if notes := [part for part in section.parts if isinstance(part, Note) and part.leads]:
            findings.append(notes[0])
            section.parts[:] = [part for part in section.parts if part is not notes[0]]
    return findings


def _take_lead(sections: list[Section]) -> Chart | None:
    """Take the first screen's figure out of its section: the first that asks, or else the first."""
    charts = [(s, part) for s in sections for part in s.parts if isinstance(part, Chart)]
    if not charts:
        return None
    section, chart = max(charts, key=lambda placed: placed[1].leads)
    section.parts[:] = [part for part in section.parts if part is not chart]
    return replace(chart, leads=True)


def _options(study: Study, asked: ReportOptions) -> Options:
    """Look the user's options up among the study's metrics and settings."""
    if not asked.best and any(cell["decision"] == "f1" for cell in study.cells):
        asked = replace(asked, best=F1)  # the user chose a threshold for it
    options = Options.of(asked, study.metrics, setting_keys(study.cells), study.cells[0].headline)
    options.require_directions(about)
    return options


def _standard_results(study: Study, options: Options, most_charts: int | None) -> list[Section]:
    """Make the sections of results that any experiment with a finished run gets."""
    caption = "Every setting, as its mean over the seeds, with 95% intervals."
    every_setting = metrics.results_table("results", caption, study.cells, study, options)
    return [
        effects(study),
        who_gains(study),
        at_new_sites(study),
        cost_of_privacy(study, options),
        which_wins(study, options),
        calibration_by_site(study),
        model_curves(study),
        Section("Results", [every_setting], folded=True),
        best_settings(study, options),
        standard.charts(study, options, most_charts),
        clients(study),
        summary.how_to_read(study),
    ]


def _missing_results(study: Study, missing: list[str]) -> Section:
    """Make the section on failed and unfinished runs, undefined metrics and `missing` jobs."""
    title = "Missing results"
    rows = []
    for run in study.table.to_dict("records"):
        if run["status"] != "FINISHED":
            problem = "failed" if run["status"] == "FAILED" else "unfinished"
            detail = run["failure"] if isinstance(run["failure"], str) else run["status"].lower()
            rows.append((problem, run["name"], detail))
    for cell in study.cells:
        undefined = [metric for metric in cell.metrics if cell.values(metric).isna().any()]
        if undefined:
            seeds = max(cell.values(metric).isna().sum() for metric in undefined)
            detail = f"No value in up to {seeds} of {len(cell.runs)} seeds: {', '.join(undefined)}"
            rows.append(("undefined", cell.label(study.axes or ["epsilon"]), detail))
    rows += [("missing", name, "It was planned, and has not been run.") for name in missing]
    if not rows:
        return Section(title)
    frame = pd.DataFrame(rows, columns=["problem", "job", "detail"])
    counts = frame["problem"].value_counts()
    tally = ", ".join(f"{count:,} {problem}" for problem, count in counts.items())
    caption = f"These results are left out of every mean: {tally}."
    return Section(title, [Table("gaps", caption, frame, prose=True)], folded=True)


def _every_run(study: Study) -> Section:
    """Make the section that lists the runs, finished or not."""
    varied = [key for key in ("dataset", "dataset.target") if study.table[key].nunique() > 1]
    shown = study.table[["run_id", *varied, "name", "status"]]
    caption = "Every run. The CSV file has all its settings and final metrics."
    return Section("Runs", [Table("runs", caption, study.table, shown)], folded=True)


def _drop_unwanted_figures(sections: list[Section], options: Options) -> None:
    """Keep only the figures that the user named, and refuse a name that matches none."""
    parts = [part for section in sections for part in section.parts]
    names = [part.name for part in parts if isinstance(part, Chart)]
    for prefix in options.figures:
        advice = f"these runs have no such figure. {suggest(prefix, names)}"
        require(any(name.startswith(prefix) for name in names), "figures", prefix, advice)
    prefixes = (*options.figures, *(standard.plot_name(*plot) for plot in options.plots))
    for section in sections:
        section.parts[:] = [
            part
            for part in section.parts
            if not isinstance(part, Chart) or part.name.startswith(prefixes)
        ]
