"""The methods that weight rows by group and label: the constraints, and reweighing."""

import math
from dataclasses import replace

import numpy as np
import pytest
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.linear_model import LogisticRegression

from fl_dp.data.partitions import Iid
from fl_dp.errors import FlDpError
from fl_dp.federated.assembly import check_data
from fl_dp.federated.training import Training
from fl_dp.methods.input import Input
from fl_dp.methods.local import Local
from fl_dp.methods.output import Output
from fl_dp.methods.rate_constraint import Odds, Parity, ascend
from fl_dp.methods.reweigh import Reweigh
from tests.builders import job, synthetic, trained, unequal

DATA = unequal(6000)
GAPS = {Parity: demographic_parity_difference, Odds: equalized_odds_difference}


class ByGroup(Iid):
    def deal(self, data, nodes, generator):
        return np.array_split(np.argsort(data.train.groups, kind="stable"), nodes)


def fitted(data=DATA, epsilon=math.inf, rounds=40, **changes):
    """The run, and its predictions for the training rows."""
    training = Training(0.3, 200, 1, 0, average=0.25)
    settings = job(epsilon, rounds=rounds, training=training, **changes)
    run = trained(data, replace(settings, privacy=replace(settings.privacy, clip_norm=3.0)))
    assert not run.failure
    return run, run.architecture.scores(
        run.server.model(run.state, rounds), data.train.features
    ).argmax(1)


def gap(kind, predictions, data=DATA):
    return GAPS[kind](data.train.labels, predictions, sensitive_features=data.train.groups)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::fairlearn")
@pytest.mark.parametrize("slack", [0.02, 0.1])
def test_without_noise_parity_is_as_accurate_as_fairlearns_reduction(slack):
    data = unequal(3000, groups=2)
    predictions, rows = fitted(data, constraint=Parity(slack, 0.1))[1], data.train
    # Its bound is on a group's distance from the overall rate.
    bound = DemographicParity(difference_bound=slack * np.bincount(rows.groups).max() / len(rows))
    oracle = ExponentiatedGradient(LogisticRegression(), bound)
    oracle.fit(rows.features, rows.labels, sensitive_features=rows.groups)
    expected = oracle._pmf_predict(rows.features)[np.arange(len(rows)), rows.labels].mean()
    assert gap(Parity, predictions, data) == pytest.approx(slack, abs=0.01)
    assert (predictions == rows.labels).mean() == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", GAPS)
@pytest.mark.parametrize(
    ("changes", "within"), [({}, 0.03), ({"partition": ByGroup()}, 0.04), ({"epsilon": 5.0}, 0.06)]
)
def test_three_groups_keep_the_slack_also_under_dp_or_where_clients_lack_some(
    kind, changes, within
):
    assert gap(kind, fitted(**changes)[1]) > 0.2
    assert gap(kind, fitted(constraint=kind(0.05, 0.2), **changes)[1]) < 0.05 + within


def test_parity_is_reached_where_the_inputs_only_hint_at_the_group():
    data = replace(synthetic(6000, 3), groups=("a", "b"))
    hint = data.train.labels + 0.3 * data.train.features[:, 0]
    data.train.groups[:] = hint + np.random.default_rng(0).normal(0, 1.5, 6000) > 0.5
    data.test.groups[:] %= 2
    run, predictions = fitted(data, rounds=80, constraint=Parity(0.02, 0.1))
    assert gap(Parity, predictions, data) < 0.035
    assert min(v for k, v in run.state.history[-1].items() if "_weight/" in k) < 0


def test_a_constraint_that_already_holds_changes_nothing():
    loose, plain = (
        fitted(rounds=5, **changes)[0] for changes in ({"constraint": Odds(1, 0.1)}, {})
    )
    np.testing.assert_allclose(loose.state.weights, plain.state.weights, atol=1e-6)


@given(arrays(float, (4, 2, 5), elements=st.floats(0.05, 1)), st.floats(0, 0.5))
def test_a_step_of_ascent_keeps_the_multipliers_balanced(numbers, slack):
    tilts, rates, gains, sizes = numbers
    moved = ascend(tilts - 0.5, rates, gains, sizes, slack)
    np.testing.assert_allclose((sizes * moved).sum(axis=1), 0, atol=1e-6)
    within = 0.3 + slack * rates
    np.testing.assert_allclose(ascend(0 * tilts, within, gains, sizes, slack), 0, atol=1e-6)


def test_without_noise_reweighing_makes_group_and_label_independent():
    run, rows = fitted(algorithm=Reweigh("size", 0.1))[0], DATA.train
    names = [[f"algorithm/{y}_weight/{g}" for y in ("negative", "positive")] for g in DATA.groups]
    weights = np.vectorize(run.state.history[-1].get)(names)[rows.groups, rows.labels]
    for group in range(3):
        own = rows.groups == group
        assert np.average(rows.labels[own], weights=weights[own]) == pytest.approx(
            rows.labels.mean()
        )
        assert weights[own].mean() == pytest.approx(1)
    oracle = LogisticRegression(C=1e6).fit(rows.features, rows.labels, weights)
    found = run.architecture.scores(run.server.model(run.state, 40), rows.features).argmax(1)
    assert (found == oracle.predict(rows.features)).mean() > 0.98


@pytest.mark.parametrize(
    "method", [{"constraint": Parity(0.1, 0.1)}, {"algorithm": Reweigh("size", 0.1)}]
)
def test_they_are_refused_where_groups_would_leak_or_nothing_would_happen(method):
    for mechanism in (Input(1, 0.2), Output(1, 0.5, 0.01)):
        with pytest.raises(FlDpError, match="needs mechanism=dpsgd"):
            job(mechanism=mechanism, **method)
    with pytest.raises(FlDpError, match="at least 2 rounds"):
        job(rounds=1, **method)
    with pytest.raises(FlDpError, match=r"set dataset\.protected"):
        check_data(job(**method), job(**method).assembly, replace(DATA, groups=()))
    with pytest.raises(FlDpError, match="global model"):
        job(algorithm=Local("size"), constraint=Parity(0.1, 0.1))
