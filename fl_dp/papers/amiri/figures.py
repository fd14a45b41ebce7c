"""Figures 1 to 7 of Amiri et al. 2022, and two of the ablation."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fl_dp.papers.amiri.scheme import CENTRAL, GROUPS, IID, Scheme, level, skew_of
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import COLOURS, WIDTH, Line, Panel, grid
from fl_dp.reporting.figures.standard import BY_ROUND, by_round
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import caveats, dataset_title, matching

_UTILITY = {"f1": "F1", "precision": "precision", "recall": "recall"}
_ABOUT_ALPHA = "α is that of the Dirichlet partition: the smaller, the more the clients differ."
_INDICES = {"fairness/dfba": "DFBA", "fairness/gei": "GEI"}
_INDICES_IN_FULL = "Bias amplification (DFBA) and the generalised entropy index (GEI)"
_EOR_IN_FULL = "The equal-opportunity ratio (EOR), a group's true-positive rate divided by White's"
_SELECTION_RATES = {
    f"fairness/selection_rate/{g}": f"predicted positive, {g}" for g in ("White", *GROUPS)
}
_EOR = {f"fairness/eor/{group}": f"EOR, {group}" for group in GROUPS}


def _against_privacy(scheme: Scheme, metrics: dict[str, str]) -> list[Panel]:
    """Make a panel of each metric against ε, with a line for each distribution.

    `metrics` maps each metric to the label of its axis.
    """

    def line(metric: str, distribution: str, colour: int) -> Line:
        points = {
            epsilon: cell.estimate(metric)
            for (name, epsilon), cell in scheme.cells.items()
            if name == distribution
        }
        return Line(distribution, points, colour, "--" if distribution == CENTRAL else "-")

    # A distribution keeps its colour where there is no centralised line.
    first_colour = 0 if CENTRAL in scheme.distributions else 1
    panels = []
    for metric, label in metrics.items():
        lines = [
            line(metric, distribution, colour)
            for colour, distribution in enumerate(scheme.distributions, first_colour)
        ]
        panels.append(Panel("epsilon", metric, lines, "log", y_label=label))
    return panels


def _against_distribution(scheme: Scheme, metrics: dict[str, str]) -> list[Panel]:
    """Make a panel of each metric against the distribution, with a line for each ε."""

    def line(metric: str, budget: float, colour: int) -> Line:
        points = {
            distribution: cell.estimate(metric)
            for (distribution, epsilon), cell in scheme.cells.items()
            if epsilon == budget
        }
        return Line(level(budget), points, colour)

    panels = []
    for metric, label in metrics.items():
        lines = [line(metric, budget, colour) for colour, budget in enumerate(scheme.budgets)]
        panels.append(Panel("", metric, lines, "names", y_label=label))
    return panels


def _convergence(scheme: Scheme) -> list[Panel]:
    """Make a panel of F1 by round for each ε, with a line for each distribution."""
    panels = []
    for budget in scheme.budgets:
        lines = []
        for colour, distribution in enumerate(scheme.distributions):
            if (distribution, budget) in scheme.cells:
                points = by_round(scheme.cells[distribution, budget], "f1")
                style = "--" if distribution == CENTRAL else "-"
                lines.append(Line(distribution, points, colour, style))
        panels.append(Panel("round", "f1", lines, "rounds", level(budget)))
    return panels


def _draw_clients(skewed: dict[str, Cell], title: str) -> Figure:
    """Draw Figure 1: each client's rows by label and by group, in one run of each skewed cell."""
    figure = Figure((WIDTH, 1.6 * len(skewed) + 0.9), layout="constrained")
    panels = figure.subplots(len(skewed), 2, squeeze=False)
    for row, (name, cell) in zip(panels, skewed.items(), strict=True):
        run = min(cell.runs, key=lambda run: run.params["seed"])
        with cell.store.artifact(run.id, "clients.parquet") as file:
            counts = pd.read_parquet(file)
        for axes, key in zip(row, ("label", "group"), strict=True):
            table = counts.pivot_table("rows", "client", key, aggfunc="sum", fill_value=0)
            table = table[table.sum().sort_values(ascending=False).index] / 1000
            for colour, (value, rows) in enumerate(table.items()):
                below = table.iloc[:, :colour].sum(axis=1)
                shade = COLOURS[colour % 8]
                axes.bar(table.index, rows, bottom=below, color=shade, label=value)
            axes.set(xlabel="client", ylabel="thousand rows", xlim=(-0.7, cell["nodes"] - 0.3))
            axes.locator_params(axis="x", integer=True)
            axes.set_title(f"{name}, seed {run.params['seed']}")
    for axes, side in zip(panels[0], ("left", "right"), strict=True):
        place: Any = f"outside lower {side}"
        figure.legend(*axes.get_legend_handles_labels(), loc=place, ncols=2)
    figure.suptitle(title)
    return figure


def charts(scheme: Scheme) -> Iterator[Chart]:
    """Yield the paper's figures 1 to 7, from the scheme's runs."""
    if not scheme.cells:
        return
    title = dataset_title(list(scheme.cells.values()))
    skewed = {
        name: cell
        for (name, _), cell in scheme.cells.items()
        if name not in (CENTRAL, IID) and cell["dataset.log_counts"]
    }
    if skewed:
        caption = "Figure 1. Each client's rows, by income and by race."
        yield Chart("figure_1", caption, partial(_draw_clients, skewed, title))
    privacy = partial(_against_privacy, scheme)
    skew = partial(_against_distribution, scheme)
    below = "Below, each group's share of positive predictions, which DFBA is computed from."
    figures: Sequence[tuple[str, list[list[Panel]]]] = (
        ("Utility against privacy.", [privacy(_UTILITY)]),
        ("Utility against the clients' label skew.", [skew(_UTILITY)]),
        (BY_ROUND.format("F1"), [_convergence(scheme)]),
        (
            f"{_INDICES_IN_FULL} against privacy. {below}",
            [privacy(_INDICES), privacy(_SELECTION_RATES)],
        ),
        (
            f"{_INDICES_IN_FULL} against label skew. {below}",
            [skew(_INDICES), skew(_SELECTION_RATES)],
        ),
        (f"{_EOR_IN_FULL}, against label skew.", [skew(_EOR)]),
        (f"{_EOR_IN_FULL}, against privacy.", [privacy(_EOR)]),
    )
    for number, (caption, rows) in zip(("2", "2b", "3", "4", "5", "6", "7"), figures, strict=True):
        draw = partial(grid, rows, title, share_y=number in ("3", "6", "7"))
        yield Chart(f"figure_{number}", f"Figure {number}. {caption} {_ABOUT_ALPHA}", draw)


def ablation(paper: Scheme, others: dict[str, Scheme]) -> Iterator[Chart]:
    """Yield a chart of F1 under each reading of the paper's partition, if the ablation was run."""
    schemes = {"per class, equal weights": paper, **others}
    if not any(scheme.cells for scheme in others.values()):
        return
    clipped = matching(next(iter(others.values())).grid.cells, {"mechanism": "clip_only"})
    clipped.sort(key=lambda cell: -(cell["partition.alpha"] or float("inf")))
    points = {skew_of(cell): cell.estimate("f1") for cell in clipped}
    panels = []
    for name, scheme in schemes.items():
        lines = list(_against_distribution(scheme, {"f1": "F1"})[0].lines)
        if scheme is paper:
            lines.append(Line("clipping only", points, 6, ":"))
        panels.append(Panel("", "f1", lines, "names", name))
    caption = "F1 under each reading of the paper's partition, and with clipping but no noise."
    yield Chart("ablation", caption, partial(grid, [panels], caveats(clipped), share_y=True))


def thresholds(paper: Scheme, chosen: Scheme) -> Iterator[Chart]:
    """Yield a chart of utility against ε, for measures that depend more or less on a threshold.

    `chosen` has the runs whose threshold was chosen for F1.
    """
    if not paper.cells:
        return
    panels = _against_privacy(paper, {"f1": "F1 at a probability of one half"})
    if chosen.cells:
        panels += _against_privacy(chosen, {"f1": "F1 at a chosen threshold"})
    panels += _against_privacy(paper, {"roc_auc": "AUC"})
    caption = "Utility against privacy, by how much it depends on a threshold."
    draw = partial(grid, [panels], dataset_title(list(paper.cells.values())))
    yield Chart("thresholds", caption, draw, leads=True)
