"""Whether the shared model serves each site better than what it could train alone, without DP."""

import math
from collections import Counter
from dataclasses import replace

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Chart, Note, Section, Table
from fl_dp.reporting.figures.forest import Forest, chart_of_sites
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.estimates import (
    BETTER,
    NOT_JUDGED,
    UNCLEAR,
    WORSE,
    Result,
    distinct,
    select,
)
from fl_dp.reporting.runs.grouping import dataset_title, in_order, split, varying, without_baselines
from fl_dp.reporting.runs.predictions import rows_key
from fl_dp.reporting.runs.sites import (
    WHO_IS_JUDGED,
    declared_metrics,
    results_by_site,
    training_sizes,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder, table_of_one_budget
from fl_dp.reporting.text import further_settings, joined, numbered
from fl_dp.reporting.words import about, name_of

_OUTCOMES = {BETTER: "gains", WORSE: "loses", UNCLEAR: "cannot tell"}
_MOST_SETTINGS = 6
_MOST_BUDGETS_DRAWN = 3
_METHOD = (
    "Each site's held-out rows are scored twice: by the model that it gets by joining, and by one "
    "that it trains alone without DP. The differences are paired by row and by seed. With many "
    "sites, some would seem to gain or lose by chance, so the verdicts for each ε and metric keep "
    f"the expected share of false ones to 5% (Benjamini and Hochberg). {WHO_IS_JUDGED}"
)
_MORE_ROWS = " dataset.folds=5 scores every row, and so judges more sites."
_TUNED = {
    True: " Both models were tuned on the same grid.",
    False: " Neither model was tuned; tune=grid tunes both alike.",
}


def who_gains(study: Study) -> Section:
    """Make the section that compares, at each site, joining with training alone."""
    section = Section("Who gains by joining")
    shared = [cell for cell in without_baselines(study.cells) if cell["algorithm"] != "local"]
    keys = [key for key in varying(shared, study.axes) if key != "epsilon"]
    # Each has the cells of one setting at every ε, and the cell in which its clients train alone.
    pairs = [(cells, base) for cells in split(shared, keys) if (base := _alone(cells[0], study))]
    for number, (cells, base) in enumerate(pairs[:_MOST_SETTINGS], 1):
        cells = sorted(cells, key=lambda cell: in_order(cell["epsilon"]))
        if not (results := [result for cell in cells for result in _against_alone(cell, base)]):
            continue
        if not section.parts:
            more = "" if base["dataset.folds"] else _MORE_ROWS
            section.parts.append(_METHOD + more + _TUNED[base["tune"] != "none"])
        name = numbered("joining", number)
        setting = cells[0].title(keys)
        leads = base["partition"] == "column"  # Sites that were dealt at random are all alike.
        section.parts.append(replace(_in_words(results, setting), leads=leads))
        if any(result.change for result in results):
            chart = _chart(name, results, joined(dataset_title(cells), setting))
            section.parts.append(replace(chart, leads=leads))
        section.parts.append(_table(name, results, setting))
    if section.parts:
        section.parts.extend(further_settings(len(pairs) - _MOST_SETTINGS))
    return section


def _alone(cell: Cell, study: Study) -> Cell | None:
    """Find the cell in which the same clients train the same model alone, without DP."""
    must_match = [key for key in cell.settings if key.startswith(("partition", "nodes", "model"))]
    candidates = [
        base
        for base in study.cells
        if base["algorithm"] == "local" and not base.private and base["nodes"] > 1
        if rows_key(base.runs[0]) == rows_key(cell.runs[0])
        and all(base[key] == cell[key] for key in must_match)
    ]

    def differences(base: Cell) -> int:
        return len(base.settings.items() - cell.settings.items())

    return min(candidates, key=differences, default=None)


def _against_alone(cell: Cell, base: Cell) -> list[Result]:
    """Compare a cell with `base` at each site, by its main metrics and the user's own."""
    declared = [name for name in declared_metrics(cell) if about(name).better]
    metrics = dict.fromkeys([*cell.main_metrics, *declared])
    return [row for metric in metrics for row in results_by_site(cell, metric, "client", base)]


def _gainers(results: list[Result], cell: Cell) -> int:
    """Count the sites that clearly gain in a cell, by the first metric."""
    by_first = select(results, cell=cell, metric=results[0].metric)
    return len(select(by_first, verdict=BETTER))


def _best(results: list[Result]) -> Cell:
    """Pick the cell in which the most sites gain by the first metric, at the least such ε."""
    cells = distinct(results, "cell")
    private = [cell for cell in cells if cell.private] or cells
    return max(private, key=lambda cell: _gainers(results, cell))


def _in_words(results: list[Result], setting: str) -> Note:
    """Write a paragraph on how many sites gain and lose, at the ε at which the most gain."""
    best = _best(results)
    at_best = select(results, cell=best)
    sites = best["nodes"]  # of which some may have no held-out row
    judged = len({result.site.name for result in at_best if result.site.judged})
    condition = f"at {best.budget}" if best.private else "without DP"
    if setting:
        condition += f" ({setting})"
    question = f"Is a site better off joining {condition} than training alone without DP?"
    if not any(result.change for result in at_best):
        return Note(question, f"None of the {sites:,} sites has enough held-out rows to tell.")

    def tally(metric: str) -> str:
        counts = Counter(result.verdict for result in select(at_best, metric=metric))
        gain = "1 gains" if counts[BETTER] == 1 else f"{counts[BETTER]:,} gain"
        lose = "1 loses" if counts[WORSE] == 1 else f"{counts[WORSE]:,} lose"
        return f"By {name_of(metric)}, {gain}, {lose} and {counts[UNCLEAR]:,} cannot tell."

    how_many = f"{judged:,} of the {sites:,}" if judged < sites else f"all {sites:,}"
    words = [
        f"There are enough held-out rows to judge {how_many} sites.",
        *map(tally, distinct(at_best, "metric")),
    ]
    if sum(cell.private for cell in distinct(results, "cell")) > 1:
        first = name_of(results[0].metric)
        least = f"No ε lets more sites gain by {first}, and every smaller one lets fewer."
        words.append(least if _gainers(results, best) else "No site clearly gains at any ε tried.")
    return Note(question, " ".join(words))


def _chart(name: str, results: list[Result], title: str) -> Chart:
    """Make the forest plot of each site's change, preferring the best, least and largest ε."""
    cells = distinct(results, "cell")
    by_interest = list(dict.fromkeys([_best(results), cells[0], cells[-1], *cells]))
    shown = [cell for cell in cells if cell in by_interest[:_MOST_BUDGETS_DRAWN]]

    def changes(cell: Cell, metric: str) -> dict[str, Estimate]:
        rows = select(results, cell=cell, metric=metric)
        return {row.site.name: row.change for row in rows if row.change}

    panels = [
        Forest(
            f"change in {name_of(metric)}\n({about(metric).better} is better)",
            {cell.budget: changes(cell, metric) for cell in shown},
            line=0,
        )
        for metric in distinct(results, "metric")
    ]
    sizes = training_sizes(cells[0])
    judged = {row.site.name: sizes.get(row.site.name, 0) for row in results if row.site.judged}
    caption = (
        "What joining changes against training alone, with 95% intervals. Each site's training "
        "rows are in brackets."
    )
    return chart_of_sites(name, caption, title, judged, cells[0]["nodes"], panels)


def _table(name: str, results: list[Result], setting: str) -> Table:
    """Tabulate every ε for the CSV file, and for the page the one that its sentence is about."""
    best = _best(results)
    caption = f"Each site alone without DP, and joined ({joined(setting, best.budget)})."
    return table_of_one_budget(name, caption, results, best, _site_rows)


def _site_rows(results: list[Result]) -> TableBuilder:
    """Make a row for each cell and site, with the sites that have the most training rows first."""
    sizes = training_sizes(results[0].cell)
    cells = distinct(results, "cell")
    results = sorted(results, key=lambda row: (cells.index(row.cell), -sizes.get(row.site.name, 0)))
    rows = select(results, metric=results[0].metric)
    table = TableBuilder.for_sites(rows)
    table.add("training rows", [sizes.get(row.site.name, 0) for row in rows])
    table.stored["held-out rows"] = [round(row.site.rows) for row in rows]
    if not math.isnan(rows[0].site.events):
        table.stored["events"] = [round(row.site.events) for row in rows]
    for metric in distinct(results, "metric"):
        label = name_of(metric)
        rows = select(results, metric=metric)
        sides = {
            "alone": [row.reference for row in rows],
            "joined": [row.estimate.mean for row in rows],
        }
        for side, values in sides.items():
            table.stored[f"{metric} {side}"] = values
            table.shown[f"{label}\n{side}"] = [
                f"{value:z.3f}" if row.change else ""
                for value, row in zip(values, rows, strict=True)
            ]
        table.add_estimates(f"{metric} change", f"{label}\nchange", [row.change for row in rows])
        outcomes = [_OUTCOMES.get(row.verdict, NOT_JUDGED) for row in rows]
        table.stored[f"{metric} verdict"] = table.shown[f"{label}\nverdict"] = outcomes
    return table
