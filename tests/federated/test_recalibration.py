"""Recalibration: its fit, its noise, its place in the ledger, and the model that is stored."""

from dataclasses import replace

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import logit
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from torch import nn

import fl_dp
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset, Split
from fl_dp.federated.recalibration import KEY, STEPS, recalibrate
from fl_dp.federated.run import Run
from fl_dp.gate.client import ClientPlan
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Answers, Public
from fl_dp.gate.rows import FixedRows
from fl_dp.methods.fairfed import FairFed
from fl_dp.models.dense import Mlp
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from tests.builders import budget, job, people, started, synthetic, trained
from tests.gate.stand_ins import Zeros, scored
from tests.tasks.test_outcomes import predictions_of


def rare(rows=8000):
    """Synthetic rows, a fifth of them positive, whose true risks are logistic."""
    generator = np.random.default_rng(0)

    def split(count):
        x = generator.normal(size=(count, 12)).astype(np.float32)
        labels = x[:, :3].sum(axis=1) * 0.7 - 1.7 + generator.logistic(size=count) > 0
        return Split(x, 1 * labels, generator.integers(0, 2, count))

    return Dataset(split(rows), split(8000), ("no", "yes"), ("a", "b"))


def calibrated(epsilon=1.0, **changes):
    settings = {"privacy": budget(epsilon, accountant="pld"), "calibration": "auto", "l2": 0}
    return job(**settings | {"batch_size": 64, "rounds": 5} | changes)


def test_clipping_lowers_the_risks_and_recalibration_mends_them_at_the_same_auc():
    both = calibrated(calibration="none"), calibrated()
    plain, mended = (run.state.history[-1] for run in trained(rare(), *both))
    assert plain["calibration/mean_error"] < -0.06 and plain["calibration/slope"] < 0.86
    assert abs(mended["calibration/mean_error"]) < 0.015
    assert mended["calibration/slope"] == pytest.approx(1, abs=0.1)
    assert mended["roc_auc"] == pytest.approx(plain["roc_auc"], abs=0.003)
    assert 0.99 < mended["privacy/epsilon"] <= 1


def test_without_noise_it_finds_scikit_learns_line_from_far_away():
    generator = np.random.default_rng(0)
    odds = generator.normal(-1.5, 1.2, 50_000)
    labels = odds + generator.logistic(size=len(odds)) > 0
    scores = np.column_stack([0 * odds, 2.5 * odds - 3]).astype(np.float32) + 7
    targets = np.column_stack([~labels, labels])
    gate = Gate(Ledger(), 0, "add_remove", private=False)
    gate.hold("training", FixedRows(0, scored(scores=scores, targets=targets)))
    fit = recalibrate(gate.ask, Classification(), Public(1, scores), 2, np.inf)
    line = LogisticRegression(C=1e9).fit(np.diff(scores), labels)
    assert fit["slope"][0] == pytest.approx(line.coef_[0, 0], abs=0.01)
    assert np.diff(fit["offsets"])[0] == pytest.approx(line.intercept_[0], abs=0.03)


@pytest.mark.parametrize("task", [Classification(), Regression(), Survival(ends=(1, 2, 3))])
@given(scores=arrays(np.float32, (5, 3), elements=st.floats(width=32)), time=st.floats(0, 1e6))
def test_no_row_adds_more_than_a_norm_of_one_whatever_it_holds(task, scores, time):
    targets = task.encode(np.column_stack([np.full(5, time), np.arange(5) % 2])).astype(np.float32)
    targets = np.eye(3, dtype=bool)[np.arange(5) % 3] if task == Classification() else targets
    scores = scores[:, : task.outputs("abc")]

    def ask(query, public, share):
        each = query.contributions(scored(scores=scores, targets=targets), public.arrays)
        assert not (np.linalg.norm(each.astype(float), axis=1) > 1).any()  # the gate zeroes NaN
        values = np.random.default_rng(0).normal(size=(1, each.shape[1]))
        return Answers([ClientPlan.without_training(0, 1)], values, np.array([0.1]))

    with np.errstate(all="ignore"):
        fit = recalibrate(ask, task, Public(1, scores), scores.shape[1], np.inf)
    assert fit["slope"] > 0 and np.isfinite(fit["offsets"]).all()


def test_the_sums_have_the_ledgers_noise_and_cannot_be_asked_for_more_often():
    (run,) = started(rare(), calibrated())
    entry, asked = run.clients[0].ledger.find(KEY), (Zeros(500, KEY), Public(5), 1 / STEPS)
    found = [run.clients.ask(*asked) for _ in range(STEPS)]
    expected = entry.noise_multiplier * np.sqrt(STEPS * 3)
    totals = np.array([answers.total for answers in found])
    assert totals.std() == pytest.approx(expected, rel=0.04) == found[0].pooled_noise
    assert abs(np.corrcoef(totals)[0, 1]) < 0.15
    with pytest.raises(fl_dp.FlDpError, match="used up"):
        run.clients.ask(*asked)


@pytest.mark.slow
@pytest.mark.parametrize("accountant", ["pld", "rdp"])
@pytest.mark.parametrize("others", [{}, {"algorithm": FairFed("size", 1.0, 0.2)}])
def test_an_independent_accountant_finds_the_whole_run_within_its_budget(accountant, others):
    plan = Run(calibrated(privacy=budget(1.0, accountant=accountant), **others), rare()).plan
    ledger = plan.clients[0].ledger
    assert len(ledger.entries) == 2 + len(others) and ledger.find(KEY).rounds == (5,)
    spent = dp_accounting.pld.PLDAccountant().compose(ledger.event()).get_epsilon(1e-5)
    assert (0.96 if accountant == "pld" else 0.6) < spent <= ledger.epsilon() <= 1


def test_a_model_that_has_learnt_its_rows_by_heart_is_not_sharpened():
    data = synthetic(rows=90, features=30)
    run = trained(data, calibrated(np.inf, model=Mlp((64,)), nodes=1, rounds=60))
    assert run.state.memory[KEY]["slope"] <= 1


def test_a_run_that_is_resumed_after_its_last_round_keeps_its_recalibration():
    run = trained(data := rare(600), calibrated(np.inf))
    again = Run(run.job, data, replace(run.state))
    assert again.state.memory[KEY]["offsets"] == pytest.approx(run.state.memory[KEY]["offsets"])


@pytest.mark.parametrize(
    "setting",
    [
        *("calibration=none", "model=svm", "training.class_weights=[1,3]", "constraint=parity"),
        *("algorithm=local", "mechanism=client_level", "mechanism=input"),
    ],
)
def test_a_job_that_cannot_or_must_not_be_recalibrated_says_none(small, setting):
    assert fl_dp.run(*small, setting, rounds=2)["calibration"].item() == "none"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["logistic", "mlp", "one logit", "two logits", "no last layer"])
def test_the_stored_model_gives_the_logged_risks_whose_metrics_are_scikit_learns(small, model):
    torch.manual_seed(0)
    outputs = {"one logit": 1, "two logits": 2, "no last layer": 2}.get(model)
    own = outputs and nn.Sequential(nn.Linear(12, 4), nn.GELU(), nn.Linear(4, outputs))
    if model == "no last layer":
        own.append(nn.ELU(inplace=True))
    both = {"model": own or model, "calibration": ["none", "auto"], "epsilon": np.inf}
    plain, result = (row for _, row in fl_dp.sweep(*small, both, n_jobs=1).iterrows())
    assert result["brier"] != plain["brier"]
    logged, stored = predictions_of(result), fl_dp.load_model(result)
    rows, labels = people().iloc[logged["row"]], logged["label"].to_numpy()
    risks = stored.predict_proba(rows)[:, 1]
    np.testing.assert_allclose(risks, logged["score"], atol=1e-5)
    given = stored.module()(torch.tensor(stored.encode(rows))).detach().numpy()
    odds = given[:, 0] if outputs == 1 else np.diff(given)[:, 0]
    np.testing.assert_allclose(odds, logit(risks), atol=1e-3)
    if own and model != "no last layer":  # its state alone gives the recalibrated risks
        own.load_state_dict(stored.module().state_dict())
        np.testing.assert_allclose(
            own(torch.tensor(stored.encode(rows))).detach(), given, atol=1e-6
        )
    women = (rows["sex"] == "F").to_numpy()
    expected = {
        "brier": sk.brier_score_loss(labels, risks),
        "calibration/mean_error": np.mean(risks - labels),
        "calibration/mean_error/F": np.mean((risks - labels)[women]),
        "calibration/slope": LogisticRegression(C=1e9, tol=1e-9)
        .fit((odds - odds.mean())[:, None] / odds.std(), labels)
        .coef_[0, 0]
        / odds.std(),
    }
    assert result[list(expected)].to_dict() == pytest.approx(expected, rel=3e-3, abs=1e-5)


def test_a_named_class_has_the_headline_and_the_mean_over_classes_its_own_name(small, capsys):
    rows = people()
    rows["hired"] = pd.cut(rows["score"].fillna(0), [-9e9, 1500, 2500, 9e9], labels=list("abc"))
    rows.to_csv("people.csv", index=False)
    result = fl_dp.run(*small, "dataset.positive=b").iloc[0]
    held_out, stored = rows.iloc[predictions_of(result)["row"]], fl_dp.load_model(result)
    chances, truth = stored.predict_proba(held_out), held_out["hired"].astype(str)
    aucs = [sk.roc_auc_score(truth == c, chances[:, k]) for k, c in enumerate(stored.classes)]
    assert result["roc_auc"] == pytest.approx(aucs[stored.classes.index("b")])
    assert result["macro_roc_auc"] == pytest.approx(np.mean(aucs)) != result["roc_auc"]
    assert result["f1"] == pytest.approx(sk.f1_score(truth == "b", stored.predict(held_out) == "b"))
    joined = fl_dp.run(*small, "dataset.positive=b", "dataset.one_vs_rest=true").iloc[0]
    assert fl_dp.load_model(joined).classes == ("not b", "b")
    assert list(predictions_of(joined)["label"]) == list(truth == "b")
    capsys.readouterr()
    fl_dp.run(*small, "dataset.protected=null")
    assert "".join(capsys.readouterr()).count("AUC") == 1
