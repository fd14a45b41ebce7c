import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import RDPAccountant
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fl_dp.errors import FlDpError
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.plan import Sizes, plan
from fl_dp.federated.run import Run
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.input import Input
from fl_dp.methods.objective import Objective
from fl_dp.methods.output import Output
from fl_dp.methods.output_paper import OutputPaper
from fl_dp.methods.shared_noise import TrustedServer
from fl_dp.methods.solver import minimise
from fl_dp.models.dense import Logistic, Mlp, Svm
from fl_dp.streams import Streams
from tests.accounting.test_calibration import exact_delta
from tests.builders import EQUAL, job, started, synthetic, trained

OUTPUT, OBJECTIVE = Output(2.0, 1.0, 0.05), Objective(2.0, 1.0, 0.05)


def alone(mechanism, epsilon=5.0, **changes):
    return job(epsilon, mechanism=mechanism, **{"nodes": 1, "rounds": 1} | changes)


def test_output_paper_adds_the_published_noise():
    data = synthetic(features=400, classes=10)
    noisy, plain = trained(data, alone(OutputPaper(), 2.0), alone(PrivacyMechanism()))
    sigma = 2 / (300 * 1e-2) * math.sqrt(2 * math.log(1.25 / 1e-5)) / 2.0
    assert np.std(noisy.state.weights - plain.state.weights) == pytest.approx(sigma, rel=0.04)
    five = Run(alone(OutputPaper(), 10.0, rounds=5), data)
    assert (
        five.clients[0].ledger.training.noise_multiplier
        == noisy.clients[0].ledger.training.noise_multiplier
    )
    assert five.plan.assembly.guarantee == "nominal"


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([2, 4]), st.booleans(), st.sampled_from([0.01, 30.0]))
def test_output_stays_within_its_sensitivity_on_neighbouring_data(seed, classes, svm, l2):
    data = synthetic(rows=30, classes=classes, seed=seed)
    data.train.features[0] *= 1e3
    data.train.labels[0] = (data.train.labels[0] + 1) % classes
    run = Run(alone(OUTPUT, l2=l2, model=Svm() if svm else Logistic()), data)
    details, start = run.clients[0].ledger.training.details, run.state.weights
    problem = OUTPUT.problem(
        run.plan.assembly.view, run.data.train, start, run.architecture.loss, details["ridge"]
    )
    blanked = replace(problem, row_weights=problem.row_weights * (np.arange(30) != 0))
    first, second = (minimise(each, details["tolerance"]) for each in (problem, blanked))
    moved = np.linalg.norm(first - second) / details["sensitivity"]
    assert (0.45 if l2 > 1 else 0) <= moved <= 1  # a strong ridge nearly attains the bound


def test_output_adds_the_noise_of_the_analytic_gaussian_mechanism():
    data = synthetic(features=400, classes=10)
    runs = (Run(alone(OUTPUT, 2.0, rounds=4, seed=seed), data) for seed in (0, 1))
    first, second = (run.clients.send(run.broadcast(), None) for run in runs)
    sigma = float(np.std(first - second)) / math.sqrt(2)
    sensitivity = 1.01 * math.sqrt(2) * math.hypot(2, 1) / (300 * (1e-2 + 0.05))
    per_release = sigma / sensitivity / math.sqrt(4)
    assert exact_delta(2.0, per_release * 1.04) < 1e-5 < exact_delta(2.0, per_release * 0.96)


@pytest.mark.parametrize(("mechanism", "classes"), [(OUTPUT, 3), (OBJECTIVE, 2)])
def test_without_noise_the_solvers_find_the_model_of_scikit_learn(mechanism, classes):
    data = synthetic(classes=classes)
    done = trained(data, alone(mechanism, math.inf))
    inputs = np.column_stack([data.train.features, np.ones(300)]).astype(float)
    reference = LogisticRegression(C=1 / (300 * 1e-2), fit_intercept=False, tol=1e-10)
    expected = reference.fit(inputs, data.train.labels).coef_
    found = done.state.weights.reshape(classes, -1)
    np.testing.assert_allclose(found[1:] - found[0] if classes == 2 else found, expected, atol=6e-3)


def test_later_rounds_of_an_exact_solver_build_on_earlier_ones():
    done = trained(synthetic(), alone(OUTPUT, math.inf, rounds=3))
    first, second, third = (metrics["loss"] for metrics in done.state.history)
    assert first > second > third


def test_objective_tilts_the_loss_by_the_noise_that_it_accounts_for():
    """At the minimiser, the gradient of the plain loss is minus the noise."""
    done = trained(synthetic(features=3000), alone(OBJECTIVE, 2.0))
    ledger, train = done.clients[0].ledger.training, done.data.train
    w = np.diff(done.state.weights.reshape(2, -1).astype(float), axis=0)[0]
    inputs = np.column_stack([train.features, np.ones(300)])
    gradient = inputs.T @ (expit(inputs @ w) - train.labels) + 300 * ledger.details["ridge"] * w
    assert gradient.std() == pytest.approx(ledger.noise_multiplier * 2 * math.hypot(2, 1), rel=0.04)


@pytest.mark.parametrize("epsilon", [0.01, 1.0, 100.0, 1e4])
@pytest.mark.parametrize(("model", "curvature"), [(Logistic(), 0.25), (Svm(), 1.0)])
def test_the_three_parts_of_objective_add_up_to_its_budget(epsilon, model, curvature):
    settings = alone(OBJECTIVE, epsilon, rounds=2, model=model)
    ledger = plan(settings, Sizes([300], 3, 21), Streams(0)).clients[0].ledger.training
    ridge, each = ledger.details["ridge"], epsilon / 6  # three classes, two rounds
    jacobian = math.log(1 + curvature * 5 / (300 * ridge))
    # The worst pair of rows, x and -x, makes the tilt a plain Gaussian mechanism.
    tilt = exact_delta(0.99 * each - jacobian, ledger.noise_multiplier)
    solver = ledger.details["output_noise"] / (2 * ledger.details["tolerance"] / ridge)
    assert tilt + exact_delta(0.01 * each, solver) <= 1e-5 / 6


def test_input_noises_rows_and_labels_once():
    data, settings = synthetic(rows=20_000, classes=3), alone(Input(2.0, 0.25), 4.0, rounds=9)
    noised, again = (Run(settings, data).data for _ in range(2))
    np.testing.assert_array_equal(noised.train.features, again.train.features)
    clean = data.with_row_norm(2.0).train.features
    sigma = Run(settings, data).clients[0].ledger.training.noise_multiplier
    assert exact_delta(3.0, sigma) == pytest.approx(1e-5, rel=1e-3)
    spread = sigma * 2 * 2.0
    unshrunk = noised.train.features * (1 + 6 * (spread / 2.0) ** 2)
    assert np.std(unshrunk - clean) == pytest.approx(spread, rel=0.01)
    shifts = np.bincount((noised.train.labels - data.train.labels) % 3)
    np.testing.assert_allclose(shifts[0] / shifts[1:], math.e, rtol=0.06)
    assert np.linalg.norm(noised.test.features, axis=1).max() <= 2.0


def test_client_level_bounds_one_client_and_adds_the_accounted_noise():
    settings = job(
        3.0,
        mechanism=ClientLevel(0.25),
        algorithm=EQUAL,
        nodes=40,
        rounds=10,
        trust=TrustedServer(steps=None),
    )
    data, updates = synthetic(features=999, classes=20), np.zeros((3, 20_000))

    def noisy_mean(updates):
        run = Run(settings, data)
        round = run.server.round(run.state, run.broadcast())
        return run.parts.aggregator.update(updates, round, {})[0]

    noise = noisy_mean(updates[:0])
    sigma = noise.std() * 0.25 * 40
    accountant = RDPAccountant()
    accountant.history = [(sigma, 0.25, 10)]
    assert accountant.get_epsilon(1e-5) == pytest.approx(3.0, rel=0.03)
    updates[0], updates[1] = 1e6, np.nan
    moved = noisy_mean(updates) - noise
    assert np.linalg.norm(moved) * 0.25 * 40 == pytest.approx(1.0)


@pytest.mark.slow
def test_client_level_samples_clients_by_poisson_and_survives_an_empty_round():
    settings = job(mechanism=ClientLevel(0.1), algorithm=EQUAL, nodes=10, rounds=300)
    assert not trained(synthetic(), settings).failure
    (run,) = started(synthetic(), settings)  # since a gate draws for each round only once
    each_round = (replace(run.server.round(run.state), number=number) for number in range(1, 301))
    counts = [len(run.parts.participation.sample(round)) for round in each_round]
    assert 0 in counts
    assert (np.mean(counts), np.var(counts)) == pytest.approx((1.0, 0.9), abs=0.2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mechanism": OUTPUT, "model": Mlp((4,))}, "convex"),
        ({"mechanism": OBJECTIVE, "l2": 0}, "training.l2"),
        ({"mechanism": OutputPaper(), "l2": 0}, "training.l2"),
        ({"mechanism": ClientLevel(1)}, "algorithm.weighting"),
        ({"mechanism": ClientLevel(1), "algorithm": FairFed("equal", 1, 0.1)}, "fairfed"),
        ({"mechanism": ClientLevel(1), "algorithm": EQUAL, "local_metrics": True}, "local models"),
    ],
)
def test_a_combination_with_no_guarantee_is_refused(changes, cause):
    with pytest.raises(FlDpError, match=cause):
        job(**changes)
