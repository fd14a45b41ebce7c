"""The section on failed, unfinished and missing runs, and on undefined metrics."""

from collections.abc import Sequence

import pandas as pd

from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.runs.study import Study

TITLE = "Missing results"


def missing_results(study: Study, missing: Sequence[str]) -> Section:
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
        return Section(TITLE)
    frame = pd.DataFrame(rows, columns=["problem", "job", "detail"])
    counts = ", ".join(f"{n:,} {problem}" for problem, n in frame["problem"].value_counts().items())
    caption = f"These results are left out of every mean: {counts}."
    return Section(TITLE, [Table("gaps", caption, frame, prose=True)], folded=True)
