"""Each row's first-order effect on a metric, against leaving the row out."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from sksurv.metrics import concordance_index_censored

from fl_dp.evaluation.influence import concordance_influence, error_influences, risk_influences

_GENERATOR = np.random.default_rng(0)
X, NOISE = _GENERATOR.normal(size=(2, 400))
RISKS, HAD = expit(X), 0.7 * X + _GENERATOR.logistic(size=400) > 0.5
TRUTH, TIME = 3 * X + 2 * NOISE + 1, np.exp(NOISE - X).round(1)
OF_RISKS, OF_ERRORS = risk_influences(RISKS, HAD, np.ones(400)), error_influences(2 * X, TRUTH)


def slope(rows):
    return LogisticRegression(C=1e9, tol=1e-10).fit(logit(RISKS[rows, None]), HAD[rows]).coef_[0, 0]


@pytest.mark.parametrize(
    ("influence", "metric"),
    [
        (OF_RISKS["brier"], lambda k: sk.brier_score_loss(HAD[k], RISKS[k])),
        (OF_RISKS["calibration/mean_error"], lambda k: np.mean(RISKS[k] - HAD[k])),
        (OF_RISKS["calibration/slope"], slope),
        (OF_ERRORS["mse"], lambda k: sk.mean_squared_error(TRUTH[k], 2 * X[k])),
        (OF_ERRORS["mae"], lambda k: sk.mean_absolute_error(TRUTH[k], 2 * X[k])),
        (OF_ERRORS["r2"], lambda k: sk.r2_score(TRUTH[k], 2 * X[k])),
        (OF_ERRORS["calibration/slope"], lambda k: np.polyfit(2 * X[k], TRUTH[k], 1)[0]),
        (
            concordance_influence(TIME, HAD, X),
            lambda k: concordance_index_censored(HAD[k], TIME[k], X[k])[0],
        ),
    ],
)
def test_an_influence_is_what_leaving_the_row_out_takes_away(influence, metric):
    rows = np.arange(400)
    changes = [metric(rows) - metric(np.delete(rows, row)) for row in range(12)]
    np.testing.assert_allclose(influence[:12], changes, rtol=0.06, atol=0.02 * influence.std())
