"""What a report says first, and what it refuses to hide or to overwrite."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fl_dp
from fl_dp.tracking.experiment import REPORTS
from fl_dp.tracking.store import Store
from tests.stored import artifact

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unrendered")]


def first_section(report):
    return report.page.read_text().partition("What was found</h2>")[2].partition("<h2")[0]


def words(markup):
    return html.unescape(re.sub(r"<[^>]+>", "", markup))


def patients(rows, offsets):
    """Write a table whose log-odds of death are x plus an offset for each site."""
    generator = np.random.default_rng(7)
    table = pd.DataFrame({"x": generator.uniform(-1.7, 1.7, rows).round(2)})
    table["site"] = generator.choice(list(offsets), rows)
    table["sex"] = generator.choice(["F", "M"], rows)
    risks = expit(table["x"] + table["site"].map(offsets))
    table.assign(hired=1 * (generator.random(rows) < risks)).to_csv("people.csv", index=False)


def test_the_first_screen_has_the_study_one_figure_and_a_row_for_each_epsilon(small):
    runs = fl_dp.sweep(*small, "partition=dirichlet", "epsilon=1,3,inf", "seed=0,1", n_jobs=1)
    report = fl_dp.report(figures="overview,frontier")
    first = first_section(report)
    assert (
        words(first)
        .strip()
        .startswith(
            "3 simulated clients (Dirichlet α = 1) trained a logistic regression on people.csv to "
            "predict hired, by FedAvg in 3 rounds, with DP at ε = 1 and 3, and without DP."
        )
    )
    assert {"DP", "ε", "Dirichlet α", "AUC"} <= set(re.findall("<dfn>(.*?):", first))
    assert first.count("<img") == first.count("<table") == 1 and "figure-overview" in first
    assert re.findall(r"<strong>(\w+): ", first) == ["Accuracy", "Calibration", "Fairness"]
    means = runs.groupby("epsilon")["roc_auc"].mean()
    rows = [re.findall(r"<td.*?>([^<]*)", row)[:2] for row in re.findall("<tr><td.*", first)]
    assert rows == [[e, f"{m:.3f} "] for e, m in zip(["1", "3", "no DP"], means, strict=True)]

    tidy = pd.read_csv(report.page.with_name("estimates.csv")).query("metric == 'roc_auc'")
    assert tidy["estimate"].tolist() == pytest.approx(means.tolist())
    changes = (means.iloc[:2] - means.iloc[2]).tolist()
    assert tidy["change"].dropna().tolist() == pytest.approx(changes)
    (line,) = (line for line in report.figures["overview"].axes[0].lines if line.get_ls() == "-")
    assert line.get_ydata() == pytest.approx(changes)


def test_the_first_figure_measures_every_change_from_the_same_budget(small):
    fl_dp.sweep(*small, "algorithm=fedavgm", "epsilon=1,3,10,30", n_jobs=1)
    fl_dp.sweep(*small, "algorithm=fedprox", "epsilon=1,3", n_jobs=1)

    def drawn():
        figure = fl_dp.report(figures="overview").figures["overview"]
        return [text.get_text() for text in figure.subfigs[0].legends[0].get_texts()]

    assert drawn() == ["FedAvgM", "ε = 30"]
    fl_dp.sweep(*small, "epsilon=1,inf", n_jobs=1)
    assert drawn() == ["FedAvg", "no DP"]


def test_any_mechanism_is_compared_with_itself_at_an_infinite_budget(small):
    runs = fl_dp.sweep(*small, "mechanism=output", "epsilon=1,inf", n_jobs=1)
    costs = fl_dp.report(figures="overview").tables["cost_of_privacy"]
    private, plain = runs.sort_values("epsilon")["roc_auc"]
    assert costs["roc_auc"].tolist() == pytest.approx([private - plain])


def test_a_name_leaves_out_the_settings_that_its_table_implies(small):
    fl_dp.sweep(*small, "epsilon=1,inf", n_jobs=1)
    Path("others.csv").write_text(Path("people.csv").read_text().rsplit("\n", 9)[0])
    fl_dp.sweep(*small, "epsilon=1,inf", "dataset.path=others.csv", "nodes=2", n_jobs=1)
    first = words(first_section(fl_dp.report(figures="overview")))
    assert "Held-out results (others.csv)" in first


def test_what_one_search_tunes_does_not_part_other_runs_from_their_baseline(small):
    fl_dp.sweep(*small, "mechanism=output", "training.l2=0.01", "epsilon=1,3", n_jobs=1)
    fl_dp.run(*small, "mechanism=none")
    for nodes, key in ((2, "l2"), (4, "lr")):
        search = f"nodes={nodes}", "tune=grid", f"tune.space.training.{key}=[0.01,0.1]"
        fl_dp.sweep(*small, "mechanism=none", *search, n_jobs=1)
    first = words(first_section(fl_dp.report(figures="overview")))
    assert "no run without DP" not in first and "without DP)" in first


def test_a_good_model_of_rare_events_is_chosen_though_no_risk_reaches_one_half(small, capsys):
    patients(4000, {"a": -2.8})
    runs = fl_dp.sweep(*small, "dataset.features=[x]", "epsilon=10,30", "rounds=10", n_jobs=1)
    assert set(runs["classes_predicted"]) == {1}
    report = fl_dp.report(figures="frontier")
    assert len(report.tables["best"]) == 2 and len(report.tables["frontier"]) > 0
    assert set(report.tables["best"]["note"]) == {"no risk reaches the threshold"}
    assert "predicts one class" not in report.page.read_text() + capsys.readouterr().out
    by_f1 = fl_dp.report(best="f1", figures="frontier")
    assert by_f1.tables["best"].empty and "these limits" not in by_f1.page.read_text()


def test_risks_that_the_terminal_calls_too_low_are_called_so_on_the_first_screen(small, capsys):
    patients(3000, {"a": 0})
    fl_dp.sweep(*small, "epsilon=30,inf", {"training.class_weights": [[5, 1]]}, n_jobs=1)
    assert "risks too low" in capsys.readouterr().out
    first = first_section(fl_dp.report(figures="frontier"))
    assert "Risks are too low with ε = 30 and without DP." in first


def test_a_site_whose_outcomes_differ_from_its_predictions_is_named(small):
    patients(9000, {"Gdansk": 0, **dict.fromkeys("abcde", -1)})
    with Path("people.csv").open("a") as file:
        file.write("0,lone,F,0\n")  # a site that has no held-out row
    by_site = "partition=column", "partition.column=site", "dataset.features=[x]"
    runs = fl_dp.sweep(*small, *by_site, "epsilon=inf", "algorithm=fedavg,local", n_jobs=1)
    report = fl_dp.report(figures="sites")
    rows = pd.read_parquet(artifact(runs["run_id"][0], "predictions.parquet"))
    means = rows.groupby("client")[["score", "label"]].mean()
    table = report.tables["sites"].set_index("site").loc[means.index]
    np.testing.assert_allclose(table[["predicted", "observed"]], means, rtol=1e-5)
    assert table["verdict"]["Gdansk"] == "too low"
    predicted, observed = means.loc["Gdansk"]
    assert f"Gdansk is predicted {predicted:.0%} and has {observed:.0%}" in first_section(report)
    page = words(report.page.read_text())
    assert len(means) == 6 and "7 clients" in page and "judge 6 of the 7 sites" in page
    assert "6 of 7" in page and "6 of 6" not in page


def test_a_report_of_an_mlp_says_how_to_see_what_each_column_does(small):
    fl_dp.run(*small, "model=mlp")
    assert "with model=additive" in fl_dp.report(figures="frontier").page.read_text()


def test_a_filtered_report_says_so_and_leaves_the_full_one_in_mlflow(small):
    fl_dp.sweep(*small, "epsilon=3,inf", n_jobs=1)
    full = fl_dp.report(figures="frontier").page.read_text()
    filtered = fl_dp.report(figures="frontier", rows="epsilon=inf")
    assert "filtered. It has only the runs with epsilon=inf" in words(first_section(filtered))
    (kept,) = Store.at(None, REPORTS).runs()
    assert artifact(kept.id, "index.html").read_text() == full and "filtered" not in full


@pytest.mark.parametrize("name", ["index.html", "results.csv"])
def test_a_report_overwrites_no_file_that_is_not_its_own(small, name):
    fl_dp.run(*small)
    Path("site").mkdir()
    Path("site", name).write_text("<code>runs.csv</code>")
    with pytest.raises(fl_dp.FlDpError, match=f"would overwrite site/{name}"):
        fl_dp.report(figures="frontier", out="site")
    assert [file.read_text() for file in Path("site").iterdir()] == ["<code>runs.csv</code>"]
