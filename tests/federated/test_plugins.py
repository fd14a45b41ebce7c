"""The mistakes that a method's author makes are refused by name, and the documented road works."""

import re
import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import fl_dp
from fl_dp import extend
from fl_dp.extend import Controller, DpSgd, Evaluator, Metric, SampledGaussian
from tests.builders import job, synthetic, trained

DATA = synthetic(features=2000, density=0)
ROOT = Path(__file__).parents[2]
DOCUMENTED = vars(extend) | {"np": np, "dataclass": dataclass, "replace": replace}
for page in ("docs/extending.md", "docs/reference/parts.md"):
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        exec(block, DOCUMENTED)
NoisyUpdates, HeavyBall = DOCUMENTED["NoisyUpdates"], DOCUMENTED["HeavyBall"]
# By its path, since Opacus installs a package named `examples`.
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "plugins" / "my_parts.py"))
Tighten, Tightening, WithMisses = EXAMPLE["Tighten"], EXAMPLE["Tightening"], EXAMPLE["WithMisses"]


def test_the_documented_mechanism_adds_its_ledgers_noise_at_the_clip_norm_that_is_steered():
    class Halving(Tighten):
        def init(self, clients, groups):
            return {"factor": np.array(0.5)}

    class Steered(NoisyUpdates):
        def controllers(self, privacy):
            return (Halving(),)

    run = trained(DATA, job(mechanism=Steered(), nodes=1))
    sigma = run.clients[0].ledger.training.noise_multiplier
    assert run.state.history[0]["training/clip_norm"] == 0.5
    assert run.state.weights.std() == pytest.approx(2 * sigma * np.hypot(0.5, 1), rel=0.04)
    assert run.clients[0].ledger.find("statistics").steps == 2


def test_a_users_algorithm_metric_and_statistic_run_together():
    parts = {"algorithm": HeavyBall("size", 0.5), "metrics": WithMisses()}
    data = synthetic()
    last = trained(data, job(mechanism=Tightening(), **parts)).state.history[-1]
    assert last["misses"] == pytest.approx((1 - last["recall"]) * data.test.labels.sum())


class Silent(NoisyUpdates):
    def send(self, models, round):
        return models


class Twice(NoisyUpdates):
    def send(self, models, round):
        return super().send(super().send(models, round), round)


class Flat(NoisyUpdates):
    def send(self, models, round):
        return super().send(models, round)[0]


class Scalar(DpSgd):
    def controllers(self, privacy):
        return (type("Mean", (Tighten,), {"answer": lambda *_, **__: 0.5})(),)


class AlongTheModels(Evaluator):
    def summarise(self, scores, predictions, held_out):
        return super().summarise(scores, predictions, held_out) | {"x": predictions.mean(axis=0)}


class Misspelt(Evaluator):
    declared = (Metric("ECE", "calibration error", "lower"),)


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({"mechanism": Silent()}, "sent a model without noise"),
        ({"mechanism": Twice()}, "entry for training is used up"),
        ({"mechanism": Flat()}, "not (participants, weights)"),
        ({"mechanism": Scalar()}, "Mean.answer must return an array"),
        ({"metrics": AlongTheModels()}, "gave x the shape (200,)"),
        ({"metrics": Misspelt()}, "'ECE' is declared"),
    ],
)
def test_a_faulty_part_fails_its_job_with_the_cause(changes, failure):
    assert failure in trained(synthetic(), job(**changes)).failure


def test_sampling_that_nothing_does_and_a_statistic_without_its_share_are_refused():
    class Sampling(NoisyUpdates):
        def cost(self, job, schedule, classes):
            return SampledGaussian(0.1, 1)

    class Forgetful(DpSgd):
        def controllers(self, privacy):
            return (Controller(),)

    with pytest.raises(fl_dp.FlDpError, match="claims a sample of the rows"):
        trained(synthetic(), job(mechanism=Sampling()))
    with pytest.raises(fl_dp.FlDpError, match="needs its share of the budget"):
        job(mechanism=Forgetful())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("_target_: fl_dp.methods.fedprox.FedProx\nrho: 1\nroh: 2", "has roh, which is no field"),
        ("_target_: fl_dp.methods.fedprox.FedPorx", "Did you mean 'FedProx'"),
    ],
)
def test_a_slip_in_an_options_file_is_refused(text, cause):
    Path("conf/algorithm").mkdir(parents=True)
    Path("conf/algorithm/mine.yaml").write_text(text)
    with pytest.raises(fl_dp.FlDpError, match=cause):
        fl_dp.run("algorithm=mine", "dry_run=true", config_dir="conf")
