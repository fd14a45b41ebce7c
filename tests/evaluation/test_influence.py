"""Each row's first-order effect on a metric, against leaving the row out."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from sksurv.metrics import concordance_index_censored

from fl_dp.evaluation.errors import LINEAR_SLOPE, MAE, MSE, R2, QuantityRows
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.risks import BRIER, MEAN_ERROR, SLOPE
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.times import C_INDEX, TimedRows
from fl_dp.evaluation.utility import ACCURACY
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival

_GENERATOR = np.random.default_rng(0)
X, NOISE = _GENERATOR.normal(size=(2, 400))
RISKS, HAD = expit(X), 0.7 * X + _GENERATOR.logistic(size=400) > 0.5
TRUTH, TIME = 3 * X + 2 * NOISE + 1, np.exp(NOISE - X).round(1)
OF_RISKS = PredictedRows({"label": 1 * HAD, "score": RISKS, "prediction": 1 * (X > 0)}, True)
OF_ERRORS = QuantityRows({"score": 2 * X, "target": TRUTH})
OF_TIMES = TimedRows({"label": 1 * HAD, "score": RISKS, "time": TIME}, True, horizons=(1.5,))


def slope(rows):
    return LogisticRegression(C=1e9, tol=1e-10).fit(logit(RISKS[rows, None]), HAD[rows]).coef_[0, 0]


@pytest.mark.parametrize(
    ("influence", "metric"),
    [
        (ACCURACY.influence(OF_RISKS), lambda k: sk.accuracy_score(HAD[k], X[k] > 0)),
        (BRIER.influence(OF_RISKS), lambda k: sk.brier_score_loss(HAD[k], RISKS[k])),
        (MEAN_ERROR.influence(OF_RISKS), lambda k: np.mean(RISKS[k] - HAD[k])),
        (SLOPE.influence(OF_RISKS), slope),
        (MSE.influence(OF_ERRORS), lambda k: sk.mean_squared_error(TRUTH[k], 2 * X[k])),
        (MAE.influence(OF_ERRORS), lambda k: sk.mean_absolute_error(TRUTH[k], 2 * X[k])),
        (R2.influence(OF_ERRORS), lambda k: sk.r2_score(TRUTH[k], 2 * X[k])),
        (LINEAR_SLOPE.influence(OF_ERRORS), lambda k: np.polyfit(2 * X[k], TRUTH[k], 1)[0]),
        (
            C_INDEX.influence(OF_TIMES),
            lambda k: concordance_index_censored(HAD[k], TIME[k], X[k])[0],
        ),
    ],
)
def test_an_influence_is_what_leaving_the_row_out_takes_away(influence, metric):
    rows = np.arange(400)
    changes = [metric(rows) - metric(np.delete(rows, row)) for row in range(12)]
    np.testing.assert_allclose(influence[:12], changes, rtol=0.06, atol=0.02 * influence.std())


@pytest.mark.parametrize(
    ("task", "rows"), [(Classification, OF_RISKS), (Regression, OF_ERRORS), (Survival, OF_TIMES)]
)
def test_a_whole_weight_counts_as_that_many_copies_of_the_row(task, rows):
    copies = np.random.default_rng(1).integers(0, 4, 400)
    weighted, repeated = rows.reweighted(1.0 * copies), rows.subset(np.arange(400).repeat(copies))
    for metric in task.metrics:
        assert metric.value(weighted) == pytest.approx(metric.value(repeated)), metric.name
        assert metric.value(weighted) != pytest.approx(metric.value(rows)), metric.name


class Misses(Metric):
    def value(self, rows):
        return rows.weights @ (rows.positive & (rows.predictions == 0))


class MedianError(Metric):
    def value(self, rows):
        return np.quantile(abs(rows.errors), 0.5, weights=rows.weights, method="inverted_cdf")


@pytest.mark.parametrize(("size", "within"), [(200, 1e-9), (20_000, 0.1)])
def test_without_a_formula_the_influences_on_a_count_give_its_binomial_error(size, within):
    labels, predictions = np.random.default_rng(0).integers(0, 2, (2, size))
    rows, metric = PredictedRows({"label": labels, "prediction": predictions}), Misses("m", "m")
    share = np.mean(labels > predictions)
    expected = np.sqrt(size * share * (1 - share))
    assert np.linalg.norm(metric.influence(rows)) == pytest.approx(expected, rel=within)


def test_without_a_formula_even_a_median_gets_about_the_error_that_it_has():
    generator, metric = np.random.default_rng(0), MedianError("m", "m")
    draws = generator.normal(size=(300, 1500))
    rows = [QuantityRows({"score": errors, "target": 0 * errors}) for errors in draws[:6]]
    errors = [np.linalg.norm(metric.influence(sample)) for sample in rows]
    assert np.mean(errors) == pytest.approx(np.median(abs(draws), axis=1).std(), rel=0.35)
