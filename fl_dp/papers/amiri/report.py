"""The report's sections on Amiri et al. 2022: its claims, table and figures."""

from contextlib import suppress
from dataclasses import replace

import pandas as pd

from fl_dp.data.sources.census import BUNDLED
from fl_dp.errors import FlDpError
from fl_dp.papers.amiri import figures
from fl_dp.papers.amiri.claims import ABOUT_F1, CENTRALISED, CLAIMS, DEPEND_ON_THE_SCHEME
from fl_dp.papers.amiri.scheme import GROUPS, Scheme
from fl_dp.papers.grid import Grid, find_grid
from fl_dp.papers.verdicts import claims_section
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.runs.study import Study

CITATION = (
    'Amiri, Belloum, Nalisnick, Klous and Gommans (2022), "On the impact of non-IID data on the '
    'performance and fairness of differentially private federated learning", '
    "doi:10.1109/DSN-W54100.2022.00018"
)
_AXES = ("partition", "partition.alpha", "nodes", "mechanism", "epsilon", "algorithm.weighting")


def sections(study: Study) -> list[Section]:
    """Build the sections of claims and figures, from both the main preset and its ablation."""
    grids = {}
    for name in ("amiri2022", "amiri2022_ablation"):
        grids[name] = Grid([], [f"{name} has not been run."], [])
        axes = (*_AXES, "decision") if name.endswith("ablation") else _AXES
        with suppress(FlDpError):  # the other experiment may not have been run
            is_reported = name == study.store.experiment
            store = replace(study.store, experiment=name)
            grids[name] = find_grid(study if is_reported else Study.load(store), axes)
    main, ablation = grids.values()
    paper = Scheme(main, "dirichlet", "equal")
    others = {
        "per class, weighted by size": Scheme(ablation, "dirichlet", "size", "argmax"),
        "Dir(αq), equal sizes": Scheme(ablation, "dirichlet_mix", "size", "argmax"),
    }
    judged = [(claim, "", paper) for claim in CLAIMS]
    by_auc = replace(paper, utility="roc_auc")
    by_threshold = Scheme(ablation, "dirichlet", "equal", "f1")
    judged += [(claim, "in AUC", by_auc) for claim in CLAIMS if claim.id in ABOUT_F1]
    judged += [
        (claim, "chosen threshold", by_threshold) for claim in CLAIMS if claim.id not in CENTRALISED
    ]
    for variant, scheme in others.items():
        judged += [(claim, variant, scheme) for claim in CLAIMS if claim.id in DEPEND_ON_THE_SCHEME]
    notes = [
        "IID clients get their rows at random. Other clients get each class in shares from a "
        "Dirichlet distribution, and the smaller its α, the more they differ. DFBA is "
        "differential-fairness bias amplification, GEI is the generalised entropy index, and EOR "
        "is the equal-opportunity ratio: a group's true-positive rate divided by White's.",
        "Unless a row says otherwise, all clients count equally in the average. "
        '"In AUC" applies the rule for F1 to AUC, and "chosen threshold" applies it to runs with '
        "decision=f1. A5's intervals cover only the seeds.",
    ]
    charts = [*figures.charts(paper), *figures.ablation(paper, others)]
    charts += figures.thresholds(paper, by_threshold)
    missing = grids[study.store.experiment].missing
    return [
        claims_section(
            [
                (claim, variant, scheme, not scheme.grid.partial)
                for claim, variant, scheme in judged
            ],
            notes + main.notes + ablation.notes,
            CITATION,
        ),
        Section("The paper's table and figures", [_table_one(), *charts], missing=missing),
    ]


def _table_one() -> Table:
    """Count the bundled Census rows by income and race, as the paper's Table I does."""
    census = pd.read_parquet(BUNDLED, columns=["income", "race"])
    counts = pd.crosstab(census["income"], census["race"].astype(str))[["White", *GROUPS]]
    caption = "Table I. Rows by income and race. The paper prints 6021 where its total needs 6621."
    return Table("table_1", caption, counts.reset_index().astype({"income": str}))
