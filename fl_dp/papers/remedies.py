"""The report of `experiment=remedies`: each method against plain FedAvg, and the trade-offs."""

from collections import Counter
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from fl_dp.config.params import label
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.panels import Line, Panel, grid
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import Study, in_order, split
from fl_dp.reporting.sections.privacy_cost import change
from fl_dp.reporting.tables.columns import estimates
from fl_dp.reporting.tables.metrics import interval_columns
from fl_dp.reporting.words import name_of

# The settings that choose a method, at their values in plain FedAvg.
_PLAIN = {
    "algorithm": "fedavg",
    "algorithm.beta": "null",
    "algorithm.weighting": "size",
    "algorithm.participation": "1",
    "constraint": "none",
    "constraint.slack": "null",
    "decision": "argmax",
    "decision.slack": "null",
    "training.class_weights": "null",
    "training.momentum": "0",
    "training.optimizer": "sgd",
    "model.activation": "relu",
    "privacy.clipping": "fixed",
}
_PLACE = (
    "dataset",
    "dataset.protected",
    "partition",
    "partition.alpha",
    "nodes",
    "rounds",
    "epsilon",
)
_GAPS = {
    "parity": "fairness/demographic_parity_difference",
    "odds": "fairness/equalized_odds_difference",
}
_METRICS = ("roc_auc", "accuracy", "f1", *_GAPS.values())


def method_of(cell: Cell) -> dict[str, object]:
    own = {key: cell.settings.get(key, plain) for key, plain in _PLAIN.items()}
    return {key: text for key, text in own.items() if text != _PLAIN[key]}


def _baseline(alike: list[Cell]) -> list[Cell]:
    """Plain FedAvg, if it ran. Without DP, a way of clipping is plain FedAvg too, with a search of
    its own, so take the one with the commonest search."""
    searches = Counter(cell["tune.space"] for cell in alike)
    plain = [cell for cell in alike if not method_of(cell)]
    return sorted(plain, key=lambda cell: -searches[cell["tune.space"]])[:1]


def compare(study: Study) -> tuple[list[Section], list[str]]:
    ordered = sorted(study.cells, key=lambda cell: [in_order(cell[key]) for key in _PLACE])
    pairs = [
        (cell, base)
        for alike in split(ordered, [*_PLACE, "data.fingerprint"])
        for base in _baseline(alike)
        for cell in alike
        if method_of(cell)
    ]
    section = Section("What helps")
    if not pairs:
        section.parts.append("No method has runs of plain FedAvg to be compared with.")
        return [section], []
    section.parts.append(_differences(pairs, study))
    paired = dict.fromkeys(cell for pair in pairs for cell in pair)
    iid = [cell for cell in paired if cell["partition"] == "iid" and _GAPS["odds"] in cell.metrics]
    for number, cells in enumerate(split(iid, ["dataset", "data.fingerprint"]), 1):
        caption = (
            f"Accuracy against each gap on {cells[0]['dataset']}, with IID clients. A line joins "
            "one remedy's slacks. The gaps' own intervals are in the table."
        )
        section.parts.append(Chart(f"trade_offs_{number}", caption, partial(_trade_offs, cells)))
    return [section], []


def _differences(pairs: list[tuple[Cell, Cell]], study: Study) -> Table:
    keys = [key for key in _PLACE if key in study.axes or key == "dataset"]
    left = pd.DataFrame([{key: cell[key] for key in keys} for cell, _ in pairs])
    left["method"] = [label(method_of(cell)) for cell, _ in pairs]
    left["note"] = [", ".join(cell.flags) for cell, _ in pairs]
    numbers: dict[str, list] = {}
    texts: dict[str, list] = {}
    for metric in _METRICS:
        found = [change(*pair, metric) for pair in pairs]
        numbers |= interval_columns(metric, found)
        texts[f"Δ {name_of(metric)}"] = estimates(found)
    caption = "Each method minus plain FedAvg, paired by seed and by held-out row."
    return Table("differences", caption, *(left.join(pd.DataFrame(x)) for x in (numbers, texts)))


def _trade_offs(cells: list[Cell]) -> Figure:
    rows = [[trade_off(own, kind) for own in split(cells, ["epsilon"])] for kind in _GAPS]
    return grid(rows, str(cells[0]["dataset"]), share_y=True)


def trade_off(cells: list[Cell], kind: str, about: str = "") -> Panel:
    """Accuracy against the gap of that kind, for the remedies among cells of one ε."""
    gap, remedies = (
        _GAPS[kind],
        {
            "FedAvg": {},
            "constraint": {"constraint": kind},
            "thresholds by group": {"decision": kind},
            "reweighing": {"algorithm": "reweigh"},
            "FairFed": {"algorithm": "fairfed"},
        },
    )

    def kind_of(cell: Cell) -> dict[str, object]:
        return {k: v for k, v in method_of(cell).items() if not k.endswith((".slack", ".beta"))}

    lines = [
        Line(
            name,
            {c.values(gap).mean(): c.estimate("accuracy") for c in cells if kind_of(c) == method},
            colour,
        )
        for colour, (name, method) in enumerate(remedies.items())
    ]
    title = f"ε = {cells[0].settings['epsilon']}" if cells[0].private else "no DP"
    return Panel(gap, "accuracy", lines, title=about + title)
