"""What a model predicts at each of the data's own sites, beside what happened there."""

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.risks import MEAN_ERROR
from fl_dp.reporting.content import Chart, Note, Section
from fl_dp.reporting.figures.forest import Forest, chart_of_sites
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.estimates import NOT_JUDGED, Result, select
from fl_dp.reporting.runs.grouping import dataset_title
from fl_dp.reporting.runs.sites import WHO_IS_JUDGED, results_by_site
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder, table_of_one_budget
from fl_dp.reporting.text import joined, plural

_METHOD = (
    "A model can be right on average, and wrong at a site. The verdicts keep the expected share of "
    f"false ones to 5% (Benjamini and Hochberg). {WHO_IS_JUDGED}"
)


def calibration_by_site(study: Study) -> Section:
    """Make the section on one setting's sites. It is empty unless the data has sites of its own."""
    section = Section("Predicted and observed at each site")
    lines = [line for line in study.lines if line[0].holds_out_sites or _has_own_sites(line[0])]
    errors = []  # each is a site's mean prediction less its mean outcome
    for cell in next(iter(lines), ()):
        column = "site" if cell.holds_out_sites else "client"
        errors += results_by_site(cell, MEAN_ERROR.name, column)
    if not errors:
        return section
    cell = errors[0].cell  # the most private
    setting = study.full_name(cell)
    section.parts.append(_METHOD)
    shown = select(errors, cell=cell)
    if judged := [error for error in shown if error.change]:
        section.parts.append(_chart(judged, max(len(shown), cell["nodes"]), setting))
        section.parts.append(_in_words(judged, setting))
    caption = f"Each site's mean prediction and mean outcome ({setting})."
    section.parts.append(table_of_one_budget("sites", caption, errors, cell, _site_rows))
    return section


def _has_own_sites(cell: Cell) -> bool:
    """Tell whether a cell's clients are sites that the data names."""
    return cell["partition"] == "column" and cell["nodes"] > 1


def _verdict(error: Result) -> str:
    """Say which way a site's mean prediction is off."""
    if not error.is_clear:
        return "cannot tell" if error.change else NOT_JUDGED
    return "too low" if error.estimate.mean < 0 else "too high"


def _in_words(judged: list[Result], setting: str) -> Note:
    """Count the sites at which the mean prediction is off, and quote the worst of each kind."""
    question = f"Is it right at each site ({setting})?"
    among = f"of the {plural(len(judged), 'site')} that can be judged"
    if not (wrong := select(judged, is_clear=True)):
        return Note(question, f"The mean prediction is clearly off at none {among}.", leads=True)
    # By the gap that is left when chance is allowed for, so that a large site's small gap yields.
    wrong.sort(key=lambda error: abs(error.estimate.mean) - error.estimate.half)
    widest = {_verdict(error): error.site for error in wrong}
    form = ".0%" if judged[0].cell.task.predicts_risks else ".3g"
    quoted = [
        f"{site.name} is predicted {site.predicted:{form}} and has {site.observed:{form}}"
        for site in widest.values()
    ]
    text = f"The mean prediction is clearly off at {len(wrong):,} {among}: {'; '.join(quoted)}."
    return Note(question, text, leads=True)


def _chart(judged: list[Result], count: int, setting: str) -> Chart:
    """Make the forest plot of the largest judged sites, of which there are `count` in all."""
    cell = judged[0].cell
    predicted, observed = {}, {}
    for error in judged:
        site, half = error.site, error.estimate.half
        predicted[site.name] = Estimate(site.predicted, site.predicted, site.predicted, 1)
        observed[site.name] = Estimate(site.observed, site.observed - half, site.observed + half, 1)
    label = "mean risk" if cell.task.predicts_risks else f"mean {cell['dataset.target']}"
    panel = Forest(label, {"predicted": predicted, "observed": observed})
    caption = (
        "Each site's mean prediction and mean outcome, with its held-out rows in brackets. A bar "
        "is as wide as the 95% interval of the difference between the two."
    )
    title = joined(dataset_title([cell]), setting)
    sizes = {error.site.name: error.site.rows for error in judged}
    return chart_of_sites("sites", caption, title, sizes, count, [panel])


def _site_rows(errors: list[Result]) -> TableBuilder:
    """Make a row for each cell and site."""
    sites = [error.site for error in errors]
    table = TableBuilder.for_sites(errors)
    table.add("held-out rows", [round(site.rows) for site in sites])
    table.add("predicted", [site.predicted for site in sites])
    table.add("observed", [site.observed for site in sites])
    if errors[0].cell.task.predicts_risks:
        ratios = [site.observed / site.predicted if site.predicted else None for site in sites]
        table.add("observed-to-expected ratio", ratios)
    table.add_estimates("difference", "predicted less observed", [error.change for error in errors])
    table.add("verdict", list(map(_verdict, errors)))
    return table
