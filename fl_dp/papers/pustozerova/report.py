"""The report's sections on Pustozerova et al. 2023: its claims and figures."""

from fl_dp.papers.grid import Grid, find_grid
from fl_dp.papers.pustozerova import figures
from fl_dp.papers.pustozerova.claims import CLAIMS, FOR_ONE_DATASET, P4_TIGHT
from fl_dp.papers.pustozerova.results import Results
from fl_dp.papers.verdicts import claims_section
from fl_dp.reporting.content import Section
from fl_dp.reporting.runs.grouping import matching
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import joined

CITATION = (
    'Pustozerova, Baumbach and Mayer (2023), "Analysing utility loss in federated learning with '
    'differential privacy", doi:10.1109/TrustCom60117.2023.00167'
)
_AXES = ("dataset", "mechanism", "nodes", "rounds", "epsilon", "privacy.composition", "tune")
_IN_THE_PAPER = ("loan", "purchase")


def sections(study: Study) -> list[Section]:
    """Build the sections of claims and figures.

    The paper's datasets are judged together. Any other is judged apart, as a variant of the claims.
    """
    grid = find_grid(study, _AXES)
    names = sorted({cell["dataset"] for cell in grid.cells})
    names.sort(key=lambda name: name not in _IN_THE_PAPER)
    datasets = [Results(grid, name, _main_tuning(grid, name)) for name in names]
    by_variant = {"": [results for results in datasets if results.dataset in _IN_THE_PAPER]}
    by_variant |= {
        joined(results.dataset, results.caveat): [results]
        for results in datasets
        if results.dataset not in _IN_THE_PAPER
    }
    judged = []
    for variant, chosen in by_variant.items():
        claims = [claim for claim in CLAIMS if not (variant and claim.id in FOR_ONE_DATASET)]
        whole_grid = not any(results.dataset in grid.partial for results in chosen)
        judged += [(claim, variant, chosen, whole_grid) for claim in claims]
        judged.append((P4_TIGHT, joined(variant, "tight composition"), chosen, whole_grid))
    notes = [
        f"dataset={name} was not run, and no verdict rests on it."
        for name in _IN_THE_PAPER
        if name not in names
    ]
    notes.append(
        "Output perturbation is mechanism=output_paper, whose ε is nominal. The local models' "
        "predictions are not stored, so P5's intervals cover the held-out rows of the global "
        "model only."
    )
    return [
        claims_section(judged, notes + grid.notes, CITATION),
        Section("The paper's figures", list(figures.charts(datasets)), missing=grid.missing),
    ]


def _main_tuning(grid: Grid, dataset: str) -> str:
    """Return the value of `tune` in the runs that the claims are tested on.

    Those are the untuned runs, with the published settings, unless an override tuned every job.
    """
    return "none" if matching(grid.cells, {"dataset": dataset, "tune": "none"}) else "grid"
