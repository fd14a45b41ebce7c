"""The manual's script works out each mechanism's ε from privacy.json, without importing fl_dp."""

import json
import math
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import dp_accounting
import pytest

from fl_dp.extend import DpSgd, SampledGaussian, WholeRun
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.run import Run
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.dpsgd_flamby import DpSgdFlamby
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.input import Input
from fl_dp.methods.objective import Objective
from fl_dp.methods.output import Output
from fl_dp.methods.private_schema import schema_entry
from fl_dp.methods.shared_noise import SecureSum
from fl_dp.runner.artifacts import privacy_report
from tests.builders import EQUAL, budget, job, synthetic
from tests.correlated import DpFtrl

PAGE = (Path(__file__).parents[2] / "docs" / "privacy.md").read_text("utf-8")
(SCRIPT,) = [b for b in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "dp_accounting" in b]
# Runs the script for each file, in one process in which fl_dp cannot be imported.
FOR_EACH_FILE = """
import sys
sys.modules["fl_dp"] = None
script, *files = sys.argv[1:]
for file in files:
    sys.argv[1] = file
    exec(script, {})
"""
PLD, FAIR = budget(2.0, accountant="pld"), FairFed("size", 0.1, 0.2)


@dataclass(frozen=True)
class Stated(DpSgd):
    def cost(self, job, schedule, classes):
        def event(sigma):
            return dp_accounting.SingleEpochTreeAggregationDpEvent(sigma, [7] * job.rounds)

        return WholeRun(event, SampledGaussian(schedule.sample_rate, schedule.steps))


JOBS = {
    "dpsgd": {"privacy": PLD},
    "rdp": {},
    "basic": {"privacy": replace(PLD, composition="basic"), "algorithm": FAIR},
    "joint": {"privacy": PLD, "algorithm": FAIR, "calibration": "auto"},
    "fixed noise": {"privacy": replace(PLD, noise_multiplier=1.5), "calibration": "auto"},
    "secure sum": {"privacy": PLD, "trust": SecureSum(steps=9, colluders=1, dropouts=0)},
    "bands": {"privacy": PLD, "mechanism": DpSgd(bands=3), "calibration": "auto"},
    "tree": {"privacy": PLD, "mechanism": DpFtrl(), "algorithm": FAIR},
    "stated": {"privacy": PLD, "mechanism": Stated(), "calibration": "auto"},
    "clients": {"privacy": PLD, "mechanism": ClientLevel(0.3, bands=2), "algorithm": EQUAL},
    "flamby": {"privacy": PLD, "mechanism": DpSgdFlamby()},
    "output": {"mechanism": Output(1, 1, 0.1), "calibration": "auto"},
    "input": {"mechanism": Input(1.0, 0.3)},
    "objective": {"mechanism": Objective(1, 1, 0.1), "calibration": "auto"},
    "schema": {"epsilon": 1.0, "earlier": (schema_entry(3.0, 1e-5),)},
    "bands after a schema": {
        "privacy": PLD,
        "mechanism": DpSgd(bands=3),
        "calibration": "auto",
        "earlier": (replace(schema_entry(0.5, 2e-6), rows="training"),),
    },
    "none": {"mechanism": PrivacyMechanism()},
}


def test_the_script_finds_each_logged_epsilon():
    logged = {}
    for name, changes in JOBS.items():
        report = privacy_report(Run(job(rounds=3, **changes), synthetic()))
        Path(name).write_text(json.dumps(report, allow_nan=False))
        logged[name] = report["epsilon"] or math.inf
        terms = [term for account in report["accounts"] for term in account]
        assert all(term["event"] or not term["epsilon"] for term in terms) != (name == "objective")
        deltas = [sum(t["times"] * t["delta"] for t in account) for account in report["accounts"]]
        assert max(deltas) == pytest.approx(report["delta"])

    line = [sys.executable, "-c", FOR_EACH_FILE, SCRIPT, *JOBS]
    printed = subprocess.run(line, capture_output=True, text=True, check=True).stdout.split()
    for (name, epsilon), found in zip(logged.items(), map(float, printed), strict=True):
        assert 0.98 * epsilon <= found <= 1.001 * epsilon, name
