"""Regression and survival, from a table to an export, against scikit-learn and scikit-survival."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression, LogisticRegression
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import brier_score, concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv
from torch import nn

import fl_dp
from fl_dp.evaluation.times import C_INDEX, TimedRows
from fl_dp.tracking.store import Store
from tests import figures

QUANTITY = {"dataset.target": "pressure", "dataset.drop": ("days", "died")}
TIME = {"dataset.target": "days", "dataset.event": "died", "dataset.drop": "pressure"}
TIME |= {"dataset.horizons": (30, 200)}
TASKS = pytest.mark.parametrize("task", [QUANTITY, TIME], ids=["regression", "survival"])


def cohort(rows=1500):
    """Synthetic patients. Their hazard falls over time, and follow-up ends at random."""
    generator = np.random.default_rng(0)
    age, dose = generator.integers(40, 90, rows), generator.uniform(0, 2, rows).round(2)
    sex = generator.choice(["F", "M"], rows)
    time = 600 * (generator.exponential(size=rows) / np.exp((age - 65) / 15 - dose + 1)) ** 1.5
    end = generator.uniform(20, 700, rows)
    pressure = 100 + 0.8 * age - 9 * dose + generator.normal(0, 4 + 6 * (sex == "M"))
    columns = {"age": age, "dose": dose, "sex": sex, "pressure": pressure.round(1)}
    return pd.DataFrame(
        columns | {"days": np.minimum(time, end).round(3), "died": 1 * (time < end)}
    )


@pytest.fixture
def table(small):
    cohort().to_csv("cohort.csv", index=False)
    settings = {"dataset": "table", "dataset.path": "cohort.csv", "dataset.protected": "sex"}
    return settings | {"model": "logistic", "nodes": 3, "rounds": 10, "device": "cpu"}


def run(*settings, **more):
    return fl_dp.run(*settings, **more).iloc[0]


def timed(time, event, horizon, **more):
    return TimedRows({"time": time, "label": 1 * event, **more}, True, horizons=(horizon,))


def predictions_of(result):
    with Store.at(None).artifact(result["run_id"], "predictions.parquet") as file:
        return pd.read_parquet(file)


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.integers(0, 5)), min_size=3))
def test_the_concordance_treats_ties_as_scikit_survival_does(rows):
    time, event, risks = map(np.array, zip(*rows, strict=True))
    assume(event.any() and time[event].min() < time.max())
    expected = concordance_index_censored(event, time, 1.0 * risks)[0]
    assert C_INDEX.value(timed(time, event, 9, score=risks)) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=2), st.integers(1, 9))
def test_weights_against_censoring_give_the_kaplan_meier_risk_even_with_ties(rows, horizon):
    time, event = map(np.array, zip(*rows, strict=True))
    assume(time.min() <= horizon <= time.max() and event.any())
    rows = timed(time, event, horizon)
    had, weights = rows.outcomes, rows.outcome_weights
    times, surviving = kaplan_meier_estimator(event, time)
    assert np.mean(weights * had) == pytest.approx(1 - surviving[times <= horizon][-1])


def test_a_quantity_is_seen_to_be_one_and_scored_in_its_own_units(table, capsys):
    result, rows = run(table, QUANTITY, epsilon=np.inf), cohort()
    assert "so this is a regression" in "".join(capsys.readouterr())
    assert (result["dataset.task"], result["engine"]) == ("regression", "lanes")
    held_out = rows.iloc[predictions_of(result)["row"]]
    truth, said = held_out["pressure"], fl_dp.load_model(result).predict(held_out)
    men = held_out["sex"] == "M"
    expected = {
        "mse": sk.mean_squared_error(truth, said),
        "mae": sk.mean_absolute_error(truth, said),
        "r2": sk.r2_score(truth, said),
        "fairness/mae/M": sk.mean_absolute_error(truth[men], said[men]),
        "fairness/mse/F": sk.mean_squared_error(truth[~men], said[~men]),
        "calibration/mean_error/M": np.mean(said[men] - truth[men]),
        "calibration/slope": np.polyfit(said, truth, 1)[0],
    }
    assert result[list(expected)].to_dict() == pytest.approx(expected, abs=1e-3)
    best = LinearRegression().fit(rows[["age", "dose"]], rows["pressure"])
    assert abs(said - best.predict(held_out[["age", "dose"]])).mean() < 0.7


def test_risks_over_time_are_scored_as_scikit_survival_scores_them(table):
    result, rows = run(table, TIME, epsilon=np.inf), cohort()
    held_out, model = rows.iloc[predictions_of(result)["row"]], fl_dp.load_model(result)
    assert "died" not in model.columns and result["engine"] == "lanes"
    event, time = held_out["died"] == 1, held_out["days"]
    risks, outcome = model.predict_risk(held_out), Surv.from_arrays(event, time)
    np.testing.assert_allclose(model.predict(held_out), risks[200])
    briers = brier_score(outcome, outcome, 1 - risks[[30, 200]], [30, 200])[1]
    times, surviving = kaplan_meier_estimator(event, time)
    followed = timed(time.to_numpy(), event.to_numpy(), 200)
    had, weights = followed.outcomes, followed.outcome_weights
    odds = np.log(risks[[200]].to_numpy() / (1 - risks[[200]].to_numpy()))
    expected = {
        "c_index": concordance_index_censored(event, time, risks[200])[0],
        "brier/at_30": briers[0],
        "brier": briers[1],
        "calibration/mean_error/at_30": risks[30].mean() - 1 + surviving[times <= 30][-1],
        "calibration/slope": LogisticRegression(C=1e9, tol=1e-8)
        .fit(odds, had, weights)
        .coef_[0, 0],
    }
    assert result[list(expected)].to_dict() == pytest.approx(expected, abs=1e-3)
    inputs = ["age", "dose"]
    cox = CoxPHSurvivalAnalysis().fit(
        rows[inputs], Surv.from_arrays(rows["died"] == 1, rows["days"])
    )
    assert result["c_index"] > cox.score(held_out[inputs], outcome) - 0.01
    by_cox = [1 - curve(200) for curve in cox.predict_survival_function(held_out[inputs])]
    assert abs(risks[200] - by_cox).mean() < 0.03


@pytest.mark.slow
@TASKS
def test_a_task_goes_from_a_tuned_sweep_with_baselines_to_a_report(table, task, capsys):
    tuning = {"tune": "grid", "tune.space.training.lr": (1e-5, 0.1), "rounds": 3}
    runs = fl_dp.sweep(table, task, tuning, epsilon=4, baselines=True, n_jobs=1)
    headline = "c_index" if task is TIME else "mse"
    assert len(runs) - 1 == "".join(capsys.readouterr()).count(f"with validation/{headline}") == 6
    assert task is TIME or set(runs["training.lr"][:-1]) == {0.1}
    report = fl_dp.report(runs, figures="calibration,convergence" + ",survival" * (task is TIME))
    assert figures.spoilt(report) == {}
    for metric in (headline, "calibration/mean_error", "calibration/mean_error/F"):
        assert (report.tables["results"][f"{metric} ±"] > 0).all()  # from the rows alone
    assert report.tables["cost_of_privacy"][headline].notna().all()
    assert ("survival" in report.figures) == (task is TIME) and "calibration" in report.figures


@pytest.mark.slow
@TASKS
@pytest.mark.parametrize("model", ["logistic", "own"])
def test_the_exported_script_predicts_as_the_stored_model(table, task, model):
    outputs = (
        1
        if task is QUANTITY
        else fl_dp.load_model(run(table, task)).predict_risk(cohort()).shape[1]
    )
    own = nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, outputs))
    result = run(table, task, {"model": own} if model == "own" else {}, rounds=2)
    fl_dp.export(result, "out", force=True)
    printed = subprocess.run([sys.executable, "out/score.py", "cohort.csv"], capture_output=True)
    scored, stored, rows = (
        pd.read_csv(io.BytesIO(printed.stdout)),
        fl_dp.load_model(result),
        cohort(),
    )
    said = scored["prediction" if task is QUANTITY else "risk by 200"]
    np.testing.assert_allclose(said, stored.predict(rows), rtol=1e-4)
    logged = predictions_of(result)
    np.testing.assert_allclose(said[logged["row"]], logged["prediction"], rtol=1e-4)
    if model == "logistic" and task is QUANTITY:
        effects = pd.read_csv("out/coefficients.csv").set_index(["column", "term"]).sort_index()
        older = stored.predict(rows[:1].assign(age=61)) - stored.predict(rows[:1].assign(age=60))
        assert effects["effect on pressure"]["age", "per unit"].item() == pytest.approx(
            older[0], abs=1e-4
        )


@pytest.mark.slow
@TASKS
def test_a_release_takes_the_targets_scale_from_the_private_schema(table, task):
    rows, settings = cohort(6000), {"epsilon": 8, "rounds": 2, "dataset.test_fraction": 0.5}
    rows.loc[:5, task["dataset.target"]] = 123456789
    rows.to_csv("cohort.csv", index=False)
    if task is QUANTITY:
        with pytest.raises(fl_dp.FlDpError, match=r"Set dataset.task=regression, or else"):
            fl_dp.export(None, "out", table, task, settings)
        settings["dataset.task"] = "regression"
    fl_dp.export(None, "out", table, task, settings)
    about = json.loads(Path("out/encoding.json").read_text())
    if task is QUANTITY:
        assert about["quantity"] == pytest.approx({"centre": 143, "scale": 15}, abs=3)
    else:
        assert about["times"]["horizons"] == [30, 200] and about["times"]["ends"][-1] < 1100
    assert "forced" not in Path("out/privacy.md").read_text()


@TASKS
@pytest.mark.parametrize(
    "setting",
    [
        *("model=svm", "decision=f1", "decision=odds", "constraint=parity", "algorithm=fairfed"),
        *("algorithm=reweigh", "mechanism=output", "mechanism=input", "audit=membership"),
        *("training.class_weights=[1,2]", "local_metrics=true", "dataset.favourable=1"),
    ],
)
def test_what_needs_classes_is_refused_before_training(table, task, setting):
    del table["model"]
    table |= {"dataset.task": "survival" if task is TIME else "regression"}
    with pytest.raises(fl_dp.FlDpError, match=rf"^{setting.partition('=')[0]}.*(class|no use)"):
        fl_dp.run("model=logistic", table, task, setting)
    assert not Store.at(None).runs_so_far()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"died": 2}, TIME, "Give the value that means the event as dataset.positive"),
        ({"days": -9}, TIME, "negative. If that marks a missing one, list it in dataset.missing"),
        ({}, TIME | {"dataset.event": None, "dataset.task": "survival"}, "needs the column"),
        ({}, TIME | {"dataset.horizons": (0, 9)}, "positive times"),
        ({}, QUANTITY | {"dataset.horizons": 9}, "it needs dataset.event"),
        (
            {},
            {"dataset.target": "sex", "dataset.protected": None, "dataset.task": "regression"},
            "not hold numbers",
        ),
    ],
)
def test_a_target_that_does_not_fit_its_task_is_refused_with_the_cause(
    table, change, settings, message
):
    rows = cohort()
    for column, value in change.items():
        rows.loc[3, column] = value
    rows.to_csv("cohort.csv", index=False)
    with pytest.raises(fl_dp.FlDpError, match=message):
        fl_dp.run(table, settings)


def test_events_and_times_as_people_write_them_give_the_same_model(table):
    rows, usual = cohort(), run(table, TIME, rounds=1)
    rows["died"] = rows["died"].map({0: 1, 1: 2})  # as R's survival package has it
    rows.loc[len(rows)] = rows.loc[0].to_dict() | {"days": np.nan}
    rows.to_csv("cohort.csv", index=False, sep=";", decimal=",")
    assert run(table, TIME, {"dataset.positive": 2}, rounds=1)["brier"] == usual["brier"]


def test_arrays_take_a_quantity_with_the_bounds_that_the_error_asks_for(small):
    inputs = np.random.default_rng(0).normal(size=(600, 4))
    settings = {"data": {"inputs": inputs, "labels": 3 * inputs[:, 0] + 1}, "model": "logistic"}
    with pytest.raises(fl_dp.FlDpError, match=r"labels: \[LOW, HIGH\]"):
        fl_dp.run(settings)
    result = run(settings, {"dataset.bounds.labels": (-10, 10)}, nodes=2, rounds=5)
    assert fl_dp.load_model(result).predict(np.eye(4)) == pytest.approx([4, 1, 1, 1], abs=0.4)


def test_numbered_classes_stay_classes_and_a_score_out_of_70_does_not(table):
    generator, rows = np.random.default_rng(0), cohort()[["age", "dose"]]
    rows["kind"] = generator.integers(1, 31, len(rows))
    rows["marks"] = np.append(np.arange(1, 71), generator.binomial(70, 0.4, len(rows) - 70))
    rows.to_csv("cohort.csv", index=False)
    table |= {"dataset.protected": None, "rounds": 1}
    assert "accuracy" in run(table, {"dataset.target": "kind"})
    assert "mse" in run(table, {"dataset.target": "marks"})


@pytest.mark.slow
def test_a_protected_number_makes_bands_which_thresholds_follow_into_an_export(table):
    table |= {"dataset.target": "died", "dataset.drop": "days", "dataset.protected": "age"}
    groups = [name for name in run(table, rounds=1).index if name.startswith("fairness/tpr/")]
    assert len(groups) == 4
    result = run(table, {"dataset.bands.age": (60, 75), "decision": "parity", "rounds": 2})
    stored, rows = predictions_of(result), cohort()
    names = ["under 60", "60 to under 75", "75 or over"]
    expected = pd.cut(rows["age"][stored["row"]], [0, 60, 75, 200], right=False, labels=names)
    assert list(stored["group"]) == list(expected)
    fl_dp.export(result, "out", force=True)
    command = [sys.executable, "out/score.py", "cohort.csv", "--seed=1"]
    printed = subprocess.run(command, capture_output=True)
    assert not printed.stderr
    said = pd.read_csv(io.BytesIO(printed.stdout), dtype=str)["prediction"]
    assert list(said) == list(fl_dp.load_model(result).predict(rows, seed=1))
    with pytest.raises(fl_dp.FlDpError, match=r"dataset.bands.age=\[CUT,"):
        fl_dp.run(table, seed=None)
