"""What a model predicts at each of the data's own sites, beside what happened there."""

from typing import NamedTuple

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.risks import MEAN_ERROR
from fl_dp.reporting.content import Chart, Note, Section
from fl_dp.reporting.figures.forest import Forest, chart_of_sites
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import dataset_title
from fl_dp.reporting.runs.sites import NOT_JUDGED, comparable_runs, read_sites, verdicts
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import joined, plural

_TOO_LOW, _TOO_HIGH = "too low", "too high"
_METHOD = (
    "A model can be right on average, and wrong at a site. The verdicts keep the expected share of "
    f"false ones to 5% (Benjamini and Hochberg). {NOT_JUDGED}"
)


class _Site(NamedTuple):
    """One site's mean prediction and mean outcome, for one cell."""

    name: str
    rows: int
    predicted: float
    observed: float
    error: Estimate | None  # the predicted less the observed, if the site is judged
    verdict: str


def calibration_by_site(study: Study) -> Section:
    """Make the section on one setting's sites. It is empty unless the data has sites of its own."""
    section = Section("Predicted and observed at each site")
    lines = [line for line in study.lines if line[0].holds_out_sites or _has_own_sites(line[0])]
    by_cell = {cell: sites for cell in next(iter(lines), ()) if (sites := _sites_of(cell))}
    if not by_cell:
        return section
    cell, sites = next(iter(by_cell.items()))  # the most private
    setting = study.full_name(cell)
    section.parts.append(_METHOD)
    if judged := [site for site in sites if site.error]:
        section.parts.append(_chart(cell, judged, max(len(sites), cell["nodes"]), setting))
        section.parts.append(_in_words(cell, judged, setting))
    caption = f"Each site's mean prediction and mean outcome ({setting})."
    if len(by_cell) > 1:
        caption += " The CSV file has every ε."
    stored, shown = _rows(by_cell).stored, _rows({cell: sites}).shown
    section.parts.append(TableBuilder(stored, shown).build("sites", caption))
    return section


def _has_own_sites(cell: Cell) -> bool:
    """Tell whether a cell's clients are sites that the data names."""
    return cell["partition"] == "column" and cell["nodes"] > 1


def _sites_of(cell: Cell) -> list[_Site]:
    """Read a cell's sites, the largest first. There are none if it has no mean error by site."""
    column = "site" if cell.holds_out_sites else "client"
    sites = read_sites(cell, comparable_runs(cell)[0], column, only=[MEAN_ERROR.name])
    if not sites or "predicted" not in sites.table:
        return []
    errors = {site: sample.estimate() for site, sample in sites.samples[MEAN_ERROR.name].items()}
    decided = verdicts(errors, _TOO_LOW, _TOO_HIGH)
    means = sites.table[["rows", "predicted", "observed"]].itertuples()
    return [
        _Site(site, round(rows), mean, outcome, errors.get(site), decided.get(site, "not judged"))
        for site, rows, mean, outcome in means
    ]


def _in_words(cell: Cell, judged: list[_Site], setting: str) -> Note:
    """Count the sites at which the mean prediction is off, and quote the worst of each kind."""
    question = f"Is it right at each site ({setting})?"
    among = f"of the {plural(len(judged), 'site')} that can be judged"
    wrong = [site for site in judged if site.verdict in (_TOO_LOW, _TOO_HIGH)]
    if not wrong:
        return Note(question, f"The mean prediction is clearly off at none {among}.", leads=True)
    # By the gap that is left when chance is allowed for, so that a large site's small gap yields.
    wrong.sort(key=lambda site: abs(site.error.mean) - site.error.half if site.error else 0)
    widest = {site.verdict: site for site in wrong}
    form = ".0%" if cell.task.predicts_risks else ".3g"
    quoted = [
        f"{site.name} is predicted {site.predicted:{form}} and has {site.observed:{form}}"
        for site in widest.values()
    ]
    text = f"The mean prediction is clearly off at {len(wrong):,} {among}: {'; '.join(quoted)}."
    return Note(question, text, leads=True)


def _chart(cell: Cell, judged: list[_Site], count: int, setting: str) -> Chart:
    """Make the forest plot of the largest judged sites, of which there are `count` in all."""
    predicted, observed = {}, {}
    for name, _, mean, outcome, error, _ in judged:
        assert error
        predicted[name] = Estimate(mean, mean, mean, 1)
        observed[name] = Estimate(outcome, outcome - error.half, outcome + error.half, 1)
    label = "mean risk" if cell.task.predicts_risks else f"mean {cell['dataset.target']}"
    panel = Forest(label, {"predicted": predicted, "observed": observed})
    caption = (
        "Each site's mean prediction and mean outcome, with its held-out rows in brackets. A bar "
        "is as wide as the 95% interval of the difference between the two."
    )
    title = joined(dataset_title([cell]), setting)
    sizes = {site.name: site.rows for site in judged}
    return chart_of_sites("sites", caption, title, sizes, count, [panel])


def _rows(by_cell: dict[Cell, list[_Site]]) -> TableBuilder:
    """Make a row for each cell and site."""
    sites = [site for of_cell in by_cell.values() for site in of_cell]
    table = TableBuilder.starting_with(site=[site.name for site in sites])
    table.stored["epsilon"] = [c.claimed_epsilon for c, of_cell in by_cell.items() for _ in of_cell]
    table.add("held-out rows", [site.rows for site in sites])
    table.add("predicted", [site.predicted for site in sites])
    table.add("observed", [site.observed for site in sites])
    if next(iter(by_cell)).task.predicts_risks:
        ratios = [site.observed / site.predicted if site.predicted else None for site in sites]
        table.add("observed-to-expected ratio", ratios)
    table.add_estimates("difference", "predicted less observed", [site.error for site in sites])
    table.add("verdict", [site.verdict for site in sites])
    return table
