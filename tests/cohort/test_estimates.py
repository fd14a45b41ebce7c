import dp_accounting
import numpy as np
import pandas as pd
import pytest

from benchmarks.describe import STUDY, against, cohort_of, exact_curves, exact_table
from fl_dp.cohort.layout import ALL, MISSING, OTHER, Layout
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.runner.description import simulate
from fl_dp.runner.estimating import schema_estimator
from tests.cohort.cohorts import DECLARED, groups_of, patients

NEARLY_EXACT = {"epsilon": 1e5, "nodes": 2}
AT_CLINICS = {
    "partition": "column",
    "partition.column": "clinic",
    "dataset.categories": DECLARED["dataset.categories"] | {"clinic": [*"abcd"]},
}


def described(table, changes, by="exposure", seed=0):
    return simulate(cohort_of(DECLARED | changes | {"data": table}), by, seed)[1]


def require_exact(made, groups):
    lines = against(made.table, exact_table(made, groups))
    assert len(lines) == len(made.table)
    errors = lines.groupby("statistic")["error"].max()
    assert errors["count"] < 0.3 and errors["share"] < 1e-3
    assert errors["mean"] < 0.1 and errors["sd"] < 0.1
    quartiles = lines[lines["statistic"].isin(["q1", "median", "q3"])]
    bins = quartiles["column"].map(lambda name: np.ptp(made.bounds[name]) / 64)
    assert quartiles["covers"].all() and (quartiles["error"] < bins).all()


@pytest.mark.parametrize(
    ("kind", "changes", "statistics"),
    [
        ({}, {}, {"survival"}),
        ({"late": True}, {"dataset.entry": "start"}, {"survival"}),
        (
            {"competing": True},
            {"dataset.competing": "competing event"},
            {"incidence", "competing_incidence"},
        ),
    ],
)
def test_with_next_to_no_noise_it_gives_the_exact_table_and_curves(kind, changes, statistics):
    table = patients(4000, **kind)
    made, groups = described(table, NEARLY_EXACT | changes), groups_of(table)
    require_exact(made, groups)
    points = against(made.curves, exact_curves(made, groups, "end", changes.get("dataset.entry")))
    errors = points.groupby("statistic")["error"].max()
    assert len(points) == len(made.curves) and set(errors.index) == {"at_risk", *statistics}
    assert errors["at_risk"] < 0.3 and errors.drop("at_risk").max() < 0.002
    assert made.ticks == [0, 40, 80, 120, 160, 200, 240]


@pytest.mark.parametrize("target", ["ward", "age"])
def test_rows_without_a_class_or_a_quantity_are_counted_as_missing_it(target):
    table = patients(2000)
    changes = dict.fromkeys(["dataset.event", "dataset.positive", "dataset.horizons"])
    changes |= {"dataset.target": target, "dataset.features": ["days"]}
    made = described(table, NEARLY_EXACT | changes)
    require_exact(made, groups_of(table))
    assert made.curves.empty and (target, MISSING) in set(map(tuple, made.table.to_numpy()[:, :2]))


def test_a_quartile_that_lies_at_the_lower_bound_is_exact():
    table = patients(2000)
    table.loc[:799, "age"] = 20
    quartiles = described(table, NEARLY_EXACT).table.query("column == 'age' and statistic == 'q1'")
    assert (quartiles[["value", "ci_low", "ci_high"]] == 20).all(axis=None)


def test_by_site_the_exposure_is_a_column_like_any_other():
    table = patients(2000)
    made = described(table, {"epsilon": 1e5} | AT_CLINICS, "site")
    require_exact(made, groups_of(table, "clinic"))
    assert set(made.table.query("column == 'arm'")["group"]) == {ALL, *"abcd"}


def test_by_site_no_row_adds_respells_or_removes_a_site():
    table = patients(2000).replace({"clinic": {"a": "A", "d": "c"}})
    table.loc[:1, "clinic"] = ["Home visit to Mrs Jones", None]
    made = described(table, {"epsilon": 1e5} | AT_CLINICS, "site")
    sizes = made.table.query("column == ''").set_index("group")["value"]
    listed = table["clinic"].value_counts()[["A", "b", "c"]].tolist()
    assert list(sizes.index) == [ALL, *"abcd"]
    assert sizes.tolist() == pytest.approx([1998, *listed, 0], abs=0.3)


def test_a_person_counts_once_with_their_first_row():
    first, later = patients(1000).assign(who=range(1000)), patients(3000, 1).assign(who=7)
    made = described(pd.concat([first, later]), NEARLY_EXACT | {"dataset.person": "who"})
    require_exact(made, groups_of(first))


@pytest.mark.parametrize(
    ("changes", "by", "variances"),
    [
        ({"trust": "local"}, "exposure", 4),
        ({"trust": "secure_sum"}, "exposure", 4 / 3),
        ({"trust": "secure_sum", "trust.colluders": 2}, "exposure", 4 / 2),
        ({"trust": "server"}, "exposure", 1),
        ({"trust": "secure_sum"}, "site", 4),
    ],
)
def test_all_the_tables_together_have_the_noise_of_one_gaussian_release(changes, by, variances):
    cohort = cohort_of(DECLARED | AT_CLINICS | changes | {"data": patients(200), "epsilon": 0.7})
    plan, _ = simulate(cohort, by, 0)
    rows, everyone = plan.layout.coded(cohort.data), np.ones(200, bool)
    gates = [plan.simulated_gate(rows, everyone, seed) for seed in range(150)]  # so all is noise
    noises = zip(*([answers.total for answers in plan.answers(g.ask)] for g in gates), strict=True)
    precision = sum(1 / np.mean(np.square(noise)) for noise in noises)
    sigma = dp_accounting.get_sigma_gaussian(0.7, 1e-5)
    assert precision**-0.5 == pytest.approx(sigma * variances**0.5, rel=0.03)
    assert (plan.ledger.epsilon(), plan.ledger.delta()) == pytest.approx((0.7, 1e-5), rel=0.01)


def test_a_rows_vectors_depend_on_that_row_alone_and_are_never_clipped():
    table = patients(300, late=True).astype(object)
    odd = table.copy()
    odd.loc[:5, "age"] = ["x", 1e300, -1e300, None, "<5", 90]
    odd.loc[:5, "days"] = [-1, 1e300, "x", None, 0, 240]
    odd.loc[:5, ["arm", "ward", "end"]] = "?!"
    coded = []
    for rows in (table, odd):
        setup, data, *_ = cohort_of(
            DECLARED | NEARLY_EXACT | {"data": rows, "dataset.entry": "start"}
        )
        layout = Layout(data, setup.schema, "exposure", False)
        coded.append(layout.coded(data))
    np.testing.assert_array_equal(coded[0][6:], coded[1][6:])
    for query in layout.queries:
        lengths = np.linalg.norm(query.contributions(coded[1], {}), axis=(1, 2))
        assert lengths.min() > 0.7 and lengths.max() < 1 + 1e-12


@pytest.mark.parametrize(("rows", "trust"), [(6000, "secure_sum"), (1500, "local")])
def test_the_intervals_cover(rows, trust):
    table = patients(rows)
    cohort = cohort_of(DECLARED | AT_CLINICS | {"data": table, "epsilon": 1, "trust": trust})
    repeats = [simulate(cohort, "exposure", seed)[1] for seed in range(60)]
    groups = groups_of(table)
    in_table, on_curves = exact_table(repeats[0], groups), exact_curves(repeats[0], groups, "end")
    lines = pd.concat(
        [against(made.table, in_table) for made in repeats]
        + [against(made.curves, on_curves).query("time > 0") for made in repeats]
    )
    coverage = lines[lines["exact"] > 0].groupby("statistic")["covers"].mean()
    assert len(coverage) == 9 and coverage.min() > 0.91, coverage
    assert coverage[["count", "share", "survival", "at_risk"]].max() < 0.98, coverage


def test_a_group_that_the_noise_hides_gets_counts_and_nothing_else():
    table = patients(3000)
    table.loc[:4, "arm"] = "Rare"
    categories = DECLARED["dataset.categories"] | {"arm": ["Drug", "Placebo", "Rare"]}
    made = described(table, {"epsilon": 1, "nodes": 1, "dataset.categories": categories})
    is_hidden = (made.table["group"] == "Rare") & (made.table["statistic"] != "count")
    assert is_hidden.any() and made.table["value"].isna().equals(is_hidden)
    curve = made.curves.query("group == 'Rare' and statistic == 'survival' and time > 0")
    assert curve[["value", "ci_low", "ci_high"]].isna().all(axis=None)


def test_undeclared_columns_are_estimated_within_the_same_budget():
    table = patients(8000)
    table.loc[0, "ward"] = "Ward of one"
    settings = DECLARED | {"dataset.categories": {"arm": ["Drug", "Placebo"]}, "dataset.bounds": {}}
    plan, made = simulate(cohort_of(settings | {"data": table, "epsilon": 4}), "exposure", 0)
    assert [entry.epsilon for entry in plan.ledger.entries] == pytest.approx([0.8, 3.2], rel=0.01)
    assert (plan.ledger.epsilon(), plan.ledger.delta()) == pytest.approx((4, 1e-5), rel=0.01)
    levels = set(made.table.query("column == 'ward'")["level"])
    assert levels == {"east", "west", "north", OTHER, MISSING}


def test_an_estimated_schema_shares_no_noise_with_that_of_an_export():
    table = patients(8000)
    settings = {"dataset.bounds": {"days": [0, 360]}, "data": table, "epsilon": 4}
    setup, data, *_ = cohort_of(DECLARED | settings)
    declared = DECLARED["dataset.categories"]
    known = Declarations({"days": (0, 360)}, declared, {"days": "number"}, None, None)
    columns = table[["arm", "age", "ward", "days"]]
    of_export = schema_estimator(setup)(columns, table[[]], known, data.fingerprint)
    (age,) = (feature for feature in data.encoding.features if feature.column == "age")
    assert 0 < abs(age.centre - of_export.features["age"][0].centre) < 3


def test_a_studys_protected_groups_and_their_bands_are_ignored():
    table = patients(600)
    of_fairness = {"dataset.protected": "age", "dataset.bands": {"age": [50]}}
    plain = described(table, {"epsilon": 1}).table
    assert described(table, {"epsilon": 1} | of_fairness).table.equals(plain)


@pytest.mark.slow
def test_the_stroke_trials_shares_and_curves_are_mostly_within_a_point(real_data):
    cohort = cohort_of(STUDY, f"dataset.path={real_data / 'stroke'}")
    rows = cohort.setup.source.read()
    rows["DIED"] = rows["DIED"].map({0: "censored", 1: "event"})
    repeats = [simulate(cohort, "exposure", seed)[1] for seed in range(5)]
    groups = groups_of(rows, "RXASP")
    in_table, on_curves = exact_table(repeats[0], groups), exact_curves(repeats[0], groups, "DIED")
    shares = [against(made.table, in_table).query("statistic == 'share'") for made in repeats]
    curves = [against(made.curves, on_curves).query("statistic == 'survival'") for made in repeats]
    for judged in (shares, curves):
        assert np.median([lines["error"].max() for lines in judged]) < 0.01
