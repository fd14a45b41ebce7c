import csv
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fl_dp
from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.reporting import build
from fl_dp.reporting.content import Table
from fl_dp.reporting.figures.panels import Line, Panel, grid
from fl_dp.reporting.options import Limit, metric_named
from fl_dp.reporting.runs.grouping import comparable
from fl_dp.reporting.runs.ranking import best_within, frontier
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.columns import columns_of
from fl_dp.reporting.tables.latex import as_latex
from fl_dp.spreadsheet import write_csv
from fl_dp.tracking.store import Store
from tests.builders import clinic, people

UNFAIR = "fairness/equalized_odds_difference"
FIXED = (
    "calibration=none",
    "training.average=0",
    "privacy.clip_norm=4",
    "privacy.accountant=rdp",
    "dataset.coarsen=false",
)


def sweep(*settings):
    return fl_dp.sweep(*settings, n_jobs=1)


def report(*limits, figures="frontier"):
    return fl_dp.report(out="out", limits=limits, figures=figures).page.read_text()


@pytest.mark.slow
def test_a_report_finds_what_varied_and_lists_every_gap(small, monkeypatch):
    monkeypatch.setattr(build, "_MOST_CHARTS", 4)
    people(600).assign(sex=["<b>", "=1+1", "$a_$"] * 200, **{"<i>": 1}).to_csv(
        "people.csv", index=False
    )
    runs = sweep(*small, "mechanism=dpsgd,none", "epsilon=1,10", "seed=0,1,2", "audit=membership")
    sweep(*small, "training.l2=1", "training.lr=1e30")
    sweep(*small, "epsilon=1", "privacy.delta=1e-6", "audit=membership")
    Store.at(None).client.delete_run(runs["run_id"][0])
    page = report("epsilon<=3", figures=[])

    results = pd.read_csv("out/results.csv")
    assert list(results)[:4] == ["mechanism", "privacy.delta", "epsilon", "other settings"]
    assert sorted(results["seeds"]) == [1, 2, 3, 3]
    at_ten = results.query("epsilon == 10")
    of_seeds = estimate(runs.query("epsilon == 10")["loss"])
    assert at_ten[["loss", "loss ±"]].iloc[0].tolist() == pytest.approx(
        [of_seeds.mean, of_seeds.half]
    )
    assert "it covers only the seeds: audit/..., loss." in page
    gaps = pd.read_csv("out/gaps.csv").set_index("problem")
    assert (
        "diverged" in gaps["detail"]["failed"]
        and gaps["job"]["missing"] == "mechanism=dpsgd epsilon=1 seed=0"
    )
    assert set(pd.read_csv("out/best.csv")["epsilon"]) == {1}
    for name in (
        "utility_by_epsilon",
        "fairness_by_epsilon",
        "audit_by_epsilon",
        "convergence",
        "frontier",
    ):
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert page.count('src="data:image/png') == len(list(Path("out").glob("*.png"))) == 8
    assert "no ε here counts that" in page and "://" not in page
    assert "fairness/tpr/<b>" in results and "<b>" not in page


@pytest.mark.slow
def test_settings_that_changed_together_are_all_named_but_not_their_defaults(small):
    census = ["dataset.train_rows=500", "dataset.test_rows=200", "rounds=1"]
    census += ["privacy.accountant=rdp", "dataset.coarsen=false"]
    fl_dp.run(*census, "epsilon=1", "training.batch_size=50")
    fl_dp.run(*census, "epsilon=10", "training.batch_size=100")
    fl_dp.run(*census, "mechanism=none")  # which also has another learning rate
    assert Study.load(Store.at(None)).axes == ["mechanism", "training.batch_size", "epsilon"]


@pytest.mark.slow
def test_users_text_stays_text_in_the_page(small):
    for name in ("<script>.csv", "$x_{.csv"):
        people(seed=len(name)).to_csv(name, index=False)
        fl_dp.run(*small, {"dataset.path": name}, rounds=1)
    page = report()
    assert "&lt;script&gt;" in page and page.count("<script") == 1  # the page's own


def test_users_text_stays_text_in_csv_and_latex():
    table = pd.DataFrame(
        {"=name": ["=1+1", "-2", "@x", r"\input{a}_<b> 5%"], "n": [-1.5, 2, 3, math.nan]}
    )
    write_csv(table, Path("t.csv"))
    rows = list(csv.reader(Path("t.csv").read_text().splitlines()))
    assert rows[:4] == [["'=name", "n"], ["'=1+1", "-1.5"], ["-2", "2.0"], ["'@x", "3.0"]]
    escaped = r"\textbackslash{}input\{a\}\_\textless{}b\textgreater{} 5\% & undefined \\"
    assert escaped in as_latex(columns_of(Table("t", "", table)))


@pytest.mark.slow
def test_choosing_passes_over_one_class_models_and_nominal_budgets(small):
    sweep(*small, "epsilon=1,3,30", "training.lr=0.01,0.3", *FIXED)
    sweep(
        *small,
        "epsilon=1",
        "training.class_weights=[1,1e-6]",
        "training.lr=5",
        "privacy.clip_norm=0.01",
        "mechanism=clip_only",
        "dataset.features=[sex]",
    )
    sweep(*small, "epsilon=2", "mechanism=output_paper", "training.l2=1")
    sweep(*small, "epsilon=2", "mechanism=client_level")
    study = Study.load(Store.at(None))
    by_record, by_client = comparable(study.cells)
    assert {cell["mechanism"] for cell in by_client} == {"client_level", "clip_only"}
    (constant,) = [cell for cell in by_record if cell.one_class]
    assert constant.estimate(UNFAIR).mean == 0
    assert constant not in frontier(by_record, "f1", UNFAIR) + best_within(by_record, [], UNFAIR)

    limits = [
        Limit.parse(text, study.metrics)
        for text in ("epsilon<=3", "equalized_odds_difference <= 0.9")
    ]
    allowed = study.table.query(f"mechanism == 'dpsgd' and epsilon <= 3 and `{UNFAIR}` <= 0.9")
    chosen = [cell.estimate("f1").mean for cell in best_within(by_record, limits, "f1")]
    assert chosen == sorted(allowed["f1"], reverse=True) != []
    private = [cell for cell in by_record if cell["mechanism"] == "dpsgd"]
    costs = {c: (c["epsilon"], -c.estimate("f1").mean, c.estimate(UNFAIR).mean) for c in private}
    beaten = {
        c
        for c in private
        for o in private
        if o is not c and all(map(float.__le__, map(float, costs[o]), map(float, costs[c])))
    }
    assert set(frontier(private, "f1", UNFAIR)) == set(private) - beaten != set(private)
    with pytest.raises(fl_dp.FlDpError, match="Did you mean 'recall'"):
        Limit.parse("recal>=1", study.metrics)


@pytest.mark.slow
def test_an_unknown_experiment_names_the_nearest(small):
    Store.at(None).create()
    with pytest.raises(fl_dp.FlDpError, match="Did you mean 'fl_dp'"):
        fl_dp.report("fldp")


def test_a_short_name_means_the_plain_metric_and_never_the_audits():
    metrics = ["audit/auc", "f1", "validation/f1", "fairness/gei", "validation/fairness/gei"]
    for name, meant in {"auc": "roc_auc", "gei": "fairness/gei", **{m: m for m in metrics}}.items():
        assert metric_named(name, [*metrics, "roc_auc"]) == meant
    with pytest.raises(fl_dp.FlDpError, match="no metric 'auc'"):
        metric_named("auc", metrics)


@pytest.mark.slow
def test_the_cost_of_privacy_is_paired_by_seed_and_names_what_else_differs(
    small, unrendered, capsys
):
    line = *small, "epsilon=0.1,3", "seed=range(3)", "mechanism=output_paper"
    runs = fl_dp.sweep(*line, n_jobs=1)
    page, (tight, loose) = report(), runs.groupby("epsilon")["roc_auc"].mean()
    assert "add baselines=true" in page and "Which method" not in page
    assert f"is {tight:.3f} with ε = 0.1, against {loose:.3f} with ε = 3, a " in page
    assert pd.read_csv("out/cost_of_privacy.csv")["roc_auc"].item() == pytest.approx(tight - loose)
    runs = fl_dp.sweep(*line, "baselines=true", n_jobs=1)
    page, printed = report(), capsys.readouterr().out

    def aucs(epsilon):
        same = runs.query("epsilon == @epsilon and nodes == 3 and algorithm == 'fedavg'")
        return same.sort_values("seed")["roc_auc"].to_numpy()

    row = (
        pd.read_csv("out/cost_of_privacy.csv").query("nodes == 3 and algorithm == 'fedavg'").iloc[0]
    )
    low, high = stats.ttest_rel(aucs(0.1), aucs(np.inf)).confidence_interval()
    assert row["roc_auc"] == pytest.approx((low + high) / 2)
    assert low - 0.15 < row["roc_auc low"] < low and high < row["roc_auc high"] < high + 0.15
    assert row["settings of the model compared with"] == "calibration=auto l2=0"
    assert (
        page.index("<strong>Accuracy: ") < page.index("table-study")
        and "baselines=true" not in page
    )
    assert f"{aucs(3).mean():.3f}±{stats.sem(aucs(3)) * stats.t.ppf(0.975, 2):.3f}" in printed
    assert "too small to judge: F (" in page and "too few held-out rows to judge: F (" in printed
    assert pd.read_csv("out/results.csv")["fairness/equalized_odds_difference if fair"].max() > 0.05
    guessing = f"an accuracy of {np.mean(people()['hired'] == 'no'):.2f}"
    assert guessing in page and guessing in printed


@pytest.mark.slow
def test_a_model_that_predicts_few_positives_is_flagged_and_never_chosen(small, capsys):
    people(2000).to_csv("people.csv", index=False)
    weights = {"training.class_weights": [[1, 1], [7, 1]]}
    runs = fl_dp.sweep(*small, "mechanism=none", "training.lr=0.125", *FIXED, weights, n_jobs=1)
    assert 0 < runs["recall"][1] < 0.1 < runs["recall"][0]
    assert capsys.readouterr().out.count("predicts few positives") == 1
    fair, idle = Study.load(Store.at(None)).cells
    assert idle.flags == ["predicts few positives", "risks too low"]
    assert best_within([fair, idle], [], "precision") == [fair]


@pytest.mark.slow
def test_a_report_needs_no_artifacts(small, unrendered):
    fl_dp.run(*small)
    shutil.rmtree("mlartifacts")
    page = report()
    assert "1 of 1 run finished" in page and "1 setting without predictions" in page


@pytest.mark.slow
def test_single_runs_get_intervals_over_their_rows_and_their_difference_is_paired(
    small, unrendered
):
    people(5000).to_csv("people.csv", index=False)
    runs = sweep(*small, "epsilon=30,inf")
    private, plain = (
        pd.read_parquet(Path("mlartifacts", run_id, "artifacts", "predictions.parquet"))
        .eval("label == prediction")
        .astype(int)
        for run_id in runs["run_id"]
    )
    assert "With one seed, these intervals leave out the chance in training" in report()
    ends = ["accuracy low", "accuracy high"]
    wilson = stats.binomtest(private.sum(), len(private)).proportion_ci(method="wilson")
    assert pd.read_csv("out/results.csv")[ends].iloc[0].tolist() == pytest.approx(wilson, abs=0.003)
    paired = stats.ttest_rel(private, plain).confidence_interval()
    assert paired.high - paired.low < (wilson.high - wilson.low) / 2
    cost = pd.read_csv("out/cost_of_privacy.csv")[ends].iloc[0].tolist()
    assert cost == pytest.approx(paired, abs=0.002)


@pytest.mark.slow
def test_a_setting_that_misses_a_limit_by_chance_is_listed_apart(small, unrendered):
    gap = fl_dp.run(*small)[UNFAIR].item()
    report(f"equalized_odds_difference<={gap / 2}")
    assert pd.read_csv("out/best.csv").empty and len(pd.read_csv("out/not_ruled_out.csv")) == 1
    for limit in (f"equalized_odds_difference<={gap * 2}", "accuracy<=0.1", "epsilon<=9"):
        report(limit)
        assert not Path("out/not_ruled_out.csv").exists()


@pytest.mark.slow
def test_the_results_name_defaults_and_derived_settings_that_differ(small, unrendered):
    people(3000).to_csv("people.csv", index=False)
    runs = sweep(*small, "epsilon=0.05,100")
    fl_dp.run(*small, "mechanism=output_paper")
    report()
    lr, clip_norm = runs.iloc[0][["training/lr", "training/clip_norm"]]
    strict, _, output = pd.read_csv("out/results.csv")["other settings"]
    assert set(strict.split()) == {
        f"lr={lr:.3g}",
        f"clip_norm={clip_norm:.3g}",
        "l2=0",
        "calibration=auto",
    }
    assert "l2=0.0001" in output


def test_one_very_long_bar_does_not_flatten_a_panel():
    def top(longest):
        points = {x: Estimate(1.0 + x / 10, 0.8, 1.5, 5) for x in range(5)}
        line = Line("", points | {5: Estimate(1.0, 0.0, longest, 5)}, 0)
        return grid([[Panel("x", "y", [line])]]).axes[0].get_ylim()[1]

    assert top(2.5) > 2.5 > top(27.0) > 1.5


def test_a_line_without_a_name_gets_no_place_in_the_legend():
    def panel(label):
        return Panel("x", "y", [Line(label, {1: estimate([0.5])}, 0)])

    (legend,) = grid([[panel(""), panel("by loss")]]).subfigs[0].legends
    assert [text.get_text() for text in legend.get_texts()] == ["by loss"]


@pytest.mark.slow
def test_the_cost_of_privacy_is_that_of_a_release(unrendered):
    study = {"dataset.target": "event", "nodes": 2, "rounds": 2, "epsilon": [2, "inf"]}
    runs = fl_dp.sweep(
        study, baselines=[{"algorithm": "local", "mechanism": "none"}], data=clinic(4000), n_jobs=1
    )
    private = runs.query("epsilon == 2").iloc[0]
    plain = runs.query("epsilon > 2 and algorithm != 'local'").iloc[0]
    tables = fl_dp.report(figures="frontier").tables
    assert private["release/roc_auc"] != private["roc_auc"]
    cost = tables["cost_of_privacy"]["roc_auc"].item()
    assert cost == pytest.approx(private["release/roc_auc"] - plain["roc_auc"])
    assert len(tables["runs"]) == len(fl_dp.load_results()) == 3 and "joining" in tables
    assert fl_dp.load_results()["release/roc_auc"].max() == private["release/roc_auc"]
