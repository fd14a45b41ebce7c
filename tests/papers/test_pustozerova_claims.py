"""The verdicts on Pustozerova et al. 2023, for invented results."""

import math
from itertools import product

import pytest

from fl_dp.papers.pustozerova import report
from fl_dp.papers.pustozerova.claims import CLAIMS
from fl_dp.papers.pustozerova.results import Results
from fl_dp.papers.verdicts import verdict
from tests.papers.invented import Fault, grid, verdicts_in

SGD, OUTPUT, LOCAL = "dpsgd", "output_paper", "local/accuracy_mean"
BUDGETS, WITHOUT_DP = (0.1, 1, 10, 100, 1000, 10000), 0.8
# The utility loss at each budget, after the better number of rounds.
LOSSES = {
    ("loan", SGD): (0.6, 0.45, 0.25, 0.15, 0.1, 0.08),
    ("loan", OUTPUT): (0.8, 0.78, 0.7, 0.4, 0.04, 0.02),
    ("purchase", SGD): (0.85, 0.8, 0.75, 0.35, 0.1, 0.08),
    ("purchase", OUTPUT): (0.97, 0.96, 0.95, 0.8, 0.04, 0.02),
}


def as_claimed(dataset, like=None):
    """Settings and metrics for which all the claims about the dataset `like` are true."""
    for nodes, rounds in product((2, 4, 8, 16, 32), (1, 5)):
        shared = {"dataset": dataset, "tune": "none", "nodes": nodes, "rounds": rounds}
        yield shared | {"mechanism": "none", "epsilon": math.inf}, {"accuracy": WITHOUT_DP}
        for mechanism in (SGD, OUTPUT):
            for epsilon, least in zip(BUDGETS, LOSSES[like or dataset, mechanism], strict=True):
                better = 5 if mechanism == SGD and epsilon >= 100 else 1
                accuracy = WITHOUT_DP * (1 - (least if rounds == better else least + 0.02))
                settings = shared | {"mechanism": mechanism, "epsilon": epsilon}
                metrics = {"accuracy": accuracy, LOCAL: accuracy - 0.01}
                yield settings | {"privacy.composition": "basic"}, metrics
                if (mechanism, rounds) == (SGD, 5):
                    yield settings | {"privacy.composition": "tight"}, metrics


def fault(mechanism, epsilon, value, metric="accuracy", **where):
    return Fault({"mechanism": mechanism, "epsilon": epsilon, "nodes": 8, **where}, metric, value)


def comparisons(name, *faults):
    (claim,) = (claim for claim in CLAIMS if claim.id == name)
    dataset = "purchase" if name == "P7" else "loan"
    return list(claim.test([Results(grid(as_claimed(dataset), faults), dataset)]))


FAULTS = {
    "P1 output wins at ε=100, after five rounds": fault(OUTPUT, 100, 0.75, rounds=5),
    "P2 DP-SGD wins at ε=1000": fault(SGD, 1000, 0.79),
    "P3 five rounds win": fault(OUTPUT, 10000, 0.8, rounds=5),
    "P4 five rounds win at ε=10": fault(SGD, 10, 0.65, rounds=5),
    "P4 one round wins at ε=100": fault(SGD, 100, 0.7, rounds=1),
    "P5 the local models win": fault(OUTPUT, 0.1, 0.2, LOCAL, rounds=5),
    "P6 DP-SGD loses 35% at ε=1": fault(SGD, 1, 0.52),
    "P6 DP-SGD loses 40% at ε=10": fault(SGD, 10, 0.48),
    "P6 output loses 55% at ε=10": fault(OUTPUT, 10, 0.36),
    "P7 DP-SGD loses 55% at ε=10": fault(SGD, 10, 0.36),
    "P7 DP-SGD loses 55% at ε=100": fault(SGD, 100, 0.36),
    "P7 output loses 85% at ε=10": fault(OUTPUT, 10, 0.12),
    "P7 output loses 95% at ε=100": fault(OUTPUT, 100, 0.04),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", FAULTS)
def test_one_contrary_cell_refutes_a_claim_unless_its_seeds_disagree(case):
    name, contrary = case.split()[0], FAULTS[case]
    assert verdict(comparisons(name, contrary)) == "does not hold"
    assert verdict(comparisons(name, contrary._replace(noisy=True))) == "inconclusive"


def test_utility_loss_is_relative_to_the_accuracy_without_dp():
    found = comparisons("P6", fault(SGD, 1, 0.504))
    (failed,) = (each for each in found if each.verdict != "holds")
    assert failed.what == "loan, 8 nodes, ε = 1: dpsgd's loss, claimed 0.4 to 0.5"
    assert failed.value.startswith("0.370") and failed.verdict == "does not hold"


@pytest.mark.slow
def test_true_claims_hold_and_other_data_and_tight_composition_are_judged_apart(monkeypatch):
    points = [*as_claimed("loan"), *as_claimed("purchase")]
    points += as_claimed("purchase_synthetic", like="purchase")
    faults = [
        fault(SGD, 10, 0.7, dataset="loan", **{"privacy.composition": "tight"}),
        fault(SGD, 1000, 0.79, dataset="purchase_synthetic", rounds=5),
    ]
    monkeypatch.setattr(report, "find_grid", lambda *_: grid(points, faults))
    monkeypatch.setattr(report.figures, "charts", lambda _: [])
    assert verdicts_in(report.sections(None)) == {
        **{f"P{number}": "holds" for number in range(1, 8)},
        "P4 (tight composition)": "does not hold",
        **{f"P{number} (purchase_synthetic)": "holds" for number in (1, 3, 4, 5)},
        "P2 (purchase_synthetic)": "does not hold",
        "P4 (purchase_synthetic, tight composition)": "holds",
    }


def test_only_the_real_purchase_data_counts_for_p7():
    synthetic = grid(as_claimed("purchase_synthetic", like="purchase"))
    assert verdict(list(CLAIMS[6].test([Results(synthetic, "purchase_synthetic")]))) == "not run"
