import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import fl_dp
from fl_dp.data.splitting.validation import Validation
from fl_dp.evaluation.decision import predict
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.methods.f1_threshold import F1Threshold
from fl_dp.models.losses import CrossEntropy
from tests.builders import job, people, synthetic, trained

DATA = Validation(0.25).set_aside(synthetic(), 0)


@pytest.mark.parametrize("put", [np.asarray, torch.tensor], ids=["numpy", "torch"])
@given(seed=st.integers(0, 10**6), signal=st.sampled_from([-1, 0, 1, 9]))
def test_no_other_threshold_has_a_higher_f1(put, seed, signal):
    labels = DATA.validation.labels
    odds = (signal * labels + np.random.default_rng(seed).normal(size=(2, len(labels)))).round(1)
    scores = put(np.stack([0 * odds, odds], -1))
    chosen = F1Threshold().choose(scores, HeldOut.of(DATA, DATA.validation, CrossEntropy(), put))
    for own, found in zip(odds, np.asarray(predict(scores, chosen)), strict=True):
        best = max(
            2 * labels[own >= cut].sum() / (np.sum(own >= cut) + labels.sum()) for cut in own
        )
        assert f1_score(labels, found) == pytest.approx(best)


def test_validation_rows_leave_the_clients_and_the_held_out_rows_stay():
    whole = synthetic()
    np.testing.assert_array_equal(DATA.held_out.features, whole.test.features)
    kept, taken = ({row.tobytes() for row in s.features} for s in (DATA.train, DATA.validation))
    assert not kept & taken and kept | taken == {row.tobytes() for row in whole.train.features}
    np.testing.assert_allclose(
        np.bincount(DATA.validation.labels), np.bincount(whole.train.labels) / 4, atol=0.5
    )


def test_the_held_out_labels_have_no_say_in_the_threshold():
    labels = DATA.test.labels.copy()
    labels[: len(DATA.held_out)] ^= 1
    flipped = replace(DATA, test=replace(DATA.test, labels=labels))
    true, false = (
        trained(d, job(decision=F1Threshold())).state.history[-1] for d in (DATA, flipped)
    )
    assert true["decision/threshold"] == false["decision/threshold"] != 0
    assert true["validation/f1"] == false["validation/f1"]
    assert true["accuracy"] == pytest.approx(1 - false["accuracy"])


@pytest.mark.slow
def test_the_threshold_is_stored_and_used_by_the_metrics_and_by_predict(small, capsys):
    run = fl_dp.run(*small, "decision=f1", "rounds=1")
    assert "32 of the training rows are set aside" in capsys.readouterr().out
    folder = Path("mlartifacts", run["run_id"].item(), "artifacts")
    table, threshold = pd.read_parquet(folder / "predictions.parquet"), run["decision/threshold"][0]
    cut = 1 / (1 + np.exp(-threshold))
    assert len(table) == 80 and table["prediction"].equals((table["score"] > cut) * 1)
    assert f1_score(table["label"], table["prediction"]) == pytest.approx(run["f1"].item())
    model = fl_dp.load_model(run)
    chances = model.predict_proba(people())[:, 1]
    assert list(model.predict(people()) == "yes") == list(chances > cut) != list(chances > 0.5)
    assert json.loads((folder / "model" / "model.json").read_text())["format"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["dataset.validation_fraction=0"], "raise dataset.validation_fraction"),
        (["dataset.validation_fraction=1e-4"], "none of the 320 training rows"),
        (["dataset.target=site", "dataset.protected=null"], "needs two classes"),
    ],
)
def test_a_threshold_that_cannot_be_chosen_is_refused_before_training(small, settings, message):
    with pytest.raises(fl_dp.FlDpError, match=message):
        fl_dp.run(*small, "decision=f1", *settings)
