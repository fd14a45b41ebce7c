"""The papers' reports from trained runs that cover only a part of their grids."""

from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import fl_dp
from fl_dp.config.composing.composer import Composer
from fl_dp.config.parsing.overrides import parse
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.papers.amiri import report as amiri
from fl_dp.papers.grid import find_grid
from fl_dp.papers.pustozerova import figures as pustozerova_figures
from fl_dp.papers.pustozerova import report as pustozerova
from fl_dp.papers.pustozerova.results import SGD, Results
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import Study
from fl_dp.tracking.store import Store
from tests import figures


@pytest.fixture
def unplanned(monkeypatch):
    """Skip the list of a preset's missing jobs, which takes seconds to plan."""
    monkeypatch.setattr("fl_dp.papers.grid.plan_sweep", lambda *_: [])


def verdicts(name):
    report = fl_dp.report(name, out="out", figures="figure_")
    page = report.page.read_text()
    assert figures.spoilt(report) == {}
    claims = pd.read_csv("out/claims.csv")
    assert list(claims) == ["claim", "verdict", "evidence"]
    return page, claims.set_index("claim")["verdict"]


@pytest.mark.slow
def test_part_of_the_first_paper_gives_a_partial_report(small, unrendered):
    quick = "experiment=amiri2022", "rounds=2", "dataset.train_rows=1500", "dataset.test_rows=1500"
    fl_dp.sweep(*quick, "partition.alpha=0.1", "epsilon=1", "seed=0,1", n_jobs=1)
    fl_dp.sweep(*quick, "partition=iid", "epsilon=1", "seed=0", "training.lr=0.01", n_jobs=1)
    page, found = verdicts("amiri2022")
    assert (found["A6"], found["A3 (per class, weighted by size)"]) == ("not run", "not run")
    assert set(found[["A10", "A3 (in AUC)"]]) == {"no verdict"} and len(found) == 11 + 3 + 10 + 8
    assert set(found) == {"no verdict", "not run"} and "they give no verdict" in page
    assert "188 of the preset&#39;s 200 jobs" in page and "rounds=2" in page
    assert "4 runs have other settings" in page
    assert {f"figure_{n}" for n in range(1, 8)} <= {file.stem for file in Path("out").glob("*.pdf")}
    assert pd.read_csv("out/table_1.csv")["Other"].tolist() == [6621, 197]


@pytest.mark.slow
def test_the_second_paper_on_other_data_decides_none_of_its_own_claims(small, unplanned):
    fl_dp.sweep(
        "experiment=pustozerova2023", *small[:3], "nodes=2", "epsilon=1,1e3", "seed=0,1", n_jobs=1
    )
    page, found = verdicts("pustozerova2023")
    assert set(found[[f"P{n}" for n in range(1, 8)]]) == {"not run"}
    assert "not run" not in set(found[["P1 (table)", "P4 (table, tight composition)"]])
    assert "dataset=purchase was not run" in page
    assert {f"figure_{n}" for n in range(1, 5)} <= {file.stem for file in Path("out").glob("*.png")}


@pytest.mark.slow
def test_the_second_papers_tuned_runs_are_drawn_and_kept_out_of_its_claims(small, unplanned):
    line = "nodes=4", "rounds=1", "mechanism=dpsgd", "epsilon=10", "seed=0"
    fl_dp.sweep("experiment=pustozerova2023", *small[:3], *line, n_jobs=1)
    grid = find_grid(Study.load(Store.at(None, "pustozerova2023")), pustozerova._AXES)
    assert not any("other settings" in note for note in grid.notes)
    published = Results(grid, "table")
    assert len(published.cells) == 3 and not any(cell.chosen for cell in published.cells.values())
    drawn = pustozerova_figures._local_and_global(published, SGD).lines
    assert [list(line.points) for line in drawn if "tuned" in line.label] == [[10], [0]]


@pytest.mark.slow
def test_only_a_whole_grid_with_the_presets_settings_is_judged(small, monkeypatch):
    place = ["experiment=amiri2022", "nodes=1", "partition=iid", "epsilon=1"]
    setups = plan_sweep(Composer.standalone(), parse([*place, "seed=0,1"]))
    monkeypatch.setattr("fl_dp.papers.grid.plan_sweep", lambda *_: setups)

    def partial(seeds, **changes):
        cells = [
            Cell(
                None,
                {k: v for k, v in setup.params.items() if k != "seed"} | changes,
                (SimpleNamespace(params=setup.params),),
                None,
            )
            for setup in setups
            if setup.job.seed in seeds
        ]
        return find_grid(
            SimpleNamespace(store=Store.at(None, "amiri2022"), cells=cells), amiri._AXES
        ).partial

    assert partial({0, 1}) == set()
    assert partial({0}) == partial({0, 1}, rounds="2") == {"census"}
