"""The tables that list an experiment's settings: their results, and their gaps."""

import math
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from fl_dp.config.params import label
from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.cell import Cell
from fl_dp.reporting.parts import Section, Table
from fl_dp.reporting.plots import NAMES
from fl_dp.reporting.study import IDENTIFYING_TAGS, Study

FAMILIES = {
    "utility": ("accuracy", "roc_auc", "f1", "precision", "recall"),
    "fairness": (
        "fairness/equalized_odds_difference",
        "fairness/demographic_parity_difference",
        "fairness/dfba",
        "fairness/gei",
    ),
    "audit": (
        *("audit/epsilon_lower", "audit/noise_ratio", "audit/pull_ratio"),
        *("audit/auc", "audit/tpr_at_1pct_fpr", "audit/reference_tpr_at_1pct_fpr"),
    ),
}
_HEADLINE = (
    "privacy/epsilon",
    *(metric for family in FAMILIES.values() for metric in family),
)


def describe(cells: Sequence[Cell], axes: Sequence[str]) -> pd.DataFrame:
    """The columns that say which cell a row is."""
    keys = list(axes) or ["epsilon"]
    rows = [
        {key: "" if cell[key] is None else cell.settings[key] for key in keys}
        | {"seeds": len(cell.runs), "note": ", ".join(cell.flags)}
        for cell in cells
    ]
    table = pd.DataFrame(rows, columns=[*keys, "seeds", "note"])
    if any(further := _further_settings(cells, keys)):
        table.insert(len(keys), "other settings", further)
    return table


def _further_settings(cells: Sequence[Cell], shown: Sequence[str]) -> list[str]:
    """For each cell, what tuning chose, and every other setting in which the cells differ."""
    values = defaultdict(set)
    for key, text in (item for cell in cells for item in cell.as_run.items()):
        values[key].add(text)
    differing = {key for key, texts in values.items() if len(texts - {"null"}) > 1}
    differing -= set(IDENTIFYING_TAGS)  # they are axes wherever no setting explains them

    def own(cell: Cell) -> dict[str, object]:
        hidden = {
            k for k in differing if k not in shown or cell.as_run.get(k) != cell.settings.get(k)
        }
        named = (key for key in cell.as_run if key in hidden or key in cell.chosen)
        return {key: cell.as_run[key] for key in named if cell.as_run[key] != "null"}

    return [label(own(cell)) for cell in cells]


def interval_columns(metric: str, found: Sequence[Estimate]) -> dict[str, list[float]]:
    """For a CSV file. "±" is the interval's longer side."""
    parts = {"": "mean", " ±": "half", " low": "low", " high": "high"}
    return {metric + suffix: [getattr(e, part) for e in found] for suffix, part in parts.items()}


def results_table(
    name: str, caption: str, cells: Sequence[Cell], axes: Sequence[str], also: Sequence[str] = ()
) -> Table:
    """The CSV file has every metric. The page has the main ones, and those in `also`."""
    metrics = list(dict.fromkeys(metric for cell in cells for metric in cell.metrics))
    numbers: dict[str, list] = {}
    texts: dict[str, list] = {}
    for metric in [
        *(m for m in _HEADLINE if m in metrics),
        *(m for m in metrics if m not in _HEADLINE),
    ]:
        found = [cell.estimate(metric) for cell in cells]
        numbers |= interval_columns(metric, found)
        if metric == "privacy/epsilon":
            texts["ε spent"] = [f"{cell.values(metric).max():.5g}" for cell in cells]
        elif metric == "privacy/epsilon_with_tuning":
            texts["ε with tuning"] = [cell.values(metric).max() for cell in cells]
        elif metric in (*_HEADLINE, *also):
            texts[NAMES.get(metric, metric)] = list(map(str, found))
        if any(metric in cell.gaps_if_fair for cell in cells):
            floors = [cell.gaps_if_fair.get(metric, math.nan) for cell in cells]
            numbers[f"{metric} if fair"] = floors
            texts[f"{NAMES[metric]} if fair"] = [
                f"{floor:.3f}".replace("nan", "undefined") for floor in floors
            ]
    left = describe(cells, axes)
    return Table(name, caption, left.join(pd.DataFrame(numbers)), left.join(pd.DataFrame(texts)))


def gaps(study: Study, missing: Sequence[str]) -> Section:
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
            detail = f"{', '.join(undefined)}: in up to {seeds} of {len(cell.runs)} seeds"
            rows.append(("undefined", cell.label(study.axes or ["epsilon"]), detail))
    rows += [("missing", name, "no run") for name in missing]
    if not rows:
        return Section("Gaps", ["No run failed or is missing, and every metric is defined."])
    frame = pd.DataFrame(rows, columns=["problem", "job", "detail"])
    counts = ", ".join(f"{n:,} {problem}" for problem, n in frame["problem"].value_counts().items())
    caption = f"{counts}. Means leave these out."
    return Section("Gaps", [Table("gaps", caption, frame)])
