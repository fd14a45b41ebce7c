"""A report's first screen: what was studied, and what privacy cost."""

from collections.abc import Iterable, Sequence

import pandas as pd

from fl_dp.federated.trust import trust_label
from fl_dp.reporting.content import Chart, Note, Part, Section, Table, Terms
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import (
    TASK,
    dataset_name,
    listed_values,
    split,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections.verdicts import advice, topics, verdict_on
from fl_dp.reporting.tables.metrics import csv_labels
from fl_dp.reporting.text import capitalised, joined, listed, some_of
from fl_dp.reporting.words import PRIVACY_TERMS, TRUSTS, about, name_of, value_name

# The columns of the CSV file that hold an estimate and a change, each with its interval.
_ESTIMATE = "estimate", "low", "high"
_CHANGE = "change", "change low", "change high"
_CLIENTS = "The holders of the rows, who train one model together without pooling them."
_FEDAVG = "In each round, every client trains on its own rows, and their models are averaged."
_IID = "Independent and identically distributed: the rows are dealt to the clients at random."
_ALPHA = "How evenly the rows are dealt. The smaller α is, the more the clients differ."
_AS_RELEASED = (
    "The results with DP include the cost of finding the columns' ranges and categories "
    "privately, as a model for release must."
)


def opening(study: Study, options: Options, lead: Chart | None, findings: list[Note]) -> Section:
    """Make the first section, around the figure that leads and the other sections' findings."""
    cells = without_baselines(study.cells)
    parts: list[Part] = []
    if rows := options.asked.rows:
        text = f"It has only the runs with {listed(rows)}, and their baselines."
        parts.append(Note("This report is filtered.", text))
    is_foretold = any("made" in cell.forecasts for cell in cells)
    parts.append(joined(in_a_sentence(study), _AS_RELEASED if is_foretold else "", separator=" "))
    parts.append(Terms(_terms_of(cells)))
    if lead:
        parts.append(lead)
    measured = topics(study, options)
    parts += [*findings, *(verdict_on(topic, study) for topic in measured)]
    metrics = list(dict.fromkeys(metric for topic in measured for metric in topic.metrics))
    parts.append(_table(study, metrics))
    parts.append(Terms({name_of(metric): about(metric).meaning for metric in metrics}))
    parts += advice(study)
    return Section("What was found", parts)


def in_a_sentence(study: Study) -> str:
    """Describe the study's data, clients, model, rounds and budgets in one sentence."""
    cells = without_baselines(study.cells)

    def values(key: str) -> list[str]:
        return [value_name(key, cell.settings[key]) for cell in cells if cell[key] is not None]

    tasks = some_of([_task(alike[0]) for alike in split(cells, TASK)], "and")
    models = some_of(map(_model, cells))
    rounds = _values(cells, "rounds")
    private = [cell for cell in cells if cell.private]
    budgets = listed_values(cell.budget.removeprefix("ε = ") for cell in private)
    privacy = [f"with DP at ε = {budgets}"] if private else []
    if not all(cell.private for cell in study.cells):
        privacy.append("without DP")
    how = f"by {some_of(values('method') or values('algorithm'))}"
    if rounds != "1":
        how += f" in {rounds} rounds"
    clients = capitalised(_clients(cells))
    return f"{clients} trained {models} on {tasks}, {how}, {', and '.join(privacy)}."


def _values(cells: Iterable[Cell], key: str) -> str:
    """List the values of a numeric setting, as in "2, 4 or 8"."""
    return listed_values((f"{cell[key]:g}" for cell in cells), "or")


def _model(cell: Cell) -> str:
    """Name a cell's model, with "a" or "an" as it is spoken."""
    model = cell.title(["model"])
    if cell["model"] == "trees":
        return model
    if cell["model"] == "logistic" and cell.task.has_classes:
        return "a logistic regression"
    return f"{'an' if model.startswith((*'aeiou', 'MLP')) else 'a'} {model}"


def _task(cell: Cell) -> str:
    """Name a cell's dataset, and what is predicted from it."""
    name = dataset_name(cell)
    if cell.synthetic:
        name = f"{name} (synthetic data)"
    elif cell["dataset"] not in ("table", "arrays", "images"):
        name = f"the {name} data"
    target, event = cell["dataset.target"], cell["dataset.event"]
    if event is not None:
        return f"{name} to predict the time to {event}"
    return name if target is None else f"{name} to predict {target}"


def _clients(cells: Sequence[Cell]) -> str:
    """Say how many clients there are, and how they got their rows."""
    counts = _values(cells, "nodes")
    if counts == "1":
        return "one client"
    if all(cell.on_real_sites for cell in cells):
        return f"{counts} real sites"
    if all(cell["partition"] == "column" for cell in cells):
        return f"{counts} clients, one for each of the data's sites,"
    federated = [cell for cell in cells if cell["nodes"] > 1]
    kinds = []
    for alike in split(federated, ["partition"]):
        kind = "IID" if alike[0]["partition"] == "iid" else alike[0].title(["partition"], alike)
        if varying(alike, ["partition.alpha"]):
            kind += f" with Dirichlet α = {_values(alike, 'partition.alpha')}"
        kinds.append(kind)
    text = some_of(sorted(kinds, key=lambda kind: kind != "IID"))
    return f"{counts} simulated clients ({text})"


def _terms_of(cells: Sequence[Cell]) -> dict[str, str]:
    """Explain the terms that the sentence on these cells uses."""
    terms = {"clients": _CLIENTS}
    federated = [cell for cell in cells if cell["nodes"] > 1 and not cell.on_real_sites]
    if any(cell["partition"] == "iid" for cell in federated):
        terms["IID"] = _IID
    if any(cell["partition.alpha"] is not None for cell in federated):
        terms["Dirichlet α"] = _ALPHA
    if any(cell["algorithm"] == "fedavg" for cell in cells):
        terms["FedAvg"] = _FEDAVG
    terms |= PRIVACY_TERMS
    trusts = {cell.trust for cell in cells}
    return terms | {trust_label(name): text for name, text in TRUSTS.items() if name in trusts}


def _table(study: Study, metrics: list[str]) -> Table:
    """Tabulate every result for the CSV file, and for the page one setting at each ε."""
    line = study.lines[0]
    cells = study.with_counterparts(line)
    shown: dict[str, Sequence[object]] = {"ε": [cell.budget.removeprefix("ε = ") for cell in cells]}
    for metric in metrics:
        results = study.results_in(cells, metric)
        shown[name_of(metric)] = [row.estimate if row.estimate.count else None for row in results]
        if metric == line[0].headline:
            shown[f"change in {name_of(metric)}"] = [result.change for result in results]
    shown["note"] = [", ".join(cell.flags) for cell in cells]
    setting = f" ({name})" if (name := study.name_of(line)) else ""
    caption = (
        f"Held-out results{setting}, with 95% intervals. The CSV file has every setting and metric."
    )
    return Table("estimates", caption, _tidy(study), pd.DataFrame(shown), ends=True)


def _tidy(study: Study) -> pd.DataFrame:
    """Write the study's results with a row for each setting and metric."""
    labels = csv_labels(study.cells, study.axes).drop(columns="other settings", errors="ignore")
    by_cell = dict(zip(study.cells, labels.to_dict("records"), strict=True))
    rows = []
    for result in study.results.values():
        row = by_cell[result.cell] | {"metric": result.metric}
        row |= zip(_ESTIMATE, result.estimate, strict=False)
        if result.base and result.change:
            row["compared with"] = result.base.title(["epsilon"])
            row |= zip(_CHANGE, result.change, strict=False)
        rows.append(row | {"verdict": result.verdict})
    columns = [*labels, "metric", *_ESTIMATE, "compared with", *_CHANGE, "verdict"]
    return pd.DataFrame(rows, columns=columns)
