"""Whether the shared model serves each site better than what it could train alone, without DP."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Chart, Note, Section, Table
from fl_dp.reporting.figures.forest import Forest, chart_of_sites
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.clients import training_sizes
from fl_dp.reporting.runs.grouping import dataset_title, in_order, split, varying, without_baselines
from fl_dp.reporting.runs.predictions import rows_key
from fl_dp.reporting.runs.sites import (
    CANNOT_TELL,
    NOT_JUDGED,
    Sites,
    comparable_runs,
    declared_metrics,
    read_sites,
    verdicts,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import joined, listed, numbered, plural
from fl_dp.reporting.words import about, name_of

GAINS = "gains"
LOSES = "loses"
_MOST_SETTINGS = 6
_MOST_BUDGETS_DRAWN = 3
_METHOD = (
    "Each site's held-out rows are scored twice: by the model that it gets by joining, and by one "
    "that it trains alone without DP. The differences are paired by row and by seed. With many "
    "sites, some would seem to gain or lose by chance, so the verdicts for each ε and metric keep "
    f"the expected share of false ones to 5% (Benjamini and Hochberg). {NOT_JUDGED}"
)
_MORE_ROWS = " dataset.folds=5 scores every row, and so judges more sites."
_TUNED = {
    True: " Both models were tuned on the same grid.",
    False: " Neither model was tuned; tune=grid tunes both alike.",
}


class Comparison(NamedTuple):
    """Each site's results when it joins at one ε, against those when it trains alone."""

    cell: Cell
    joined: Sites
    alone: Sites
    changes: dict[str, dict[str, Estimate]]  # by metric, and by judged site
    verdicts: dict[str, dict[str, str]]  # by metric, and by judged site


def who_gains(study: Study) -> Section:
    """Make the section that compares, at each site, joining with training alone."""
    section = Section("Who gains by joining")
    shared = [cell for cell in without_baselines(study.cells) if cell["algorithm"] != "local"]
    keys = [key for key in varying(shared, study.axes) if key != "epsilon"]
    # Each has the cells of one setting at every ε, and the cell in which its clients train alone.
    pairs = [(cells, base) for cells in split(shared, keys) if (base := _alone(cells[0], study))]
    for number, (cells, base) in enumerate(pairs[:_MOST_SETTINGS], 1):
        cells = sorted(cells, key=lambda cell: in_order(cell["epsilon"]))
        if not (comparisons := [compared for cell in cells if (compared := compare(cell, base))]):
            continue
        if not section.parts:
            more = "" if base["dataset.folds"] else _MORE_ROWS
            section.parts.append(_METHOD + more + _TUNED[base["tune"] != "none"])
        name = numbered("joining", number)
        setting = cells[0].title(keys)
        leads = base["partition"] == "column"  # Sites that were dealt at random are all alike.
        section.parts.append(replace(_in_words(comparisons, setting), leads=leads))
        if any(comparisons[0].changes.values()):
            chart = _chart(name, comparisons, joined(dataset_title(cells), setting))
            section.parts.append(replace(chart, leads=leads))
        section.parts.append(_table(name, comparisons, setting))
    if section.parts and len(pairs) > _MOST_SETTINGS:
        rest = len(pairs) - _MOST_SETTINGS
        section.parts.append(f"{plural(rest, 'further setting')} can be chosen with --rows.")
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


def compare(cell: Cell, base: Cell) -> Comparison | None:
    """Compare two cells at each site, or return None if they were not scored on the same rows."""
    runs, base_runs = comparable_runs(cell, base)
    together = read_sites(cell, runs, "client")
    alone = read_sites(base, base_runs, "client")
    if not (together and alone and together.table["rows"].equals(alone.table["rows"])):
        return None
    declared = [name for name in declared_metrics(cell, together, alone) if about(name).better]
    changes = {
        metric: {
            site: sample.minus(alone.samples[metric][site]).estimate()
            for site, sample in together.samples[metric].items()
            if site in alone.samples[metric]
        }
        for metric in (*cell.main_metrics, *declared)
    }
    decided = {}
    for metric, by_site in changes.items():
        below, above = (GAINS, LOSES) if about(metric).better == "lower" else (LOSES, GAINS)
        decided[metric] = verdicts(by_site, below, above)
    return Comparison(cell, together, alone, changes, decided)


def _gainers(comparison: Comparison, metric: str) -> int:
    """Count the sites that clearly gain by a metric."""
    return list(comparison.verdicts[metric].values()).count(GAINS)


def _best(comparisons: list[Comparison]) -> Comparison:
    """Pick the comparison in which the most sites gain by the first metric, at the least such ε."""
    private = [compared for compared in comparisons if compared.cell.private] or comparisons
    return max(private, key=lambda compared: _gainers(compared, next(iter(compared.changes))))


def _in_words(comparisons: list[Comparison], setting: str) -> Note:
    """Write a paragraph on how many sites gain and lose, at the ε at which the most gain."""
    best = _best(comparisons)
    sites = best.cell["nodes"]  # of which some may have no held-out row
    judged = int(best.joined.table["judged"].sum())
    condition = f"at {best.cell.budget}" if best.cell.private else "without DP"
    if setting:
        condition += f" ({setting})"
    question = f"Is a site better off joining {condition} than training alone without DP?"
    if not any(best.changes.values()):
        return Note(question, f"None of the {sites:,} sites has enough held-out rows to tell.")

    def tally(metric: str) -> str:
        counts = Counter(best.verdicts[metric].values())
        gain = "1 gains" if counts[GAINS] == 1 else f"{counts[GAINS]:,} gain"
        lose = "1 loses" if counts[LOSES] == 1 else f"{counts[LOSES]:,} lose"
        unclear = f"{counts[CANNOT_TELL]:,} cannot tell"
        return f"By {name_of(metric)}, {listed([gain, lose, unclear])}."

    how_many = f"{judged:,} of the {sites:,}" if judged < sites else f"all {sites:,}"
    words = [
        f"There are enough held-out rows to judge {how_many} sites.",
        *map(tally, best.changes),
    ]
    if sum(compared.cell.private for compared in comparisons) > 1:
        first = next(iter(best.changes))
        least = f"No ε lets more sites gain by {name_of(first)}, and every smaller one lets fewer."
        words.append(least if _gainers(best, first) else "No site clearly gains at any ε tried.")
    return Note(question, " ".join(words))


def _chart(name: str, comparisons: list[Comparison], title: str) -> Chart:
    """Make the forest plot of each site's change, preferring the best, least and largest ε."""
    by_interest = _best(comparisons), comparisons[0], comparisons[-1], *comparisons
    chosen = list(dict.fromkeys(compared.cell for compared in by_interest))
    shown = [compared for compared in comparisons if compared.cell in chosen[:_MOST_BUDGETS_DRAWN]]
    table = comparisons[0].joined.table
    sizes = training_sizes(comparisons[0].cell)
    judged = {site: sizes.get(site, 0) for site in table.index[table["judged"]]}
    panels = [
        Forest(
            f"change in {name_of(metric)}\n({about(metric).better} is better)",
            {compared.cell.budget: compared.changes[metric] for compared in shown},
            line=0,
        )
        for metric in comparisons[0].changes
    ]
    caption = (
        "What joining changes against training alone, with 95% intervals. Each site's training "
        "rows are in brackets."
    )
    return chart_of_sites(name, caption, title, judged, comparisons[0].cell["nodes"], panels)


def _table(name: str, comparisons: list[Comparison], setting: str) -> Table:
    """Tabulate every ε for the CSV file, and for the page the one that its sentence is about."""
    best = _best(comparisons)
    caption = f"Each site alone without DP, and joined ({joined(setting, best.cell.budget)})."
    if len(comparisons) > 1:
        caption += " The CSV file has every ε."
    stored = _site_rows(comparisons, layout=comparisons[0]).stored
    shown = _site_rows([best], layout=comparisons[0]).shown
    return TableBuilder(stored, shown).build(name, caption)


def _site_rows(comparisons: list[Comparison], layout: Comparison) -> TableBuilder:
    """Make a row for each comparison and site. The sites and the metrics are those of `layout`."""
    sizes = training_sizes(layout.cell)
    sites = sorted(layout.joined.table.index, key=lambda site: -sizes.get(site, 0))
    rows = [(compared, site) for compared in comparisons for site in sites]
    table = TableBuilder.starting_with(site=[site for _, site in rows])
    table.stored["epsilon"] = [compared.cell.claimed_epsilon for compared, _ in rows]
    table.add("training rows", [sizes.get(site, 0) for _, site in rows])
    for column, header in (("rows", "held-out rows"), ("events", "events")):
        if column in layout.joined.table:
            counts = [compared.joined.table[column][site] for compared, site in rows]
            table.stored[header] = [round(count) for count in counts]
    for metric in layout.changes:
        label = name_of(metric)
        changes = [compared.changes[metric].get(site) for compared, site in rows]
        for side in ("alone", "joined"):
            values = [getattr(compared, side).table[metric][site] for compared, site in rows]
            table.stored[f"{metric} {side}"] = values
            table.shown[f"{label}\n{side}"] = [
                f"{value:z.3f}" if change else ""
                for value, change in zip(values, changes, strict=True)
            ]
        table.add_estimates(f"{metric} change", f"{label}\nchange", changes)
        outcomes = [compared.verdicts[metric].get(site, "not judged") for compared, site in rows]
        table.stored[f"{metric} verdict"] = table.shown[f"{label}\nverdict"] = outcomes
    return table
