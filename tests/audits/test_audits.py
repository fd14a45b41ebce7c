from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import beta
from sklearn.metrics import roc_auc_score, roc_curve

from fl_dp.audits.canary import Canary, lower_bound
from fl_dp.audits.membership import Membership, separation
from fl_dp.engines.lane import StepTable
from fl_dp.errors import FlDpError
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.models.dense import Mlp
from tests.builders import job, synthetic, trained


def audited(epsilon, seed=0):
    settings = job(
        epsilon, audit=Canary(4000), model=Mlp((32,)), rounds=5, batch_size=256, seed=seed
    )
    return trained(synthetic(rows=3000), settings).state.history[-1]["audit/epsilon_lower"]


def test_the_bound_stays_below_the_claim():
    assert max(audited(1.0, seed) for seed in range(5)) < 1


def test_the_bound_exceeds_one_at_a_large_budget():
    assert 1 < audited(100.0) < 100


@pytest.mark.parametrize(("column", "factor"), [("noise_std", 0.1), ("clip_norm", np.inf)])
def test_an_engine_with_a_tenth_of_its_noise_or_no_clipping_is_caught(monkeypatch, column, factor):
    honest = StepTable.of

    def faulty(*arguments):
        table = honest(*arguments)
        return table._replace(**{column: getattr(table, column) * factor})

    monkeypatch.setattr(StepTable, "of", faulty)
    assert audited(1.0) > 1


@pytest.mark.parametrize("right", [240, 330, 400])
def test_without_delta_the_bound_is_the_clopper_pearson_one(right):
    expected = logit(beta.ppf(0.05, right, 400 - right + 1))
    assert lower_bound(4000, 400, right, 0.0) == pytest.approx(expected)
    assert lower_bound(4000, 400, right, 1e-5) < expected


def test_canaries_need_a_mechanism_that_clips_gradients():
    with pytest.raises(FlDpError, match="audit=canary"):
        job(audit=Canary(4000), mechanism=PrivacyMechanism())


def test_membership_scores_are_those_of_scikit_learn():
    generator = np.random.default_rng(0)
    members, others = generator.normal(0, 1, 900).round(1), generator.normal(0.7, 1, 1100).round(1)
    truth, scores = np.arange(2000) < 900, -np.concatenate([members, others])
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    expected = {"auc": roc_auc_score(truth, scores), "tpr_at_1pct_fpr": true[false <= 0.01].max()}
    assert separation(members, others) == pytest.approx(expected)


def test_membership_finds_a_model_that_memorises_and_not_a_private_one():
    data = synthetic(rows=150, features=300, classes=5)
    plain = job(audit=Membership(), mechanism=PrivacyMechanism(), rounds=20, l2=0)
    private = replace(job(0.5), audit=Membership())
    leaky, safe = (done.state.history[-1] for done in trained(data, plain, private))
    assert min(leaky["audit/auc"], leaky["audit/auc/b"]) > 0.85
    assert safe["audit/auc"] == pytest.approx(0.5, abs=0.08)
