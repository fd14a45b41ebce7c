"""What a run declares, added up again by Google's accountant."""

import math

import pytest

from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.run import Run
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.output import Output
from fl_dp.methods.output_paper import OutputPaper
from tests.builders import EQUAL, job, synthetic

dp_accounting = pytest.importorskip("dp_accounting")


def by_pld(ledger):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(ledger.event()).get_epsilon(ledger.delta() or 1e-5)


@pytest.mark.parametrize(
    ("changes", "least"),
    [
        ({}, 0.85),
        ({"algorithm": FairFed("size", 0.1, 0.5)}, 0.65),  # either half alone stays under 0.5
        ({"mechanism": ClientLevel(0.5), "algorithm": EQUAL}, 0.85),
        ({"mechanism": Output(1, 1, 0.1)}, 0.999),
    ],
)
def test_a_clients_events_together_stay_within_what_its_ledger_says(changes, least):
    ledger = Run(job(2.0, rounds=4, **changes), synthetic()).clients[0].ledger
    assert least <= by_pld(ledger) / ledger.epsilon() <= 1.001


def test_a_run_without_a_proof_declares_no_finite_event():
    plain, nominal = (
        Run(job(mechanism=mechanism), synthetic()).clients[0].ledger
        for mechanism in (PrivacyMechanism(), OutputPaper())
    )
    assert by_pld(plain) == math.inf
    assert not dp_accounting.pld.PLDAccountant().supports(nominal.event())
