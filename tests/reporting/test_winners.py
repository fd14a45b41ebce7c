import math

import numpy as np
import pytest
from scipy import stats

import fl_dp
from fl_dp import FlDpError
from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.figures.panels import WIDTH, Line, Panel, grid
from fl_dp.reporting.runs.cell import Cell
from tests.builders import people

ODDS = "fairness/equalized_odds_difference"


@pytest.mark.slow
def test_the_best_method_is_picked_within_each_cell_and_baselines_never_compete(small, unrendered):
    people(3000).to_csv("people.csv", index=False)
    weights = {"Limp": [1, 9], "Walk": [1, 1], "Trot": [1, 1.01]}
    runs = fl_dp.sweep(
        *small,
        "privacy.accountant=rdp",
        [{"name": name, "training.class_weights": own} for name, own in weights.items()],
        baselines=[{"name": "No DP", "mechanism": "none", "training.lr": 1}],
        partition=["iid", {"name": "quantity", "alpha": 1}],
        epsilon=[1, 3],
        seed=range(3),
        n_jobs=1,
    )
    report = fl_dp.report(
        runs, by="partition,epsilon", best="loss", figures="frontier,f1_by_epsilon"
    )
    winners = report.tables["winners"].set_index(["partition", "epsilon"])
    means = runs.groupby(["partition", "epsilon", "study.method"])["loss"].mean().unstack()
    assert winners["winner"].to_dict() == means.idxmin(axis=1).to_dict()
    assert runs.query("mechanism == 'none'")["loss"].max() < winners["loss"].min()
    assert not any("No DP" in set(report.tables[name]["method"]) for name in ("best", "frontier"))
    pivot = report.tables["by_epsilon"].set_index(["setting", "method"])
    assert pivot["loss at epsilon=3"]["IID clients", "Walk"] == pytest.approx(
        means["Walk"]["iid", 3]
    )

    assert set(report.figures) == {"frontier", "f1_by_epsilon"}
    frontier = report.figures["frontier"]
    labels = {text.get_text() for text in frontier.subfigs[0].legends[0].get_texts()}
    assert labels == {*weights, "IID clients", "unequal sizes, Dirichlet α = 1", "No DP"}
    first = frontier.axes[0]
    assert first.get_title() == "IID clients, ε = 1" and all(
        b.has_xerr and b.has_yerr for b in first.containers
    )
    level = runs.query("mechanism == 'none' and partition == 'iid'")["loss"].mean()
    assert first.lines[-1].get_ydata() == pytest.approx([level, level])

    def leads(*methods):
        rows = [f"method={','.join(methods)}", "partition=iid", "epsilon=3"]
        found = fl_dp.report(best="accuracy", rows=rows, figures="frontier").tables["winners"]
        return set(found["lead"])

    assert (leads("Walk", "Limp"), leads("Walk", "Trot", "Limp")) == ({"clear"}, {"not clear"})
    alone = fl_dp.report(best="accuracy", rows=["method=Walk,Limp"], figures="frontier")
    assert "The winner in all 4 settings is Walk." in alone.page.read_text()
    nobody = fl_dp.report(limits="accuracy>=1", figures="frontier").tables["winners"]
    assert set(nobody["lead"]) == {"none is within the limits"}
    with pytest.raises(FlDpError, match="no finished run has"):
        fl_dp.report(rows="epsilon=7")


@pytest.mark.slow
def test_a_report_says_what_was_run_and_repeats_the_sweeps_warnings(small, unrendered, capsys):
    fl_dp.sweep(*small, "epsilon=1,inf", "seed=3,4", "privacy.delta=0.01", n_jobs=1)
    warned = [line.removeprefix("Warning: ") for line in capsys.readouterr().err.splitlines()]
    report = fl_dp.report(figures="frontier")
    opening = report.tables["study"].groupby("about")["this study"].agg(list)
    assert sorted(opening["Warning"]) == sorted(warned) and len(warned) == 2
    assert opening["Privacy"][0].startswith("ε = 1, with δ = 0.01.")
    assert opening["Seeds"][0].startswith("3 and 4.") and "model=logistic" in opening["Fixed"][0]
    assert opening["Groups"][0].endswith("sex: F and M. Ratios are relative to M.")
    meanings = report.tables["metrics"].set_index("metric")["meaning"]
    assert meanings["equalised-odds difference"].endswith("Lower is fairer.")
    assert report.tables["best"]["epsilon"].tolist() == ["1"]


@pytest.mark.slow
def test_pooled_splits_are_the_units_of_the_interval(small, unrendered):
    runs = fl_dp.sweep(*small, "dataset.split_seed=0,1,2", "seed=0,1", n_jobs=1)
    assert len(fl_dp.report(figures="frontier").tables["results"]) == 3
    (pooled,) = (
        fl_dp.report(pool_splits=True, figures="frontier").tables["results"].to_dict("records")
    )
    by_split = runs.groupby("dataset.split_seed")[["loss", ODDS]].mean()
    assert (pooled["splits"], pooled["seeds"]) == (3, 2)
    assert pooled[ODDS] == pytest.approx(by_split[ODDS].mean())
    low, high = stats.ttest_1samp(by_split["loss"], 0).confidence_interval()
    assert (pooled["loss low"], pooled["loss high"]) == pytest.approx((max(low, 0), high))


def test_axes_stay_in_the_metrics_range_and_no_line_joins_categories_or_no_dp():
    wide = Estimate(0.1, -1.5, 1.7, 2)
    panels = [
        Panel("x", "f1", [Line("", dict.fromkeys(places, wide), 0)], scale)
        for scale, places in (("names", "abc"), ("log", (1, 10, math.inf)))
    ]
    figure = grid([panels])
    assert figure.get_figwidth() == WIDTH == pytest.approx(345 / 72.27)
    joined = [
        [
            np.asarray(line.get_xdata()).tolist()
            for line in axes.lines
            if line.get_linestyle() != "None"
        ]
        for axes in figure.axes
    ]
    assert joined == [[], [[1, 10]]]
    assert [axes.get_ylim() for axes in figure.axes] == [(0, 1), (0, 1)]


@pytest.mark.slow
def test_a_noise_multiplier_makes_cells_as_epsilon_does(small, unrendered):
    fl_dp.sweep(*small, "privacy.noise_multiplier=1,4", "training.lr=0.1,0.2", n_jobs=1)
    winners = fl_dp.report(figures="frontier").tables["winners"]
    assert winners["privacy.noise_multiplier"].tolist() == [1, 4]


@pytest.mark.slow
def test_a_note_names_the_budgets_that_it_applies_to_and_the_only_line_has_a_name(
    small, unrendered, monkeypatch
):
    faults = property(lambda cell: ["predicts one class"] if cell["epsilon"] == 1 else [])
    monkeypatch.setattr(Cell, "faults", faults)
    fl_dp.sweep(*small, "epsilon=1,3,inf", n_jobs=1)
    report = fl_dp.report(figures="auc_by_epsilon")
    assert report.tables["by_epsilon"]["note"].tolist() == ["predicts one class with ε = 1", ""]
    (figure,) = report.figures.values()
    labels = [text.get_text() for text in figure.subfigs[0].legends[0].get_texts()]
    assert labels == ["FedAvg, 3 clients, with DP", "no DP"]
