import subprocess
import sys
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.preprocessing import SplineTransformer

import fl_dp
from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.encoding.knots import at_quantiles
from fl_dp.errors import FlDpError
from fl_dp.models.additive import Additive, Smoother
from tests import figures

numbers = st.floats(-50, 50, allow_nan=False)


@pytest.fixture
def bent(small):
    """A synthetic table in which both ends of `x` are risky, which no straight line can tell."""
    generator = np.random.default_rng(1)
    x, other = generator.uniform(0, 100, 4000).round(1), generator.normal(size=4000).round(2)
    effect = abs(x - 50) / 10 - 2.5
    table = {"x": x, "other": other, "sex": generator.choice(["F", "M"], 4000)}
    table["hired"] = 1 * (effect + generator.logistic(size=4000) / 2 > 0)
    table["size"] = 10 * effect + generator.normal(size=4000)
    table["days"], table["died"] = generator.exponential(np.exp(-effect)).clip(max=3).round(3), 1
    pd.DataFrame(table).assign(died=lambda t: 1 * (t["days"] < 3)).to_csv("people.csv", index=False)
    return *small, "dataset.features=[x,other,sex]", "rounds=20", "epsilon=3"


@given(st.lists(numbers | st.just(np.nan), min_size=1), st.sets(st.integers(-40, 40), min_size=3))
def test_the_inputs_are_scikit_learns_splines_whether_dense_or_sparse(values, knots):
    knots, table = sorted(knots), pd.DataFrame({"x": values})
    encoding = Encoding((Number("x", "number", ".", -45, 45, 1, 2, True, tuple(knots)),))
    splines = SplineTransformer(knots=np.c_[knots], degree=1).fit([[0], [1]])
    known = table["x"].notna().to_numpy()[:, None]
    expected = splines.transform(table.fillna(0).to_numpy().clip(knots[0], knots[-1])) * known
    np.testing.assert_allclose(encoding.transform(table)[:, 2:], expected, atol=1e-6)
    np.testing.assert_array_equal(np.asarray(encoding.as_indices(table)), encoding.transform(table))
    assert encoding.as_indices(table).values.shape[1] == 4
    assert Encoding.from_json(encoding.to_json()) == encoding


def test_a_common_value_gets_one_knot_and_no_knot_is_a_lone_cell():
    rest = np.random.default_rng(0).lognormal(8, 1, 200)
    knots = at_quantiles(np.concatenate([np.zeros(1800), rest]), 8)
    assert knots[0] == 0 and len(knots) == 8 and not set(knots) & set(rest)
    assert np.ptp(np.histogram(rest, knots[1:])[0]) < 20


def test_smoothing_solves_its_penalised_problem_and_touches_nothing_else():
    weights = np.random.default_rng(0).normal(size=(2, 11))
    found = Smoother([range(1, 6), range(7, 10)], 10, 0.7)(weights.ravel()).reshape(2, 11)

    def cost(w):
        return np.sum((w - weights[1]) ** 2) + 0.7 * np.sum(
            np.r_[np.diff(w[1:6], 2), np.diff(w[7:10], 2)] ** 2
        )

    np.testing.assert_allclose(found[1], minimize(cost, weights[1], tol=1e-9).x, atol=1e-5)


def test_more_noise_means_fewer_knots():
    knots = [Additive("auto").knots_for(20_000, noise) for noise in (0, 50, 500, 50_000)]
    assert knots == sorted(set(knots), reverse=True) and knots[-1] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "metric"),
    [
        ("", "roc_auc"),
        ("dataset.target=size", "r2"),
        ("dataset.target=days dataset.event=died", "c_index"),
    ],
)
def test_it_bends_for_every_task_and_trees_are_its_ceiling(bent, line, metric):
    trees = {"name": "trees", "model": "trees", "mechanism": "none", "nodes": 1, "rounds": 1}
    runs = fl_dp.sweep(*bent, *line.split(), "model=logistic,additive", baselines=[trees], n_jobs=1)
    straight, curved, ceiling = runs[metric]
    assert straight < 0.56 and curved > 0.75 and ceiling == pytest.approx(curved, abs=0.04)
    assert abs(runs["calibration/slope"].iloc[-1] - 1) < 0.25
    assert fl_dp.load_model(runs.iloc[-1]).epsilon == np.inf


def test_trees_are_never_private():
    with pytest.raises(FlDpError, match="reference without DP"):
        fl_dp.run("model=trees", "nodes=1", "rounds=1", "dry_run=true")


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_the_report_draws_the_true_curve_in_the_columns_own_units(bent):
    runs = fl_dp.sweep(*bent, "dataset.target=size", "model=additive", "seed=0,1", n_jobs=1)
    report = fl_dp.report(runs, figures="curves")
    assert figures.spoilt(report) == {}
    axes = report.figures["curves"].axes[0]
    x, effect = axes.lines[0].get_data()
    assert axes.get_title() == "x"
    np.testing.assert_allclose(effect, abs(x - 50) - abs(x - 50).mean(), atol=5)


@pytest.mark.slow
def test_a_release_has_knots_that_read_no_row_and_curves_that_give_its_predictions(bent, tmp_path):
    declared = "dataset.features=[x]", "dataset.bounds.x=[0,100]", "dataset.categories.hired=[0,1]"
    declared = *declared, "dataset.schema=declared"  # or the knots would follow a noisy centre
    run = fl_dp.run(*bent, *declared, "model=additive", "model.knots=5", "seed=null")
    out, rows = fl_dp.export(run, tmp_path / "out"), pd.read_csv("people.csv")
    curve, terms = (pd.read_csv(out / f"{name}.csv") for name in ("curves", "coefficients"))
    assert curve["value"].tolist() == [0, 25, 50, 75, 100]
    odds = terms["log-odds of 1"][0] + np.interp(rows["x"], curve["value"], curve["log-odds of 1"])
    expected = fl_dp.load_model(run).predict_proba(rows)[:, 1]
    np.testing.assert_allclose(1 / (1 + np.exp(-odds)), expected, atol=1e-5)
    scored = subprocess.run([sys.executable, out / "score.py", "people.csv"], capture_output=True)
    np.testing.assert_allclose(pd.read_csv(BytesIO(scored.stdout)).iloc[:, -2], expected, atol=1e-5)
