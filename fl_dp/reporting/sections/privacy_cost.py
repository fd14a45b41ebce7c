"""What each budget costs, against the same setting without DP or else at its largest ε."""

from functools import partial

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.metrics import LOSS
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.panels import COLOURS, Line, Panel, grid
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.estimates import RATIOS, differences
from fl_dp.reporting.runs.grouping import TASK, dataset_name, dataset_title, split, varying
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.columns import BASE_DIFFERS
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import capitalised
from fl_dp.reporting.words import about, known_metrics, name_of
from fl_dp.tracking.forecasts import STUDY_PREFIX
from fl_dp.tracking.params import label


def cost_of_privacy(study: Study, options: Options) -> Section:
    """Make the section that compares each private setting with its counterpart."""
    section = Section("What privacy costs")
    if chart := _overview(study):
        section.parts.append(chart)
    if study.counterparts:
        section.parts.append(_table(study, options.columns or _usual_metrics(study)))
        section.parts.extend(_guessing(study))
    return section


def _usual_metrics(study: Study) -> tuple[str, ...]:
    """Name the metrics that ask to be in the table, after the cells' headlines, and calibration."""
    names = [name for name, metric in known_metrics().items() if "cost" in metric.listed_in]
    headlines = {cell.headline for cell in study.counterparts}
    return *sorted(names, key=lambda name: name not in headlines), *RATIOS


def _table(study: Study, metrics: tuple[str, ...]) -> Table:
    """Tabulate the change in each metric from each private cell's counterpart."""
    pairs = study.counterparts
    table = TableBuilder.for_cells(list(pairs), study)
    other = "the model without DP"
    if any(base.private for base in pairs.values()):
        table.add("compared with", [base.title(["epsilon"]) for base in pairs.values()])
        other = "the run that it is compared with"
    for metric in metrics:
        if any(changes := [result.change for result in study.results_in(pairs, metric)]):
            table.add_estimates(metric, f"change in {name_of(metric)}", changes)
    caption = (
        f"The change from {other}, with 95% intervals. The two are compared seed by seed, on "
        "the same held-out rows."
    )
    if foretold := [cell for cell in pairs if "made" in cell.forecasts]:
        metric = foretold[0].headline
        header = f"{name_of(metric)} with a free schema"
        table.add(header, [cell.logged_mean(STUDY_PREFIX + metric) for cell in pairs])
        caption += (
            " The changes are those of a release. With a free schema, the columns' ranges and "
            "categories are read without noise, as the study itself reads them."
        )
    counted = "splits" if "splits" in table.stored else "seeds"
    losses = study.results_in(pairs, LOSS)
    table.add(counted, [result.change.count if result.change else 0 for result in losses])
    table.add(BASE_DIFFERS, [label(dict(differences(*pair))) for pair in pairs.items()])
    return table.build("cost_of_privacy", caption)


def _guessing(study: Study) -> list[str]:
    """Say for each task with classes what always guessing the commonest one would score."""
    several_tasks = len(split(study.cells, TASK)) > 1
    lines = []
    for cell in study.cells:
        if cell.rows and cell.rows.commonest_share:
            where = f" of {cell['dataset.target']} in {dataset_name(cell)}" if several_tasks else ""
            lines.append(
                f"For scale: always guessing the commonest class{where} gives an accuracy of "
                f"{cell.rows.commonest_share:.3f} and an AUC of 0.5."
            )
    return list(dict.fromkeys(lines))


def _overview(study: Study) -> Chart | None:
    """Make the figure of what each ε costs in the headline metric, if any run has a counterpart.

    Changes from different budgets would not compare, so it has only those from the loosest one.
    """
    first = study.lines[0][0]
    metric = first.headline
    alike = [line for line in study.lines if not varying([first, line[0]], TASK)]
    by_line = [study.results_in(cells, metric) for cells in alike]
    if not (bases := [row.base for rows in by_line for row in rows if row.base and row.change]):
        return None
    loosest = max(bases, key=lambda base: (not base.private, base.claimed_epsilon)).budget
    lines: list[Line] = []
    for cells, rows in zip(alike, by_line, strict=True):
        points = {
            row.cell.claimed_epsilon: row.change
            for row in rows
            if row.change and row.base and row.base.budget == loosest
        }
        if points and len(lines) < len(COLOURS):
            lines.append(Line(study.name_of(cells), points, len(lines)))
    zero = Line(loosest, {0: Estimate(0, 0, 0, 1)}, 0, "--", level=True, reference=True)
    label = f"change in {name_of(metric)}"
    # Several lines' marks would hide each other on a scale of numbers.
    panel = Panel("epsilon", label, [*lines, zero], "log" if len(lines) == 1 else "names")
    caption = f"What each ε changes in the {name_of(metric)}, with paired 95% intervals."
    caption += f" {capitalised(str(about(metric).better))} is better."
    if len(lines) < len(study.lines):
        caption += f" It shows {len(lines)} of the {len(study.lines):,} settings."
    title = dataset_title([cell for cells in alike for cell in cells])
    return Chart("overview", caption, partial(grid, [[panel]], title), leads=True)
