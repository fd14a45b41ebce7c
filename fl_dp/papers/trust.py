"""The report of `experiment=trust`: what each kind of trust buys as the clients grow in number."""

from functools import partial

from matplotlib.figure import Figure

from fl_dp.evaluation.metrics import ACCURACY, AUC
from fl_dp.federated.trust import trust_label
from fl_dp.reporting.content import Chart, Section
from fl_dp.reporting.figures.panels import Line, Panel, grid
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import comparable, dataset_title, split, varying
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import capitalised, joined, numbered
from fl_dp.reporting.words import name_of

_CLIENTS = ("nodes", "partition", "partition.column", "dataset.client_column")
_CAPTION = (
    "{} against the number of clients, for each kind of trust. A secure sum and a trusted server "
    "assume more than local noise does, so they are weaker promises and not better methods."
)


def sections(study: Study) -> list[Section]:
    """Build the section with a chart of each metric against the number of clients."""
    section = Section("What trust buys")
    for number, cells in enumerate(comparable(study.cells), 1):
        if not (private := [cell for cell in cells if cell.private and cell["nodes"] > 1]):
            continue
        keys = [key for key in varying(private, study.axes) if key not in _CLIENTS]
        keys = [key for key in keys if not key.startswith("trust")]
        centralised = [cell for cell in cells if not cell.private and cell["nodes"] == 1][:1]
        metrics = [name for name in (AUC, ACCURACY) if name in private[0].metrics] or [
            private[0].headline
        ]
        for metric in metrics:
            draw = partial(_draw, split(private, keys), keys, centralised, metric)
            caption = _CAPTION.format(capitalised(name_of(metric)))
            name = numbered(f"trust_{metric}", number)
            section.parts.append(Chart(name, caption, draw, leads=True))
    return [section]


def _draw(rows: list[list[Cell]], keys: list[str], centralised: list[Cell], metric: str) -> Figure:
    """Draw the metric against the number of clients, with a line for each kind of trust.

    Each of `rows` is a row of panels, whose title shows the settings `keys`. Real sites differ in
    size, so they get a panel of their own. `centralised` has the cell of the reference line, if
    any.
    """

    def panel(cells: list[Cell]) -> Panel:
        by_nodes = sorted(cells, key=lambda cell: cell["nodes"])
        lines = []
        for colour, same_trust in enumerate(split(by_nodes, ["trust"])):
            points = {cell["nodes"]: cell.estimate(metric) for cell in same_trust}
            lines.append(Line(trust_label(same_trust[0].trust), points, colour))
        for cell in centralised:
            level = {0: cell.estimate(metric)}
            lines.append(Line("centralised, no DP", level, 0, "--", level=True, reference=True))
        real_sites = cells[0]["partition"] == "column"
        title = joined(cells[0].title(keys), "real sites" if real_sites else "rows dealt at random")
        return Panel("nodes", metric, lines, "names" if real_sites else "log", title)

    panels = [[panel(cells) for cells in split(row, ["partition"])] for row in rows]
    return grid(panels, dataset_title([cell for row in rows for cell in row]), share_y=True)
