"""Put a report together."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from fl_dp.errors import FlDpError
from fl_dp.reporting import listing, overview
from fl_dp.reporting.choosing import Limit, choosing, metric_named
from fl_dp.reporting.clients import clients
from fl_dp.reporting.cost import cost_of_privacy
from fl_dp.reporting.page import write_page
from fl_dp.reporting.parts import Section, Table
from fl_dp.reporting.plots import NAMES
from fl_dp.reporting.study import Study, caveats
from fl_dp.tracking.store import Store

# A paper's own sections, and the names of the jobs that they lack.
Paper = Callable[[Study], tuple[list[Section], list[str]]]

# Drawing takes most of a report's time, and a paper brings its own figures.
_MOST_CHARTS, _MOST_BESIDE_A_PAPER = 24, 6
_NOT_OF_ROWS = (
    "privacy/",
    "training/",
    "decision/",
    "algorithm/",
    "constraint/",
    "noise/",
    "classes_predicted",
)


def write_report(
    store: Store, out: Path | None, limits: Sequence[str], best: str, paper: Paper | None = None
) -> Path:
    name, study = store.experiment, Study.load(store)
    if study.table.empty:
        raise FlDpError(f"The experiment {name!r} has no runs of fl_dp yet.")
    sections = [*_failed_audits(study), *cost_of_privacy(study), _introduction(study)]
    missing = study.never_started
    if paper:
        reproduced, absent = paper(study)
        sections += reproduced
        missing = list(dict.fromkeys([*absent, *missing]))
    if study.cells:
        wanted = [Limit.parse(text, study) for text in limits]
        caption = "Each setting, as its mean over seeds."
        results = listing.results_table("results", caption, study.cells, study.axes)
        sections += [
            Section("Results", [results]),
            overview.charts(study, _MOST_BESIDE_A_PAPER if paper else _MOST_CHARTS),
            *clients(study),
            choosing(study, wanted, metric_named(best, study)),
        ]
    sections.append(listing.gaps(study, missing))
    brief = study.table[["run_id", "name", "status"]]
    caption = "Every run. The CSV file has all its settings and final metrics."
    sections.append(Section("Runs", [Table("runs", caption, study.table, brief)]))

    folder = out or Path("reports") / re.sub(r"[^\w-]+", "_", name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return write_page(name, sections, folder)
    except OSError as error:
        raise FlDpError(f"The report cannot be written to {folder}: {error}") from error


def _failed_audits(study: Study) -> list[Section]:
    if not (failed := [cell for cell in study.cells if "failed" in cell.verdicts]):
        return []
    caption = "A run of each of these did not go as it was accounted. Do not trust their ε."
    audits = [
        metric for metric in listing.FAMILIES["audit"] if any(metric in c.metrics for c in failed)
    ]
    shown = listing.describe(failed, study.axes).join(
        pd.DataFrame({NAMES[m]: [str(cell.estimate(m)) for cell in failed] for m in audits})
    )
    return [Section("AUDIT FAILED", [Table("failed_audits", caption, shown)])]


def _about_audits(study: Study) -> list[str]:
    counts = Counter(verdict for cell in study.cells for verdict in cell.verdicts)
    tally = ", ".join(f"{verdict}: {count:,}" for verdict, count in sorted(counts.items()))
    meaning = " An audit without power could have missed a fault." * ("no power" in counts)
    return [f"Audited runs, by verdict. {tally.capitalize()}.{meaning}"] if counts else []


def _introduction(study: Study) -> Section:
    finished = sum(len(cell.runs) for cell in study.cells)
    varied = ", ".join(study.axes) or "nothing, or only the seed"
    notes = caveats(study.cells)
    return Section(
        "Summary",
        [
            f"{finished:,} of {len(study.table):,} runs finished. Settings: {len(study.cells):,}. "
            f"Varied among those: {varied}."
            + (f" Some runs are marked: {notes}." if notes else ""),
            *_about_audits(study),
            _about_intervals(study),
            *_about_chance(study),
        ],
    )


def _about_intervals(study: Study) -> str:
    text = (
        "Metrics are those of the last round, on held-out rows. Bars, ± and brackets give the 95% "
        "interval of the mean, over the seeds and the held-out rows together. With one seed, it "
        "covers the rows alone."
    )
    if lacking := sum(not cell.covers_rows("accuracy") for cell in study.cells):
        text += f" For {lacking:,} settings the predictions are gone, so it covers the seeds alone."
    seeds_only = {
        re.sub(r"^(validation|audit)/.*", r"\1/...", metric)
        for cell in study.cells
        for metric in cell.metrics
        if cell.covers_rows("accuracy")
        and not (cell.covers_rows(metric) or metric.startswith(_NOT_OF_ROWS))
        and cell.values(metric).notna().any()
    }
    named = f" For these metrics it covers the seeds alone: {', '.join(sorted(seeds_only))}."
    return text + named * bool(seeds_only)


def _about_chance(study: Study) -> list[str]:
    sizes = [cell.rows.groups for cell in study.cells if cell.rows and cell.rows.groups]
    small = ", ".join(dict.fromkeys(name for each in sizes for name in each.too_small()))
    floor = (
        "The chance in the held-out rows alone opens gaps between groups. A column that ends in "
        '"if fair" gives the gap that a model with the same rates in every group would show on '
        "these rows, on average."
    )
    return (
        [floor + f" These groups are too small to judge: {small}." * bool(small)] if sizes else []
    )
