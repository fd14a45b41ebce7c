"""The canary audit of jobs that have a step's own parts, a postprocessor or a schedule."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.canary import audited
from fl_dp.audits.canary import Canary
from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.engines.augmentation import Augment
from fl_dp.engines.draws import noise_of
from fl_dp.engines.lane import Lane
from fl_dp.engines.running_parts import COUNTS_STREAM
from fl_dp.extend import Algorithm, ClipRule, DpSgd, Postprocessor, SecureSum
from fl_dp.federated.audit import Audit
from fl_dp.federated.training import Training
from fl_dp.models.dense import Mlp
from fl_dp.streams import Streams
from tests.builders import budget, job, synthetic, trained
from tests.federated.example_methods import GlobalAdapt, LowPass, TopK

DATA = replace(synthetic(rows=3000), encoding=Encoding(block=Block((6,), 0.0, 1.0)))
ADAPT = GlobalAdapt(bound=3.0, tolerance=1.0, bound_lr=0.1, count_share=0.3)
FILTER, SHARED = LowPass("size", 0.8), SecureSum(colluders=1, dropouts=0, steps=None)
JITTER = Augment(lambda row, uniform: row + uniform(row.shape))
KINDS = {
    "augmentation": {"training": Training(0.3, 256, 1, 0.3, augment=JITTER, augmentations=3)},
    "rule": {"mechanism": ADAPT},
    "optimiser": {"algorithm": FILTER},
    "postprocessor": {"algorithm": TopK("size", 0.1)},
    "schedule": {"training": Training(0.3, 256, 1, 0.3, schedule="cosine", warmup=0.3)},
    "secure sum": {"mechanism": ADAPT, "algorithm": FILTER, "trust": SHARED},
}


def canary_job(**changes):
    settings = {"audit": Canary(1000), "model": Mlp((32,)), "rounds": 3, "batch_size": 256}
    return job(2.0, **settings | changes)


@pytest.mark.parametrize("kind", KINDS)
def test_an_honest_run_passes_and_faults_in_the_engine_fail(kind):
    settings = canary_job(**KINDS[kind])
    honest = audited(settings, DATA, "honest")
    assert honest["verdict"] == "passed" and honest["noise_ratio"] == pytest.approx(1, abs=0.05)
    quiet = audited(settings, DATA, "half the noise")
    assert quiet["verdict"] == "failed" and quiet["noise_ratio"] == pytest.approx(0.5, abs=0.05)
    unclipped = audited(settings, DATA, "no clipping")
    assert unclipped["verdict"] == "failed" and unclipped["pull_ratio"] > 100


def test_it_passes_where_epsilon_protects_people():
    data = replace(DATA, person="who", cells=pd.DataFrame({"who": np.arange(3000) // 2}))
    by_person = replace(budget(2.0), unit="person")
    settings = canary_job(mechanism=ADAPT, algorithm=FILTER, privacy=by_person)
    assert audited(settings, data, "honest")["verdict"] == "passed"


def test_gradients_that_keep_the_counts_share_of_the_noise_fail(monkeypatch):
    monkeypatch.setattr(Lane, "noise_std", property(lambda lane: lane.schedule.noise_std))
    found = audited(canary_job(mechanism=ADAPT), DATA, "honest")
    assert found["verdict"] == "failed"
    assert found["noise_ratio"] == pytest.approx(math.sqrt(0.7), abs=0.03)


def test_counts_without_noise_fail(monkeypatch):
    class Silent:
        standard_normal = staticmethod(np.zeros)

    def generator(streams, purpose, honest=Streams.generator):
        return Silent if purpose == COUNTS_STREAM else honest(streams, purpose)

    monkeypatch.setattr(Streams, "generator", generator)
    found = audited(canary_job(mechanism=ADAPT), DATA, "honest")
    assert (found["verdict"], found["noise_ratio"]) == ("failed", 0)


@dataclass(frozen=True)
class Greedy(DpSgd, ClipRule):
    def protect(self, parts, job):
        return replace(parts, clip_rule=self)

    def weight(self, norm, step, memory):
        return 1e9


def test_a_rule_that_asks_for_too_much_is_held_to_the_clip_norm():
    found = audited(canary_job(mechanism=Greedy()), DATA, "honest")
    assert found["verdict"] == "passed" and found["pull_ratio"] == pytest.approx(1, abs=0.4)


@dataclass(frozen=True)
class Denoising(Algorithm, Postprocessor):
    """Draws each client's noise again from the seed, and takes it out of what is sent."""

    def configure(self, parts):
        return replace(parts, postprocessors=(self,))

    def apply(self, models, round, memory):
        sent = models.copy()
        for model, client in zip(sent, round.participants, strict=True):
            steps = round.clients[client].schedule
            lane = Lane(None, None, steps, round.streams(client), None)
            noise = sum(noise_of(lane, step, len(model)) for step in range(steps.steps))
            model += round.lr * steps.noise_std / steps.batch_size * noise
        return sent, memory


def test_a_leak_in_a_postprocessor_fails_the_bound():
    found = audited(canary_job(algorithm=Denoising("size"), l2=0), DATA, "honest")
    assert found["verdict"] == "failed" and found["epsilon_lower"] > 2


def test_watching_changes_nothing_in_training():
    @dataclass(frozen=True)
    class Blind(Canary):
        watch, observe, results = Audit.watch, Audit.observe, Audit.results

    watched, blind = (
        trained(DATA, canary_job(mechanism=ADAPT, algorithm=FILTER, audit=a), on=("tensor", "cpu"))
        for a in (Canary(1000), Blind(1000))
    )
    np.testing.assert_array_equal(watched.state.weights, blind.state.weights)
