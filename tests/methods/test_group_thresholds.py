import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn.postprocessing import ThresholdOptimizer
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import fl_dp
from fl_dp.accounting import gaussian
from fl_dp.data.dataset import Split
from fl_dp.data.partitions import Dirichlet
from fl_dp.errors import FlDpError
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.federated import thresholds
from fl_dp.federated.run import Run
from fl_dp.gate.private_sum import PrivateSum
from fl_dp.methods.group_thresholds import OddsThresholds, ParityThresholds
from fl_dp.models.losses import CrossEntropy
from tests.builders import budget, job, people, trained, unequal

DATA = unequal(1500)
MODEL = LogisticRegression().fit(DATA.train.features.astype(float), DATA.train.labels)


def chances(decision, rows, odds, chosen=None):
    """Each row's chance of a positive prediction, over evenly spaced coins."""
    scores = np.stack([0 * odds, odds], axis=1)[None]
    held_out = HeldOut.of(DATA, rows, CrossEntropy(), np.asarray)
    chosen, predictions = chosen or decision.choose(scores, held_out), []
    for coin in (np.arange(500) + 0.5) / 500:
        vars(held_out)["coins"] = np.full(len(rows), coin)
        predictions.append(decision.predict(scores, chosen, held_out)[0])
    return np.mean(predictions, axis=0)


def largest_gap(decision, rows, positive):
    kinds = [np.isin(rows.labels, np.flatnonzero(labels)) for labels in decision.rates]
    rates = [pd.Series(positive[own]).groupby(rows.groups[own]).mean() for own in kinds]
    return max(np.ptp(each) if len(each) else 0 for each in rates)


@pytest.mark.parametrize(
    ("decision", "oracle"),
    [
        (ParityThresholds(0), {"constraints": "demographic_parity"}),
        (ParityThresholds(0.1), {"constraints": "demographic_parity", "tol": 0.1}),
        (OddsThresholds(0), {"constraints": "equalized_odds"}),
    ],
)
def test_the_thresholds_are_as_accurate_as_fairlearns(decision, oracle):
    rows = DATA.train
    fair = ThresholdOptimizer(
        estimator=MODEL, prefit=True, predict_method="decision_function", **oracle
    )
    fair.fit(rows.features, rows.labels, sensitive_features=rows.groups)
    theirs = fair._pmf_predict(rows.features, sensitive_features=rows.groups)[:, 1]
    ours = chances(decision, rows, MODEL.decision_function(rows.features))
    errors = [np.abs(positive - rows.labels).mean() for positive in (ours, theirs)]
    assert errors[0] == pytest.approx(errors[1], abs=5e-4)
    assert largest_gap(decision, rows, ours) == pytest.approx(decision.slack, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ParityThresholds, OddsThresholds])
@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(-3, 3)), min_size=1),
    st.sampled_from([0, 0.05, 0.3]),
)
def test_the_slack_holds_with_ties_and_with_groups_that_lack_a_class_or_all_rows(
    kind, table, slack
):
    groups, labels, odds = np.array(table).T
    rows = Split(np.zeros((len(table), 1)), labels, groups)
    positive = chances(kind(slack), rows, odds.astype(float))
    assert largest_gap(kind(slack), rows, positive) <= slack + 5e-3


def test_private_thresholds_follow_from_the_noisy_histogram_alone():
    """Scores that stay in their bins change nothing, and other noise does."""
    rows, odds = DATA.train, MODEL.decision_function(DATA.train.features)
    held_out = HeldOut.of(DATA, rows, CrossEntropy(), np.asarray)

    def chosen(odds, seed):
        run = Run(job(1.25, decision=ParityThresholds(0.02, True), seed=seed), DATA)
        return thresholds.choose(run, np.stack([0 * odds, odds], 1)[None], held_out)

    def numbers(odds, seed):
        return np.concatenate(list(chosen(odds, seed).values()))

    np.testing.assert_array_equal(numbers(odds, 0), numbers(np.floor(4 * odds) / 4 + 0.1, 0))
    assert np.abs(numbers(odds, 0) - numbers(odds, 1)).max() > 0.01
    positive = chances(ParityThresholds(0.02), rows, odds, chosen(odds, 0))
    assert largest_gap(ParityThresholds(0.02), rows, positive) < 0.08


@pytest.mark.parametrize(("private", "epsilon"), [(True, 2.0), (False, 2.0), (True, math.inf)])
def test_the_histogram_has_the_noise_of_the_runs_own_budget(private, epsilon, monkeypatch):
    seen, release = [], PrivateSum.release

    def watched(self, counts, *others, **more):
        seen.append((noisy := release(self, counts, *others, **more)) - counts)
        return noisy

    monkeypatch.setattr(PrivateSum, "release", watched)
    settings = job(epsilon, decision=OddsThresholds(0.1, private), rounds=10)
    run = trained(replace(DATA, validation_rows=100), settings)
    assert not run.failure and bool(seen) == (private and epsilon == 2)
    if seen:
        assert np.std(seen) == pytest.approx(gaussian.multiplier(2.0, 1e-5), rel=0.08)
        assert len(np.unique(seen)) == np.size(seen)


@pytest.mark.slow
def test_predict_and_the_export_apply_the_stored_thresholds(small, capsys):
    table = people(3000)
    table["score"] += 600 * (table["sex"] == "M")
    table["hired"] = np.where(table["score"] > 2400, "yes", "no")
    table.to_csv("people.csv", index=False)
    settings = (
        "decision=parity",
        "dataset.drop=sex",
        "dataset.schema=private",
        "rounds=10",
        "model=mlp",
    )
    result = fl_dp.run(
        *small, *settings, "dataset.validation_fraction=0.4", "model.activation=tanh"
    )
    assert "thresholds, which are chosen under DP" in capsys.readouterr().out
    model = fl_dp.load_model(result)
    rates = pd.Series(model.predict(table, seed=0) == "yes").groupby(table["sex"]).mean()
    assert np.ptp(rates) < 0.08 and 0.2 < rates.mean() < 0.8
    respelt = table.assign(sex=table["sex"].str.lower()).rename(columns={"sex": "SEX"})
    assert (model.predict(respelt, seed=0) == model.predict(table, seed=0)).all()
    with pytest.raises(FlDpError, match="needs the protected column 'sex'"):
        model.predict(table.drop(columns="sex"))
    with pytest.warns(UserWarning, match="of no group"):
        others = model.predict(table.assign(sex="X"))
    assert ((model.predict_proba(table)[:, 1] > 0.5) == (others == "yes")).all()

    fl_dp.export(result, "out", force=True)
    rules = json.loads(Path("out/encoding.json").read_text())["groups"]["rules"]
    assert rules["F"]["high"] == result["decision/high/F"].item()
    assert rules["F"]["low"] < rules["M"]["low"]
    assert "| Validation | The thresholds for predictions |" in Path("out/privacy.md").read_text()


@pytest.mark.parametrize("changes", [{"budgets": {"0": 20.0}}, {"noise_multiplier": 1.0}])
def test_private_thresholds_spend_no_more_than_the_most_careful_client(changes):
    privacy, decision = replace(budget(1.0), **changes), ParityThresholds(0.1, True)
    run = Run(job(privacy=privacy, decision=decision, partition=Dirichlet(1.0)), DATA)
    spent = [client.ledger.epsilon() for client in run.plan.with_rows]
    assert run.plan.ledger.find("thresholds").epsilon == min(spent) < 0.9 * max(spent)
