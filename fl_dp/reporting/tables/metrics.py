"""The tables that list an experiment's settings: their results, and their gaps."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import pandas as pd

from fl_dp.config.params import label
from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.options import FAMILIES, Choices
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import IDENTIFYING_TAGS, Study, of_clients, of_place, varying
from fl_dp.reporting.tables.columns import estimates
from fl_dp.reporting.words import EPSILON, name_of

_UTILITY, _TUNING = FAMILIES["utility"], "privacy/epsilon_with_tuning"
_HEADLINE = (
    EPSILON,
    _TUNING,
    *_UTILITY[:3],
    *FAMILIES["fairness"],
    *_UTILITY[3:],
    *FAMILIES["audit"],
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
    if any(cell.by_split for cell in cells):
        table["seeds"] = [len({run.params["seed"] for run in cell.runs}) for cell in cells]
        table.insert(len(keys), "splits", [len(set(cell.splits)) for cell in cells])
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


def described(cells: Sequence[Cell], study: Study) -> pd.DataFrame:
    """`describe` for a reader: one column for the method, and one for the clients."""
    table, keys = describe(cells, study.axes), study.axes or ["epsilon"]
    clients, rest = list(filter(of_clients, keys)), [key for key in keys if not of_place(key)]
    own = [cell for cell in study.cells if not cell.baseline]
    titles = study.titles(study.cells, rest if "method" in rest else varying(own, rest))
    columns = {
        key: list(table[key].replace("inf", "∞"))
        for key in keys
        if of_place(key) and key not in clients
    }

    def method(cell: Cell) -> str:
        words = [cell.baseline * ("method" not in rest), titles[cell]]
        return ", ".join(word for word in words if word and (word != "plain" or not cell.baseline))

    left = {"method": list(map(method, cells)), "clients": [cell.title(clients) for cell in cells]}
    return pd.DataFrame(left | columns).join(table.drop(columns=keys))


def interval_columns(metric: str, found: Sequence[Estimate | None]) -> dict[str, list[float]]:
    """For a CSV file. "±" is the interval's longer side."""
    parts = {"": "mean", " ±": "half", " low": "low", " high": "high"}
    return {
        metric + suffix: [getattr(each, part, math.nan) for each in found]
        for suffix, part in parts.items()
    }


def tabulate(
    name: str,
    caption: str,
    cells: Sequence[Cell],
    study: Study,
    found: Mapping[str, Sequence[Estimate]],
    prefix: str = "",
) -> Table:
    """A row for each cell, and a column for each metric's estimates."""
    numbers = {k: v for m, own in found.items() for k, v in interval_columns(m, own).items()}
    texts = {prefix + name_of(metric): estimates(own) for metric, own in found.items()}
    frame = describe(cells, study.axes).join(pd.DataFrame(numbers))
    return Table(name, caption, frame, described(cells, study).join(pd.DataFrame(texts)))


def results_table(
    name: str, caption: str, cells: Sequence[Cell], study: Study, choices: Choices
) -> Table:
    """The CSV file has every metric. The page has the user's columns, or else the main ones."""
    metrics = dict.fromkeys(metric for cell in cells for metric in cell.metrics)
    found = {
        metric: [cell.estimate(metric) for cell in cells]
        for metric in dict.fromkeys([*(m for m in _HEADLINE if m in metrics), *metrics])
    }
    numbers: dict[str, list] = {}
    floors = {}
    for metric, own in found.items():
        numbers |= interval_columns(metric, own)
        if any(metric in cell.gaps_if_fair for cell in cells):
            floors[metric] = [cell.gaps_if_fair.get(metric, math.nan) for cell in cells]
            numbers[f"{metric} if fair"] = floors[metric]
    shown = [m for m in choices.columns or dict.fromkeys([*_HEADLINE, *choices.used]) if m in found]
    texts: dict[str, list] = {}
    for metric in shown:
        worst = [cell.values(metric).max() for cell in cells]
        texts[name_of(metric)] = worst if metric in (EPSILON, _TUNING) else estimates(found[metric])
    if not choices.columns:
        texts |= {f"{name_of(m)} if fair": floors[m] for m in shown if m in floors}
    frame = describe(cells, study.axes).join(pd.DataFrame(numbers))
    return Table(name, caption, frame, described(cells, study).join(pd.DataFrame(texts)))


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
    return Section("Gaps", [Table("gaps", caption, frame, prose=True)])
