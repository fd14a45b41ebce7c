"""The verdicts on Amiri et al. 2022, for invented results."""

import math
from itertools import product
from types import SimpleNamespace

import pytest

from fl_dp.papers.amiri import report
from fl_dp.papers.amiri.claims import CLAIMS
from fl_dp.papers.amiri.scheme import Scheme
from fl_dp.papers.verdicts import verdict
from tests.papers.invented import RISE, Curves, Fault, grid, verdicts_in

NO_DP = math.inf
DFBA, GEI, EOR = "fairness/dfba", "fairness/gei", "fairness/eor/"
IID, CENTRAL = {"partition": "iid", "nodes": 15}, {"partition": "iid", "nodes": 1}


def alpha(value):
    return {"partition": "dirichlet", "partition.alpha": value, "nodes": 15}


def as_claimed(weighting="equal", decision="argmax"):
    """Settings and metrics for which all eleven claims are true."""
    skews = [(0, CENTRAL), (0, IID), (1, alpha(100)), (2, alpha(1)), (3, alpha(0.1))]
    for (skew, clients), (privacy, epsilon) in product(skews, enumerate([NO_DP, 100, 10, 1])):
        harm = privacy + skew if privacy else 0
        federated_dfba = -0.5 if privacy else 0.5 - 0.1 * skew
        settings = clients | {
            "mechanism": "dpsgd" if privacy else "none",
            "epsilon": epsilon,
            "algorithm.weighting": weighting,
            "decision": decision,
            "dataset": "census",
        }
        metrics = {
            "f1": 0.6 - 0.01 * harm,
            "roc_auc": 0.9 - 0.01 * harm,
            "recall": 0.5 - 0.05 * harm,
            "precision": 0.5 + 0.01 * privacy,
            GEI: 0.1 + 0.01 * privacy,
            DFBA: 0.1 * privacy if clients is CENTRAL else federated_dfba,
            f"{EOR}Asian": 0.9 - 0.02 * harm,
            f"{EOR}Black": 0.9 - 0.04 * harm,
            f"{EOR}Other": 0.9 - 0.06 * harm,
            RISE: 3,
        }
        yield settings, metrics


def fault(clients, epsilon, metric, value):
    return Fault(clients | {"epsilon": epsilon}, metric, value)


def judge(name, *faults):
    (claim,) = (claim for claim in CLAIMS if claim.id == name)
    return verdict(list(claim.test(Scheme(grid(as_claimed(), faults), "dirichlet", "equal"))))


# One for each clause of each claim.
FAULTS = {
    "A1 F1 is highest at ε=1": fault(alpha(1), 1, "f1", 0.7),
    "A2 recall does not fall": fault(IID, 1, "recall", 0.6),
    "A2 precision falls at ε=10": fault(alpha(100), 10, "precision", 0.45),
    "A3 skew raises F1": fault(alpha(0.1), 10, "f1", 0.6),
    "A3 skew raises recall": fault(alpha(0.1), 100, "recall", 0.5),
    "A4 skew lowers F1": fault(alpha(100), NO_DP, "f1", 0.57),
    "A4 skew raises F1": fault(alpha(0.1), NO_DP, "f1", 0.63),
    "A5 skew slows training": fault(alpha(1), 10, RISE, 8),
    "A6 GEI falls": fault(alpha(0.1), 100, GEI, 0.09),
    "A7 DFBA is negative without DP": fault(IID, NO_DP, DFBA, -0.1),
    "A7 DFBA is positive with DP": fault(alpha(1), 1, DFBA, 0.1),
    "A8 Asian's gap shrinks": fault(IID, 1, f"{EOR}Asian", 0.93),
    "A8 Black's gap grows most": fault(IID, 1, f"{EOR}Black", 0.6),
    "A8 Asian's gap outgrows Black's": fault(IID, 1, f"{EOR}Asian", 0.75),
    "A9 IID is worse under DP": fault(IID, 10, f"{EOR}Other", 0.3),
    "A9 skew matters without DP": fault(alpha(0.1), NO_DP, f"{EOR}Black", 0.7),
    "A10 DFBA falls": fault(CENTRAL, 1, DFBA, -0.1),
    "A10 GEI falls": fault(CENTRAL, 1, GEI, 0.05),
    "A11 DFBA rises without DP": fault(alpha(0.1), NO_DP, DFBA, 0.6),
    "A11 DFBA moves under DP": fault(alpha(0.1), 1, DFBA, -0.35),
}


@pytest.mark.parametrize("name", [f"A{number}" for number in range(1, 12)])
def test_a_true_claim_holds(name):
    assert judge(name) == "holds"


@pytest.mark.slow
@pytest.mark.parametrize("case", FAULTS)
def test_one_contrary_cell_refutes_a_claim_unless_its_seeds_disagree(case):
    name, contrary = case.split()[0], FAULTS[case]
    assert judge(name, contrary) == "does not hold"
    assert judge(name, contrary._replace(noisy=True)) == "inconclusive"


def test_a_step_that_raises_f1_refutes_a1_but_an_uncertain_step_is_left_out():
    rise = fault(IID, 10, "f1", 0.595)
    assert judge("A1", rise) == "does not hold"
    assert judge("A1", rise._replace(noisy=True)) == "holds"


@pytest.mark.slow
def test_each_variant_is_judged_on_its_own_runs_and_metric(monkeypatch):
    ablation = [*as_claimed("equal", "f1"), *as_claimed("size")]
    grids = {
        "amiri2022": grid(as_claimed(), [fault(alpha(1), NO_DP, "roc_auc", 0.95)]),
        "amiri2022_ablation": grid(
            ablation,
            [
                fault(IID | {"decision": "f1"}, 100, GEI, 0.05),
                fault(alpha(0.1) | {"algorithm.weighting": "size"}, 1, DFBA, -0.2),
            ],
        ),
    }
    monkeypatch.setattr(report.Study, "load", lambda store: SimpleNamespace(store=store))
    monkeypatch.setattr(report, "find_grid", lambda study, _: grids[study.store.experiment])
    found = verdicts_in(report.sections(SimpleNamespace(store=Curves("amiri2022"))))
    assert len(found) == 11 + 3 + 10 + 8
    assert {name: each for name, each in found.items() if each != "holds"} == {
        "A4 (in AUC)": "does not hold",
        "A6 (chosen threshold)": "does not hold",
        "A11 (per class, weighted by size)": "does not hold",
        **{f"A{number} (Dir(αq), equal sizes)": "not run" for number in (3, 4, 9, 11)},
    }
