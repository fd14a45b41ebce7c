import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from fairlearn import metrics as fairlearn
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sklearn

from fl_dp.arrays import fetch
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.fairness import differential_fairness
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.metric import values_of
from fl_dp.models.losses import CrossEntropy
from fl_dp.tasks.classification import Classification
from tests.builders import synthetic


def measured(data, guesses, scores=None, put=np.asarray):
    """By default, for a model that gives its guess three times the odds of each other class."""
    scores = np.log(3) * np.eye(len(data.classes))[guesses] if scores is None else scores
    held_out = HeldOut.of(data, data.test, CrossEntropy(), put, Classification())
    both = put(np.stack([-scores, scores])), put(np.stack([0 * guesses, guesses]))
    summary = fetch(Evaluator().summarise(*both, held_out))
    return Evaluator().metrics({name: each[1] for name, each in summary.items()}, held_out)


@pytest.mark.parametrize("put", [np.asarray, torch.tensor], ids=["numpy", "torch"])
@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([2, 4]), st.sampled_from([9, 200]))
def test_ranking_metrics_are_those_of_scikit_learn_with_ties_too(put, seed, classes, distinct):
    data, guesses = guessed(seed, classes)
    labels, groups, own = data.test.labels, data.test.groups, np.eye(classes)[data.test.labels]
    scores = own + np.random.default_rng(seed).normal(size=own.shape)
    scores = scores[np.arange(200) % distinct]
    found, chances = measured(data, guesses, scores, put), softmax(scores, axis=1)
    columns = slice(1, 2) if classes == 2 else slice(None)
    expected = {
        "roc_auc": sklearn.roc_auc_score(own[:, columns], chances[:, columns]),
        "average_precision": sklearn.average_precision_score(own[:, columns], chances[:, columns]),
        "balanced_accuracy": sklearn.balanced_accuracy_score(labels, guesses),
        "fairness/accuracy/b": sklearn.accuracy_score(labels[groups == 1], guesses[groups == 1]),
        "fairness/roc_auc/b": sklearn.roc_auc_score(own[groups == 1, 1], chances[groups == 1, 1]),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("put", [np.asarray, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("classes", [2, 4])
def test_the_fast_path_agrees_with_each_metrics_one_definition(put, classes):
    data, guesses = guessed(1, classes)
    data, labels, task = replace(data, named_positive=True), data.test.labels, Classification()
    scores = np.eye(classes)[labels] + np.random.default_rng(0).normal(size=(200, classes))
    columns = {"label": labels, "prediction": guesses, "score": softmax(scores, axis=1)[:, 1]}
    groups = {name: np.flatnonzero(data.test.groups == i) for i, name in enumerate(data.groups)}
    defined = values_of(task.metrics, task.predicted_rows(columns, True), groups)
    fast = measured(data, guesses, scores, put)
    assert fast["calibration/slope"] == pytest.approx(defined.pop("calibration/slope"), rel=2e-3)
    assert len(defined) == 9 + 3 * 3
    assert {name: fast[name] for name in defined} == pytest.approx(defined, abs=1e-9)


def guessed(seed, classes):
    data = synthetic(classes=classes, seed=seed % 3)
    generator = np.random.default_rng(seed)
    wrong = generator.random(200) < generator.random()
    return data, np.where(wrong, generator.integers(0, classes, 200), data.test.labels)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from([2, 5]))
def test_utility_is_that_of_scikit_learn(seed, classes):
    data, guesses = guessed(seed, classes)
    found, labels = measured(data, guesses), data.test.labels
    expected = sklearn.precision_recall_fscore_support(
        labels, guesses, average="binary" if classes == 2 else "macro", zero_division=np.nan
    )
    assert [found[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    assert found["accuracy"] == sklearn.accuracy_score(labels, guesses)
    probabilities = (1 + 2 * np.eye(classes)[guesses]) / (classes + 2)
    expected = sklearn.log_loss(labels, probabilities, labels=range(classes))
    assert found["loss"] == pytest.approx(expected)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([2, 3]))
def test_fairness_is_that_of_fairlearn_and_of_the_definitions(seed, classes):
    data, guesses = guessed(seed, classes)
    found = measured(replace(data, privileged=1), guesses)
    y, guess, groups = (data.test.labels == 1) * 1, (guesses == 1) * 1, data.test.groups
    for name in ("equalized_odds_difference", "demographic_parity_difference"):
        expected = getattr(fairlearn, name)(y, guess, sensitive_features=groups)
        assert found[f"fairness/{name}"] == pytest.approx(expected)
    rates = {
        "tpr": fairlearn.true_positive_rate,
        "fpr": fairlearn.false_positive_rate,
        "selection_rate": fairlearn.selection_rate,
    }
    for (name, rate), (index, group) in itertools.product(rates.items(), enumerate("abc")):
        expected = rate(y[groups == index], guess[groups == index])
        assert found[f"fairness/{name}/{group}"] == pytest.approx(expected)
    assert found["fairness/eor/c"] == pytest.approx(
        found["fairness/tpr/c"] / found["fairness/tpr/b"]
    )

    benefits = guess - y + 1
    assert found["fairness/gei"] == pytest.approx(
        np.mean((benefits / benefits.mean()) ** 2 - 1) / 2
    )

    def unfairness(outcome):
        p = [(outcome[groups == g].sum() + 0.5) / (np.sum(groups == g) + 1) for g in range(3)]
        pairs = itertools.permutations(p, 2)
        return max(max(math.log(a / b), math.log((1 - a) / (1 - b))) for a, b in pairs)

    assert found["fairness/dfba"] == pytest.approx(unfairness(guess) - unfairness(y))


def test_differential_fairness_of_the_census_table():
    positives, negatives = np.array([[16398, 801, 600, 197], [193844, 23364, 6641, 6621]])
    assert differential_fairness(positives, positives + negatives) == pytest.approx(
        1.0518, abs=1e-4
    )


def test_what_is_undefined_is_nan():
    data = synthetic()
    data.test.labels[data.test.groups == 2] = 0
    found = measured(data, np.zeros(200, int))
    assert {name for name, value in found.items() if math.isnan(value)} == {
        *("precision", "fairness/tpr/c", "fairness/eor/a", "fairness/eor/b", "fairness/eor/c"),
        *("fairness/roc_auc/c", "calibration/slope"),
    }
    assert (found["f1"], found["classes_predicted"]) == (0, 1)
