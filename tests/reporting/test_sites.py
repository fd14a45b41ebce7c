import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import CensoredData, ecdf, false_discovery_control, norm
from sklearn.metrics import brier_score_loss, mean_absolute_error, roc_auc_score

import fl_dp
from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.pooling import pooled
from fl_dp.evaluation.ranking import ROC_AUC
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.sites import by_site
from fl_dp.reporting.runs.sites import clear_changes, site_estimate
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from tests import figures

BY_SITE = "partition=column", "partition.column=site"


def predictions(rows=600):
    generator = np.random.default_rng(0)
    score = generator.random(rows).round(1).clip(0.05, 0.95)
    label = 1 * (generator.random(rows) < score)
    table = {"label": label, "score": score, "prediction": 1 * (score > 0.5)}
    return pd.DataFrame(table).assign(
        client=generator.choice(list("abc"), rows, p=[0.7, 0.28, 0.02])
    )


def by_client(task, table):
    columns = {name: values.to_numpy() for name, values in table.items()}
    return by_site(task.predicted_rows(columns, True), "client", task.metrics)


def test_each_sites_metrics_are_scikit_learns():
    table = predictions()
    found = by_client(Classification(), table)
    quantities = table.assign(target=3 * table["label"])
    errors = by_client(Regression(), quantities)
    for site, rows in table.groupby("client"):
        assert found["roc_auc"][site] == pytest.approx(roc_auc_score(rows["label"], rows["score"]))
        assert found["brier"][site] == pytest.approx(brier_score_loss(rows["label"], rows["score"]))
        assert errors["mae"][site] == pytest.approx(
            mean_absolute_error(3 * rows["label"], rows["score"])
        )
    assert found["judged"].to_dict() == {"a": True, "b": True, "c": False}


def test_each_sites_concordance_counts_its_own_pairs():
    table = predictions().assign(
        time=lambda t: np.random.default_rng(1).exponential(1 / t["score"])
    )
    found = by_client(Survival((1.0,)), table)
    for site, rows in table.groupby("client"):
        time, score, event = rows[["time", "score", "label"]].to_numpy().T
        first = (time[:, None] < time) & (event[:, None] == 1)
        right = (np.sign(score[:, None] - score)[first] + 1) / 2
        assert found["c_index"][site] == pytest.approx(right.mean())
        curve = ecdf(CensoredData.right_censored(time, event == 0)).cdf
        assert found["observed"][site] == pytest.approx(curve.evaluate(1.0))


def test_a_paired_interval_covers_a_true_difference_of_nothing():
    generator, covered = np.random.default_rng(0), []
    for _ in range(400):
        signal = generator.normal(size=100)
        events = generator.random(100) < expit(signal - 1)
        scores = signal + generator.normal(size=(2, 100))
        models = [PredictedRows({"label": 1 * events, "score": score}, True) for score in scores]
        one, other = models
        values = np.array([ROC_AUC.value(one) - ROC_AUC.value(other)])
        change = site_estimate(values, ROC_AUC.influence(one) - ROC_AUC.influence(other))
        covered.append(change.low <= 0 <= change.high)
    assert 0.92 <= np.mean(covered) <= 0.98


def changes(z_scores):
    half = norm.ppf(0.975)
    return [Estimate(z, z - half, z + half, 1) for z in z_scores]


def test_among_many_sites_chance_alone_seldom_makes_a_verdict():
    draws = np.random.default_rng(0).normal(size=(200, 40))
    assert np.mean([any(clear_changes(changes(z_scores))) for z_scores in draws]) < 0.09


def test_the_clear_changes_are_those_of_scipys_benjamini_and_hochberg():
    for z_scores in np.random.default_rng(1).normal(0, 2, (100, 12)):
        expected = false_discovery_control(2 * norm.sf(abs(z_scores))) <= 0.05
        assert clear_changes(changes(z_scores)) == expected.tolist()


def test_the_pooled_interval_covers_the_mean_and_its_range_a_new_site():
    generator, covered = np.random.default_rng(0), []
    for _ in range(1000):
        errors = generator.uniform(0.2, 1.5, 15)
        mean, new = pooled(3 + generator.normal(0, np.hypot(1, errors)), errors)
        covered.append([mean.low < 3 < mean.high, new.low < generator.normal(3) < new.high])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.94], abs=0.03)


@pytest.fixture
def consortium(small):
    """Synthetic sites: a large one, one that is too small to learn alone, a tiny one, and one at
    which the outcome runs the other way."""
    generator = np.random.default_rng(0)
    site = np.repeat(["large", "small", "contrary", "tiny"], [3000, 70, 400, 6])
    inputs = generator.normal(size=(len(site), 40)).round(2)
    odds = inputs.sum(axis=1) * np.where(site == "contrary", -1, 1)
    table = pd.DataFrame(inputs).add_prefix("x").assign(site=site, hired=1 * (odds > 0))
    table.to_csv("people.csv", index=False)
    return *small, *BY_SITE, "dataset.protected=null", "rounds=5"


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_the_report_says_who_gains_and_who_loses(consortium):
    runs = fl_dp.sweep(*consortium, "epsilon=5,50", "baselines=true", "dataset.folds=3", n_jobs=1)
    report = fl_dp.report(runs, figures="joining")
    table = report.tables["joining"].query("epsilon == 5").set_index("site")
    told = table["roc_auc verdict"]
    assert [told[site] for site in ("small", "contrary", "tiny")] == [
        "gains",
        "loses",
        "not judged",
    ]
    assert table["brier verdict"]["contrary"] == "loses"  # of which lower is better
    alone = runs.query("algorithm == 'local' and mechanism == 'none'").iloc[0]
    assert table["roc_auc alone"]["contrary"] == pytest.approx(alone["clients/roc_auc/contrary"])
    assert "Is a site better off joining at ε = 5 than" in report.page.read_text()
    assert figures.faults(report.figures["joining"]) == []
    labels = [text.get_text() for text in report.figures["joining"].axes[0].get_yticklabels()]
    assert labels == ["large (3,000)", "contrary (400)", "small (70)"]


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_the_report_shows_each_site_that_was_left_out(consortium):
    run = fl_dp.run(*consortium, "dataset.folds=clients", "epsilon=50")
    table = fl_dp.report(run, figures="new_sites").tables["new_sites"].set_index("site")
    assert table["roc_auc"]["small"] > 0.9 and table["roc_auc"]["contrary"] < 0.1
    assert table["note"]["tiny"] == "not judged"
    lows = table["calibration/mean_error low"]
    assert lows["(a new site)"] < lows["(pooled)"] < table["calibration/mean_error"].max()
