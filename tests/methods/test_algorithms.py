import math

import numpy as np
import pytest
from fairlearn.metrics import MetricFrame, true_positive_rate

from fl_dp.federated import rounds
from fl_dp.methods import fairfed
from fl_dp.methods.fairfed import FairFed, gaps
from fl_dp.methods.fedprox import FedProx
from fl_dp.methods.input import Input
from fl_dp.runner.artifacts import privacy_report
from tests.builders import job, started, synthetic, trained

DATA = synthetic(rows=900)


def test_fedprox_holds_clients_near_the_global_model_at_no_cost_in_privacy():
    jobs = [job(rounds=1), *(job(rounds=1, algorithm=FedProx("size", rho)) for rho in (0, 2))]
    plain, loose, held = trained(DATA, *jobs)
    np.testing.assert_array_equal(loose.state.weights, plain.state.weights)
    assert np.linalg.norm(held.state.weights) < 0.5 * np.linalg.norm(plain.state.weights)
    assert held.clients[0].ledger == plain.clients[0].ledger


def test_fairfed_shifts_shares_by_the_gaps_that_fairlearn_finds():
    (done,) = started(DATA, job(math.inf, algorithm=FairFed("size", 0.7, 0.1)))
    progress = rounds.train([done], done.engine)
    next(progress)
    before, train = done.state.memory["aggregator"]["shares"], DATA.train
    guesses = done.architecture.scores(done.state.weights, train.features).argmax(axis=1)

    def difference(rows):
        rates = MetricFrame(
            metrics=true_positive_rate,
            y_true=train.labels[rows],
            y_pred=guesses[rows],
            sensitive_features=train.groups[rows] == DATA.privileged,
        ).by_group
        return rates[False] - rates[True]

    distances = np.abs([difference(c.rows) - difference(slice(None)) for c in done.clients])
    next(progress)
    found = done.state.memory["aggregator"]["shares"]
    np.testing.assert_allclose(found, before - 0.7 * (distances - distances.mean()))


def test_a_client_without_positives_is_judged_by_accuracy():
    histograms = np.array([[[[8, 2], [0, 0]]] * 2, [[[5, 0], [0, 5]]] * 2], float)
    np.testing.assert_allclose(gaps(histograms), [0.1, 0.0])


@pytest.mark.parametrize(
    ("changes", "sensitivity"), [({}, 1), ({"mechanism": Input(1, 0.2)}, 2**0.5)]
)
def test_fairfed_noises_its_counts_and_charges_them_to_the_same_budget(
    changes, sensitivity, monkeypatch
):
    settings = job(2.0, algorithm=FairFed("size", 0.1, 0.25), nodes=300, **changes)
    seen = []
    monkeypatch.setattr(fairfed, "gaps", lambda counts: seen.append(counts) or gaps(counts))
    run, released = trained(DATA, settings), seen[0]
    client = privacy_report(run)["clients"][0]
    sigma = client["statistics"]["noise_multiplier"]
    assert released.std() == pytest.approx(sensitivity * sigma, rel=0.05)
    assert client["statistics"]["epsilon"] == pytest.approx(0.5)
    assert 1.98 <= client["epsilon"] == run.plan.spent[-1] <= 2
    assert client["delta"] == pytest.approx(1e-5)


def test_class_weights_are_divided_by_the_largest_and_favour_their_class():
    jobs = [job(class_weights=weights) for weights in (None, (1, 5), (20, 100))]
    plain, weighted, scaled = trained(DATA, *jobs)
    np.testing.assert_array_equal(weighted.state.weights, scaled.state.weights)
    assert weighted.state.history[-1]["recall"] > plain.state.history[-1]["recall"]
