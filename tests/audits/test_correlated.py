"""The canary audit of correlated noise, with faults that are planted in the engine."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.canary import audited
from fl_dp.accounting.correlation import Cycle
from fl_dp.audits.canary import Canary
from fl_dp.engines import correlated_steps
from fl_dp.engines.recurrence import correlate
from fl_dp.extend import Algorithm, DpSgd, SecureSum
from fl_dp.federated.training import Training
from fl_dp.models.dense import Mlp
from tests.builders import budget, job, synthetic
from tests.correlated import DpFtrl

DATA = replace(synthetic(3000), person="who", cells=pd.DataFrame({"who": np.arange(3000) // 2}))
MECHANISMS = {"bands": DpSgd(bands=4), "tree": DpFtrl()}
KINDS = {
    "plain": {},
    "Adam": {"training": Training(0.01, 256, 1, 0.0, optimizer="adam")},
    "people": {"privacy": replace(budget(2.0), unit="person")},
    "participation": {"algorithm": Algorithm("size", participation=0.7)},
    "secure sum": {"trust": SecureSum(colluders=1, dropouts=0, steps=None)},
}
FAULTS = {
    "independent noise": lambda fresh, kept, steps: fresh,
    "no memory of the last round": lambda fresh, kept, steps: correlate(
        fresh, kept.mul_(1.0 * (steps[0][1] % (steps[0][0].steps // 5) > 0)), steps
    ),
    "the same noise for all clients": lambda fresh, kept, steps: correlate(
        fresh[:1].expand_as(fresh), kept, steps
    ),
}


def canary_job(mechanism, **changes):
    settings = {"audit": Canary(2000), "model": Mlp((32,)), "rounds": 5, "batch_size": 256}
    return job(2.0, mechanism=MECHANISMS[mechanism], **settings | changes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_an_honest_run_passes(mechanism, kind):
    found = audited(canary_job(mechanism, **KINDS[kind]), DATA, "honest")
    assert found["verdict"] == "passed" and found["noise_ratio"] == pytest.approx(1, abs=0.04)
    assert found["pull_ratio"] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_too_little_noise_and_no_clipping_fail(mechanism):
    quiet = audited(canary_job(mechanism), DATA, "half the noise")
    assert quiet["verdict"] == "failed" and quiet["noise_ratio"] == pytest.approx(0.5, abs=0.05)
    assert audited(canary_job(mechanism), DATA, "no clipping")["verdict"] == "failed"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_another_correlation_than_the_ledgers_fails(mechanism, fault, monkeypatch):
    monkeypatch.setattr(correlated_steps, "correlate", FAULTS[fault])
    assert audited(canary_job(mechanism), DATA, "honest")["verdict"] == "failed"


def test_a_sensitivity_that_is_understated_is_refuted_by_the_attack(monkeypatch):
    """The noise is then just as the ledger says, so only the bound on ε can show the fault."""
    honest = Cycle.sensitivity
    monkeypatch.setattr(Cycle, "sensitivity", lambda cycle, steps: honest(cycle, steps) / 3)
    found = audited(canary_job("tree"), DATA, "honest")
    assert found["noise_ratio"] == pytest.approx(1, abs=0.04)
    assert found["verdict"] == "failed" and found["epsilon_lower"] > 2
