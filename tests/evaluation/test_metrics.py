import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from fairlearn import metrics as fairlearn
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from fl_dp.evaluation.evaluator import Evaluator, HeldOut
from fl_dp.evaluation.fairness import differential_fairness
from fl_dp.models.losses import CrossEntropy
from tests.builders import synthetic


def measured(data, guesses):
    """For a model that gives its guess three times the odds of each other class."""
    held_out = HeldOut.of(data, CrossEntropy(), np.asarray)
    summary = Evaluator().summarise(np.log(3) * np.eye(len(data.classes))[guesses][None], held_out)
    return Evaluator().metrics({name: each[0] for name, each in summary.items()}, held_out)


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
        *("precision", "fairness/tpr/c", "fairness/eor/a", "fairness/eor/b", "fairness/eor/c")
    }
    assert (found["f1"], found["classes_predicted"]) == (0, 1)
