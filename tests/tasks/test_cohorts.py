"""Survival tables with competing events, late entry, dates, censoring flags and second times.

The cohorts have constant hazards, so each row's true risk is known in closed form.
"""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sksurv.nonparametric import cumulative_incidence_competing_risks

import fl_dp
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.quantities import read_quantity
from fl_dp.data.sources.table import Table
from fl_dp.network.settings import study_for_sites
from fl_dp.tracking.store import Store
from tests import figures

HORIZON = 300
DATED = {"entry": "since", "dates": "since"}
COMPETING = {"dataset.positive": 1}


def rates(rows):
    """The daily hazards of the event and of a competing one, which the dose moves apart."""
    return np.exp((rows["age"] - 65) / 20 - rows["dose"]) / 200, np.exp(rows["dose"] - 1) / 300


def true_risks(rows, competing, days=HORIZON):
    first, second = rates(rows)
    total = first + second if competing else first
    return first / total * (1 - np.exp(-total * days))


def cohort(competing=False, rows=3000):
    generator = np.random.default_rng(0)
    age, dose = generator.integers(40, 90, rows), generator.uniform(0, 2, rows).round(2)
    table = pd.DataFrame({"age": age, "dose": dose})
    times = [
        generator.uniform(50, 900, rows),
        *(generator.exponential(1 / r) for r in rates(table)),
    ]
    times = np.array(times if competing else times[:2])
    return table.assign(days=np.ceil(times.min(axis=0)), status=times.argmin(axis=0))


def with_late_entry(rows):
    """Only those who have had no event by their day of entry are in the table."""
    since = np.random.default_rng(1).integers(-40, 250, len(rows)).clip(min=0)
    return rows.assign(since=since)[since < rows["days"]]


def by_visit(rows):
    """Cut each follow-up into rows of about 150 days."""
    rows = rows.assign(patient=range(len(rows)), gap=np.arange(len(rows)) % 60 + 120)
    cut = rows.loc[rows.index.repeat(np.ceil(rows["days"] / rows["gap"]))]
    since = cut.groupby("patient").cumcount() * cut["gap"]
    days = np.minimum(since + cut["gap"], cut["days"])
    status = cut["status"] * (days == cut["days"])
    return cut.assign(since=since, days=days, status=status).drop(columns="gap")


def settings_for(rows):
    rows.to_csv("cohort.csv", index=False)
    table = {"path": "cohort.csv", "target": "days", "event": "status", "horizons": (60, HORIZON)}
    usual = {"model": "logistic", "nodes": 2, "rounds": 6, "epsilon": np.inf, "device": "cpu"}
    return {"dataset": "table", **{f"dataset.{k}": value for k, value in table.items()}, **usual}


def run(rows, *settings, **more):
    return fl_dp.run(settings_for(rows), *settings, **more).iloc[0]


def load(rows, positive=None, date_order=None, **schema):
    source = Table(frame=rows, target="days", positive=positive, date_order=date_order)
    return source.load(Schema(**{"event": "status"} | schema), read_target=read_quantity)


def error_of(result, competing):
    """The mean distance of the model's risks from the true ones, over the whole population."""
    rows = cohort().assign(sex="F")
    return abs(fl_dp.load_model(result).predict(rows) - true_risks(rows, competing)).mean()


def test_competing_events_give_the_cumulative_incidence(small, capsys):
    rows = cohort(competing=True)
    result = run(rows, COMPETING)
    assert "status also holds 2, taken as competing events" in "".join(capsys.readouterr())
    assert error_of(result, competing=True) < 0.02
    with Store.at(None).artifact(result["run_id"], "predictions.parquet") as file:
        held_out = rows.iloc[pd.read_parquet(file)["row"]]
    times, incidence = cumulative_incidence_competing_risks(held_out["status"], held_out["days"])
    error = fl_dp.load_model(result).predict(held_out).mean() - incidence[1][times <= HORIZON][-1]
    assert result["calibration/mean_error"] == pytest.approx(error, abs=1e-5)

    named = run(rows, COMPETING, {"dataset.competing": ("2",)})
    assert named["run_id"] == result["run_id"]  # so a job that took them as censoring is another
    censored = run(rows, COMPETING, {"dataset.competing": ()})
    assert error_of(censored, competing=False) < 0.05 and censored["engine"] == "lanes"


def test_recalibration_brings_private_risks_to_the_cumulative_incidence(small):
    rows = cohort(competing=True, rows=6000)
    settings = {"epsilon": 4, "privacy.clip_norm": 0.5, "dataset.competing": 2}
    errors = {
        calibration: error_of(run(rows, settings, calibration=calibration), competing=True)
        for calibration in ("none", "auto")
    }
    assert errors["auto"] < 0.03 < errors["none"]


@pytest.mark.parametrize("competing", [False, True])
@pytest.mark.parametrize("shape", [with_late_entry, by_visit])
def test_rows_that_enter_late_give_the_risks_from_time_zero(small, shape, competing):
    rows = shape(cohort(competing, rows=10_000))
    people = {"dataset.person": "patient"} if "patient" in rows else {}
    result = run(rows, COMPETING, people, {"dataset.entry": "since"})
    assert fl_dp.load_model(result).columns == ("age", "dose")
    assert error_of(result, competing) < 0.025
    assert abs(result["calibration/mean_error"]) < 0.05


@pytest.mark.parametrize("competing", [False, True])
def test_the_trees_ceiling_has_the_same_risks(small, competing):
    rows, trees = with_late_entry(cohort(competing, rows=10_000)), {"model": "trees", "nodes": 1}
    result = run(rows, COMPETING, {"dataset.entry": "since"}, trees, mechanism="none", rounds=1)
    assert error_of(result, competing) < 0.05


@pytest.mark.parametrize("setting", ["dataset.entry", "dataset.competing"])
def test_real_sites_refuse_what_their_kernel_cannot_train(small, setting):
    study = {"dataset.target": "days", "dataset.event": "status", "dataset.features": ("age",)}
    axes = {key: [value] for key, value in (study | {"epsilon": 1, setting: 2}).items()}
    with pytest.raises(fl_dp.FlDpError, match=f"^{setting}=2: real sites do not take this"):
        study_for_sites(axes)


def test_on_the_scale_of_age_risks_start_where_the_rows_do(small, capsys):
    rows = with_late_entry(cohort())
    rows[["since", "days"]] += 2000
    result = run(rows, {"dataset.entry": "since", "dataset.horizons": 2000 + HORIZON})
    assert "risks are for those who reach 2000 without" in "".join(capsys.readouterr())
    assert error_of(result, competing=False) < 0.03


@pytest.mark.slow
def test_a_study_goes_on_to_a_report_and_a_release_that_scores_as_the_stored_model(small):
    rows = with_late_entry(cohort(competing=True, rows=9000))
    rows["sex"] = np.where(np.arange(len(rows)) % 2, "F", "M")
    settings = {"dataset.entry": "since", "dataset.protected": "sex", "epsilon": 8, "rounds": 3}
    runs = fl_dp.sweep(settings_for(rows), COMPETING, settings, baselines=True, n_jobs=1)
    report = fl_dp.report(runs, figures="calibration,survival")
    assert figures.spoilt(report) == {} and "survival" in report.figures
    for metric in ("c_index", "brier", "calibration/mean_error/F"):
        assert (report.tables["results"][f"{metric} ±"] > 0).all()
    assert all(error_of(result, competing=True) < 0.06 for _, result in runs.iterrows())

    def scored(folder):
        command = [sys.executable, f"{folder}/score.py", "cohort.csv"]
        return pd.read_csv(io.BytesIO(subprocess.run(command, capture_output=True).stdout))

    result = runs.iloc[0]
    fl_dp.export(result, "forced", force=True)
    stored = fl_dp.load_model(result).predict_risk(rows)
    np.testing.assert_allclose(scored("forced").drop(columns="warning"), stored, atol=1e-5)
    assert "of the competing event from time 0" in Path("forced/coefficients.csv").read_text()
    fl_dp.export(result, "out")
    assert json.loads(Path("out/encoding.json").read_text())["times"]["competing"]
    assert abs(scored("out")["risk by 300"] - true_risks(rows, True).to_numpy()).mean() < 0.06


@pytest.mark.parametrize(
    ("codes", "settings", "labels"),
    [
        ([0, 1, 2, 3], {"competing": (2, 3)}, [0, 1, 2, 2]),
        ([0, 1, 2, 9], {"positive": 2, "competing": 1}, [0, 2, 1, 0]),
        (["alive", "relapse", "lost to follow-up"], {"positive": "relapse"}, [0, 1, 0]),
        ([0, 1, 2], {"positive": 0, "event": "CNSR"}, [1, 0, 0]),  # two reasons for censoring
    ],
)
def test_each_code_is_the_event_a_competing_one_or_censoring(codes, settings, labels):
    rows = cohort(rows=200).drop(columns="status")
    column = settings.get("event", "status")
    data = load(rows.assign(**{column: np.resize(codes, 200)}), **settings)
    expected = data.cells[column].map(dict(zip(codes, labels, strict=True)))
    assert list(data.train.labels) == list(expected) == list(data.train.values[:, 1])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (cohort(True).eval("status = status + 1"), {"positive": 2}, "'1', '3'. List those"),
        (cohort(True), {"competing": 3, "positive": 1}, "competing: there is no event '3'"),
        (cohort(True), {"competing": 1}, "that value means the event"),
        (cohort().rename(columns={"status": "CNSR"}), {"event": "cnsr"}, "dataset.positive=0"),
        (cohort().rename(columns={"status": "is_censored"}), {"event": 3}, "may mark censoring"),
        (by_visit(cohort()), {}, "dataset.entry=since, and name the column of people"),
        (by_visit(cohort()).sample(frac=1), {"person": "patient"}, r"dataset.entry=since\.$"),
        (with_late_entry(cohort()).rename(columns={"since": "tstart"}), {}, "entry=tstart. If"),
        (cohort().assign(since=100), {"entry": "since"}, "begin before 0 or after their days"),
        (cohort().assign(since="2020-01-01"), {"entry": "since"}, "both hold times, or both dates"),
        (cohort().assign(days="2020-01-01"), {}, "holds dates. Name the column .* dataset.entry"),
        (cohort().assign(days="03/04/2020", since=0), DATED, "date_order=dmy or"),
    ],
)
def test_a_table_that_would_be_misread_stops_a_study(rows, settings, message):
    with pytest.raises(fl_dp.FlDpError, match=message):
        load(rows.reset_index(drop=True), **settings)


def test_a_column_that_is_only_named_like_an_entry_can_be_kept():
    rows = cohort().assign(start=np.resize([0, 1], 3000))
    source = Table(frame=rows, target="days", features=("age", "start"))
    data = source.load(Schema(event="status"), read_target=read_quantity)
    assert "start" in data.encoding.columns


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%m/%d/%Y", None])
def test_dates_give_the_days_between(form):
    rows = cohort(rows=500)
    rows.loc[0, "days"] = 0
    first = pd.Timestamp("2019-12-01") + pd.to_timedelta(pd.Series(range(500)), "D")
    dates = {"since": first, "days": first + pd.to_timedelta(rows["days"], "D")}
    if form:
        dates = {name: column.dt.strftime(form) for name, column in dates.items()}
    data, plain = load(rows.assign(**dates), **DATED, date_order="mdy"), load(rows)
    for dated, split in ((data.train, plain.train), (data.test, plain.test)):
        np.testing.assert_array_equal(dated.values, split.values)
        np.testing.assert_array_equal(dated.features, split.features)


def test_a_study_sees_that_entries_are_dates_and_a_release_must_be_told(small):
    rows, entry = cohort(rows=500), {"dataset.entry": "since"}
    ends = pd.Timestamp("2020-02-01") + pd.to_timedelta(rows["days"], "D")
    dated = rows.assign(since="2020-02-01", days=ends)
    assert run(dated, entry)["brier"] == run(rows)["brier"]
    with pytest.raises(fl_dp.FlDpError, match=r"list it in dataset\.dates"):
        run(dated, entry, seed=None, epsilon=1)


def test_one_row_of_each_persons_series_is_not_trained_on_unawares(small, capsys):
    rows = by_visit(cohort(rows=300))
    settings = {"dataset.entry": "since", "dataset.person": "patient", "epsilon": 8, "rounds": 1}
    with pytest.raises(fl_dp.FlDpError, match="risks come out too high"):
        run(rows, settings)
    with pytest.raises(fl_dp.FlDpError, match="If each person has one row"):
        run(rows, settings, seed=None)
    for unit in ("row", "person"):
        run(rows, settings, {"privacy.unit": unit})
        assert ("risks come out too high" in "".join(capsys.readouterr())) == (unit == "person")


def test_in_a_release_no_row_stops_it_or_adds_a_competing_hazard(small, capsys):
    rows = with_late_entry(cohort(rows=6000)).astype({"since": object}).reset_index(drop=True)
    rows.loc[:3, "since"] = [-1, 10**6, "03/04/2020", "2020-01-01"]
    rows.loc[4, "status"] = 2
    result = run(rows, COMPETING, {"dataset.entry": "since"}, seed=None, epsilon=8, rounds=1)
    printed = "".join(capsys.readouterr())
    assert "in dataset.competing; taken as censoring" in printed and "begin before 0" in printed
    assert pd.isna(result.get("dataset.competing")) and np.isfinite(result["brier"])


@pytest.mark.parametrize(
    ("column", "is_named"),
    [
        (lambda rows, noise: rows["days"] * (1 - noise / 5), True),  # the last visit
        (lambda rows, noise: rows["days"] / 30.44 * np.where(noise < 0.5, noise**4, 1), True),
        (lambda rows, noise: np.where(rows["status"], 2020 + rows["days"] / 365, noise), True),
        (lambda rows, noise: np.log(rates(rows)[0]), False),  # the best honest predictor
    ],
)
def test_a_second_follow_up_time_is_named(small, capsys, column, is_named):
    rows = cohort(rows=800)
    run(rows.assign(other=column(rows, np.random.default_rng(1).random(800))), rounds=1)
    assert ("gives the time away: other." in "".join(capsys.readouterr())) == is_named
