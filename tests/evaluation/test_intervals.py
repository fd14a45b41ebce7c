import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from benchmarks.intervals import coverage
from fl_dp.evaluation.bootstrap import Bootstrap
from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.evaluation.ranking import AVERAGE_PRECISION, ROC_AUC
from fl_dp.evaluation.rows import PredictedRows


def predicted_rows(labels, predictions, **more):
    return PredictedRows({"label": labels, "prediction": predictions, **more}, labels.max() < 2)


def test_over_seeds_alone_an_interval_is_students():
    values = [0.3, 0.5, 0.45, 0.2]
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert estimate([*values, math.nan]) == pytest.approx((0.3625, *expected, 4))
    assert (str(estimate([0.5])), str(estimate([math.nan]))) == ("0.500", "undefined")


def test_a_lopsided_interval_is_written_with_its_ends():
    assert str(Estimate(0.2, 0.101, 0.3, 1)) == "0.200 ± 0.100"
    assert str(Estimate(0.2, 0.15, 0.3, 1)) == "0.200 [0.150, 0.300]"


@pytest.mark.slow
@pytest.mark.parametrize(("studies", "seeds"), [(2000, 1), (300, 3)])
def test_intervals_hold_a_known_truth_93_times_in_100(studies, seeds):
    found = coverage(studies, seeds)
    assert found.min(axis=None) >= 0.93, found
    assert seeds > 1 or found.loc[["accuracy", "f1", "roc_auc"]].max(axis=None) < 0.97, found


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=0, max_size=12))
def test_an_influence_is_the_derivative_of_scikit_learns_weighted_metric(rows):
    scores, positive = map(np.array, zip((2, True), (3, False), *rows, strict=True))
    rows, step = PredictedRows({"label": 1 * positive, "score": scores}, True), 1e-6
    for ours, metric in (ROC_AUC, roc_auc_score), (AVERAGE_PRECISION, average_precision_score):
        value = metric(positive, scores)
        nudged = [metric(positive, scores, sample_weight=1 + step * e) for e in np.eye(len(scores))]
        assert ours.value(rows) == pytest.approx(value)
        np.testing.assert_allclose(
            ours.influence(rows), (np.array(nudged) - value) / step, atol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 5])
def test_blocks_of_rows_vary_as_much_as_rows_drawn_one_by_one(classes):
    generator = np.random.default_rng(0)
    labels = generator.integers(0, classes, 3000)
    predicted = np.where(generator.random(3000) < 0.7, labels, generator.integers(0, 2, 3000))
    average = "binary" if classes == 2 else "macro"
    draws = generator.integers(0, 3000, (400, 3000))
    slow = [f1_score(labels[rows], predicted[rows], average=average) for rows in draws]
    moves = Bootstrap(labels, labels * 0, [], 0, 1).of_classifiers(
        [predicted_rows(labels, predicted)], 0
    )
    assert moves["f1"].std() == pytest.approx(np.std(slow), rel=0.12)


def test_a_group_in_which_nothing_was_found_still_has_an_interval():
    labels, groups = np.tile([0, 1], 200), np.repeat([0, 1], [380, 20])
    rows = Bootstrap(labels, groups, ["many", "few"], 0, 1)
    moves = rows.of_classifiers(
        [predicted_rows(labels, labels * (groups == 0), score=labels * 1.0)], 0
    )
    jeffreys = stats.beta.ppf(0.975, 0.5, 10.5)
    assert estimate(moves["fairness/tpr/few"])[1:3] == pytest.approx((0, jeffreys), abs=0.04)
    assert estimate(1 + moves["fairness/roc_auc/few"]).low < 0.95


@pytest.mark.slow
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=10))
def test_any_handful_of_rows_gives_intervals_or_none_without_a_warning(rows):
    labels, predicted, groups = map(np.array, zip(*rows, strict=True))
    bootstrap = Bootstrap(labels, groups, "abc", int(groups[0]), 1)
    with np.errstate(all="raise", under="ignore"):
        moves = bootstrap.of_classifiers(
            [predicted_rows(labels, predicted, score=predicted / 2)] * 2, 0
        )
        for found in map(estimate, moves.values()):
            assert not found.count or found.low <= 0 <= found.high
