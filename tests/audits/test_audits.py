from dataclasses import replace

import numpy as np
import pytest
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.engines.lane import Lane
from fl_dp.engines.reference import OpacusEngine
from fl_dp.engines.tensor.engine import TensorLanes
from scipy.special import logit
from scipy.stats import beta
from sklearn.metrics import roc_auc_score, roc_curve

from fl_dp.audits.canary import Canary, lower_bound
from fl_dp.audits.membership import Membership, separation
from fl_dp.errors import FlDpError
from fl_dp.federated.mechanism import Mechanism
from fl_dp.federated.run import Federation
from fl_dp.models.dense import Logistic, Mlp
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


def test_a_run_with_a_tenth_of_its_noise_is_caught(monkeypatch):
    honest = Lane.rule.fget
    faulty = property(lambda lane: honest(lane)._replace(spread=honest(lane).spread / 10))
    monkeypatch.setattr(Lane, "rule", faulty)
    assert audited(1.0) > 1


def test_a_run_that_does_not_clip_is_caught(monkeypatch):
    honest = Lane.rule.fget
    monkeypatch.setattr(
        Lane, "rule", property(lambda lane: honest(lane)._replace(clip_norm=np.inf))
    )
    assert audited(1.0) > 1


@pytest.mark.parametrize("right", [240, 330, 400])
def test_without_delta_the_bound_is_the_clopper_pearson_one(right):
    expected = logit(beta.ppf(0.05, right, 400 - right + 1))
    assert lower_bound(4000, 400, right, 0.0) == pytest.approx(expected)
    assert lower_bound(4000, 400, right, 1e-5) < expected


@pytest.mark.parametrize(("model", "density"), [(Logistic(), 1), (Mlp((4,)), 1), (Mlp((50,)), 0.1)])
def test_every_engine_treats_canaries_alike(model, density):
    data = synthetic(features=60, density=density)
    federation = Federation(job(audit=Canary(100), model=model, class_weights=(1, 2)), data)
    arguments, lanes = (federation.data, federation.architecture), federation.lanes()
    expected = OpacusEngine(*arguments, False, "cpu").train(lanes)
    for engine in (CpuLanes(*arguments), TensorLanes(*arguments, "cpu")):
        np.testing.assert_allclose(engine.train(lanes), expected, atol=1e-5)


def test_canaries_need_a_mechanism_that_clips_gradients():
    with pytest.raises(FlDpError, match="audit=canary"):
        job(audit=Canary(4000), mechanism=Mechanism())


def test_membership_scores_are_those_of_scikit_learn():
    generator = np.random.default_rng(0)
    members, others = generator.normal(0, 1, 900).round(1), generator.normal(0.7, 1, 1100).round(1)
    truth, scores = np.arange(2000) < 900, -np.concatenate([members, others])
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    expected = {"auc": roc_auc_score(truth, scores), "tpr_at_1pct_fpr": true[false <= 0.01].max()}
    assert separation(members, others) == pytest.approx(expected)


def test_membership_finds_a_model_that_memorises_and_not_a_private_one():
    data = synthetic(rows=150, features=300, classes=5)
    plain = job(audit=Membership(), mechanism=Mechanism(), rounds=20, l2=0)
    private = replace(job(0.5), audit=Membership())
    leaky, safe = (done.state.history[-1] for done in trained(data, plain, private))
    assert min(leaky["audit/auc"], leaky["audit/auc/b"]) > 0.85
    assert safe["audit/auc"] == pytest.approx(0.5, abs=0.08)
