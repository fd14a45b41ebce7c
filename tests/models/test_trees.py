"""Boosted trees are a model like any other: they predict, and are saved and loaded."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import fl_dp
from fl_dp import FlDpError
from fl_dp.data.dataset import Split
from fl_dp.engines.trees import ensemble_of, grow_trees
from fl_dp.models.losses import CROSS_ENTROPY, softmax
from fl_dp.models.trees import FittedTrees, Forest
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.streams import Streams
from tests.stored import artifact
from tests.tasks.test_outcomes import cohort

TREES = "model=trees", "mechanism=none", "nodes=1", "rounds=1"
CLASS = "dataset.target=died dataset.drop=days"
TIME = "dataset.target=days dataset.event=died"
TASKS = pytest.mark.parametrize(
    "task", [CLASS, "dataset.target=pressure", TIME], ids=["class", "quantity", "time"]
)

INPUTS = np.random.default_rng(0).normal(size=(900, 4)).round(1).astype(np.float32)
SIGNAL = INPUTS[:, 0] * INPUTS[:, 1] + INPUTS[:, 2]


@pytest.fixture
def table(small):
    cohort().to_csv("cohort.csv", index=False)
    return "dataset=table", "dataset.path=cohort.csv", *TREES


def held_out(run):
    """Return a run's stored predictions, and the raw rows that they are for."""
    stored = pd.read_parquet(artifact(run["run_id"].item(), "predictions.parquet"))
    return stored, pd.read_csv("cohort.csv").iloc[stored["row"]]


def assert_predicts_what_was_stored(run):
    stored, rows = held_out(run)
    model = fl_dp.load_model(run)
    predicted = model.predict(rows)
    if model.classes:
        assert list(predicted) == [model.classes[index] for index in stored["prediction"]]
        predicted = model.predict_proba(rows)[:, 1]
    assert stored["score"].nunique() > 20
    np.testing.assert_allclose(predicted, stored["score"], rtol=1e-5)


def split(labels, blank=None):
    return Split(INPUTS, labels, np.zeros(len(labels), int), blank=blank)


def grown(rows, outputs=2, indices=None):
    indices = np.arange(len(rows)) if indices is None else indices
    return grow_trees(Forest((4,), outputs, CROSS_ENTROPY), rows, indices, Streams(0))


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_the_copied_trees_give_scikit_learns_own_predictions(classes):
    if classes:
        labels = np.digitize(SIGNAL, [-0.3, 0.6][: classes - 1])
        booster = HistGradientBoostingClassifier(max_iter=20).fit(INPUTS[:600], labels[:600])
        predict = booster.decision_function
    else:
        booster = HistGradientBoostingRegressor(max_iter=20).fit(INPUTS[:600], SIGNAL[:600])
        predict = booster.predict
    expected = predict(INPUTS).reshape(len(INPUTS), -1)
    np.testing.assert_allclose(ensemble_of(booster, INPUTS[:1]).sums(INPUTS), expected, atol=1e-12)


def test_an_input_that_equals_a_threshold_goes_where_scikit_learn_sends_it():
    booster = HistGradientBoostingRegressor(max_iter=3).fit([[0], [1]] * 50, [0.0, 1.0] * 50)
    between = np.array([[0.5]], np.float32)
    assert ensemble_of(booster, INPUTS[:1, :1]).sums(between).item() == booster.predict(between)


def test_a_booster_that_predicts_otherwise_than_its_copy_is_refused():
    class Shifted(HistGradientBoostingRegressor):
        def predict(self, inputs):
            return super().predict(inputs) + 0.01

    for booster in (Shifted(max_iter=2).fit(INPUTS, SIGNAL), object()):
        with pytest.raises(FlDpError, match="cannot read the trees of scikit-learn"):
            ensemble_of(booster, INPUTS)


def test_a_class_that_no_training_row_has_keeps_its_place_and_is_never_predicted():
    labels = np.where(SIGNAL > 0, 2, 0)
    probabilities = softmax(grown(split(labels), outputs=3).scores(INPUTS))
    assert (probabilities.argmax(axis=1) == labels).mean() > 0.9
    assert probabilities[:, 1].max() < 1e-8


def test_blank_rows_change_nothing():
    blank = np.arange(len(INPUTS)) % 3 == 0
    labels = np.where(blank, 0, SIGNAL > 0)
    without = grown(split(labels), indices=np.flatnonzero(~blank))
    np.testing.assert_array_equal(
        grown(split(labels, blank)).scores(INPUTS), without.scores(INPUTS)
    )


@pytest.mark.parametrize(
    ("name", "value"), [("children", 0), ("children", 10**6), ("columns", 4), ("roots", -1)]
)
def test_damaged_trees_are_refused_before_they_are_walked(name, value):
    description, arrays = grown(split(1 * (SIGNAL > 0))).export()
    arrays[name][0] = value
    with pytest.raises(FlDpError, match="trees are damaged"):
        FittedTrees.from_export(description, arrays).scores(INPUTS)


@pytest.mark.slow
@TASKS
def test_the_loaded_trees_give_the_runs_held_out_predictions(table, task):
    assert_predicts_what_was_stored(fl_dp.run(*table, *task.split()))


@pytest.mark.slow
def test_the_loaded_trees_keep_their_threshold(table):
    assert_predicts_what_was_stored(fl_dp.run(*table, *CLASS.split(), "decision=f1"))


@pytest.mark.slow
@TASKS
@pytest.mark.parametrize("folds", ["dataset.folds=null", "dataset.folds=3"])
def test_an_interrupted_job_ends_with_the_same_trees(table, task, folds, monkeypatch):
    def gone(*_, **__):
        raise ConnectionError("the server is gone")

    settings = *table, *task.split(), folds
    with monkeypatch.context() as patch, pytest.raises(FlDpError, match="server is gone"):
        patch.setattr(MlflowClient, "log_artifacts", gone)
        fl_dp.run(*settings)
    (path,) = Path("multirun").rglob("*.npz")
    saved = Checkpoint.load(path)
    assert len(saved.state.history) == 1 and not saved.state.weights.any()
    # Up to 625961c, a checkpoint had the held-out scores here.
    replace(saved, state=replace(saved.state, weights=np.ones(600, np.float32))).save(path)

    resumed, whole = fl_dp.run(*settings), fl_dp.run(*settings, "tracking.experiment=whole")
    stored, rows = held_out(resumed)
    pd.testing.assert_frame_equal(stored, held_out(whole)[0])
    predicted = fl_dp.load_model(resumed).predict(rows)
    assert list(predicted) == list(fl_dp.load_model(whole).predict(rows))
    if "fold" not in stored:
        assert_predicts_what_was_stored(resumed)


@pytest.mark.slow
def test_with_folds_the_stored_trees_are_those_that_saw_every_row(table):
    run = fl_dp.run(*table, "dataset.target=pressure", "dataset.folds=3")
    stored, rows = held_out(run)
    seen = np.mean((fl_dp.load_model(run).predict(rows) - stored["target"]) ** 2)
    unseen = np.mean((stored["prediction"] - stored["target"]) ** 2)
    assert unseen == pytest.approx(run["mse"].item(), rel=1e-4) and seen < 0.95 * unseen


@pytest.mark.slow
def test_stored_trees_are_plain_arrays_without_dp_and_are_never_exported(table):
    run = fl_dp.run(*table, *TIME.split())
    folder = artifact(run["run_id"].item(), "model")
    assert {file.name for file in folder.iterdir()} == {"MLmodel", "model.json", "weights.npz"}
    with np.load(folder / "weights.npz", allow_pickle=False) as arrays:
        assert {array.dtype.kind for array in arrays.values()} == {"f", "i"}
    assert json.loads((folder / "model.json").read_bytes())["model"]["trees"] == "hazards"
    model = fl_dp.load_model(folder)
    assert repr(model).endswith("risks over time, no DP>")
    with pytest.raises(FlDpError, match="no PyTorch module"):
        model.module()
    for force in (False, True):
        with pytest.raises(FlDpError, match="cannot be exported, even by force"):
            fl_dp.export(run, "out", force=force)
    assert not Path("out").exists()
