"""The report of `experiment=remedies`: each method against plain FedAvg, and the trade-offs."""

from collections import Counter
from functools import partial

from matplotlib.figure import Figure

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.metrics import ODDS, PARITY
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.panels import Line, Panel, grid
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import TRUST, dataset_name, dataset_title, in_order, split
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.words import name_of
from fl_dp.tracking.params import label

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
_CLIENTS = ("partition", "partition.alpha", "nodes")
# A method is compared only with the plain FedAvg that agrees with it in these settings.
_CONDITIONS = ("dataset", "dataset.protected", *_CLIENTS, *TRUST, "rounds", "epsilon")
_GAPS = {"parity": PARITY, "odds": ODDS}
_METRICS = ("roc_auc", "accuracy", "f1", PARITY, ODDS)


def method_of(cell: Cell) -> dict[str, object]:
    """Return the settings in which a cell's method differs from plain FedAvg."""
    settings = {key: cell.settings.get(key, plain) for key, plain in _PLAIN.items()}
    return {key: text for key, text in settings.items() if text != _PLAIN[key]}


def _baseline(alike: list[Cell]) -> list[Cell]:
    """Pick plain FedAvg from cells of equal conditions, as a list of one cell or of none.

    Without DP, each way of clipping is plain FedAvg with another search space, so there can be
    several. The one whose search space is the commonest is taken.
    """
    searches = Counter(cell["tune.space"] for cell in alike)
    plain = [cell for cell in alike if not method_of(cell)]
    return sorted(plain, key=lambda cell: -searches[cell["tune.space"]])[:1]


def sections(study: Study) -> list[Section]:
    """Build the section that compares each method with plain FedAvg, and draws the trade-offs."""
    ordered = sorted(study.cells, key=lambda cell: [in_order(cell[key]) for key in _CONDITIONS])
    pairs = [
        (cell, base)
        for alike in split(ordered, [*_CONDITIONS, "data.fingerprint"])
        for base in _baseline(alike)
        for cell in alike
        if method_of(cell)
    ]
    if not pairs:
        return [Section("What helps", ["No method has runs of plain FedAvg to be compared with."])]
    section = Section("What helps", [_difference_table(pairs, study)])
    paired = dict.fromkeys(cell for pair in pairs for cell in pair)
    iid = [cell for cell in paired if cell["partition"] == "iid" and ODDS in cell.metrics]
    for number, cells in enumerate(split(iid, ["dataset", "data.fingerprint", *TRUST]), 1):
        caption = (
            f"Accuracy against each gap on {dataset_name(cells[0])}, with IID clients. A line "
            "joins one remedy's results as its slack, the gap that it allows, is varied. The table "
            "has the gaps' intervals."
        )
        section.parts.append(
            Chart(f"trade_offs_{number}", caption, partial(_draw_trade_offs, cells))
        )
    return [section]


def _difference_table(pairs: list[tuple[Cell, Cell]], study: Study) -> Table:
    """Tabulate each method's paired differences from its baseline, given (method, baseline)."""
    keys = [key for key in _CONDITIONS if key in study.axes or key == "dataset"]
    table = TableBuilder.starting_with(**{key: [cell[key] for cell, _ in pairs] for key in keys})
    table.add("method", [label(method_of(cell)) for cell, _ in pairs])
    table.add("note", [", ".join(cell.flags) for cell, _ in pairs])
    for metric in _METRICS:
        changes = [cell.change_from(base, metric) for cell, base in pairs]
        table.add_estimates(metric, f"Δ {name_of(metric)}", changes)
    caption = "Each method minus plain FedAvg, paired by seed and by held-out row."
    return table.build("differences", caption)


def _draw_trade_offs(cells: list[Cell]) -> Figure:
    """Draw the trade-offs, with a row of panels for each ε and a column for each kind of gap."""
    rows = [
        [trade_off(at_epsilon, kind) for kind in _GAPS] for at_epsilon in split(cells, ["epsilon"])
    ]
    return grid(rows, dataset_title(cells), share_y=True)


def accuracy_by_gap(cells: list[Cell], gap: str) -> dict[float, Estimate]:
    """Map each cell's mean of the metric `gap` to its accuracy, as the points of a line."""
    return {cell.values(gap).mean(): cell.estimate("accuracy") for cell in cells}


def trade_off(cells: list[Cell], kind: str, prefix: str = "") -> Panel:
    """Make a panel of accuracy against a fairness gap, with a line for each remedy.

    The cells have one ε. `kind` is "parity" or "odds", and `prefix` starts the panel's title.
    """
    remedies = {
        "FedAvg": {},
        "constraint": {"constraint": kind},
        "thresholds by group": {"decision": kind},
        "reweighing": {"algorithm": "reweigh"},
        "FairFed": {"algorithm": "fairfed"},
    }

    def remedy_of(cell: Cell) -> dict[str, object]:
        """Return the cell's method without its strength, which varies along a line."""
        return {k: v for k, v in method_of(cell).items() if not k.endswith((".slack", ".beta"))}

    gap = _GAPS[kind]
    lines = []
    for colour, (name, method) in enumerate(remedies.items()):
        of_remedy = [cell for cell in cells if remedy_of(cell) == method]
        lines.append(Line(name, accuracy_by_gap(of_remedy, gap), colour))
    title = f"ε = {cells[0].settings['epsilon']}" if cells[0].private else "no DP"
    return Panel(gap, "accuracy", lines, title=prefix + title)
