"""`seed=null`: batches and noise from a cryptographic generator."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from scipy import stats

import fl_dp
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.federated.run import Run
from fl_dp.models.dense import Network
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.streams import Secret, Streams
from tests.builders import job, lane, start_of, synthetic
from tests.engines.engines import OnHost
from tests.stored import privacy_of

SECRET = Streams(Secret(7), 0, 1)
NOISY = lane(None, np.arange(30), rate=0.1, clip=1.0, sigma=1.0, streams=SECRET)


def test_a_secret_stream_is_chacha20s():
    cipher = Cipher(ChaCha20(SECRET._digest("noise", 32), bytes(16)), None)
    assert SECRET.generator("noise").bytes(256) == cipher.encryptor().update(bytes(256))


@pytest.mark.slow
def test_its_noise_is_normal_and_fresh_and_its_batches_are_poisson():
    noise = np.array([noise_of(NOISY, step, 20_000) for step in range(3)])
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.03
    taken = np.array([np.bincount(batch_of(NOISY, step), minlength=30) for step in range(8000)])
    np.testing.assert_allclose(taken.mean(axis=0), 0.1, atol=0.012)
    assert taken.max() == 1 and taken.sum(axis=1).var() == pytest.approx(2.7, rel=0.05)


def test_no_engine_falls_back_on_philox():
    data, network = synthetic(), Network((6, 2))
    secret = replace(NOISY, start=start_of(network))
    seeded = replace(secret, streams=Streams(7, 0, 1))
    found, by_philox = OnHost("tensor cpu", data, network).train([secret, seeded])
    reference = OnHost("opacus cpu", data, network).train([secret])[0]
    np.testing.assert_allclose(found, reference, atol=1e-5)
    assert np.abs(found - by_philox).max() > 0.01
    with pytest.raises(ValueError, match="cryptographic"):
        OnHost("lanes cpu", data, network).train([secret])


def test_a_resumed_run_keeps_the_kind_of_generator_that_it_began_with():
    state = Run(job(seed=None), synthetic()).state
    for seed, secret in ((state.seed, True), (int(state.seed), False)):
        Checkpoint("attempt", [], replace(state, seed=seed)).save(Path("saved.npz"))
        resumed = Run(job(seed=None), synthetic(), Checkpoint.load(Path("saved.npz")).state)
        assert resumed.begin_round().streams().secret == secret


@pytest.mark.slow
def test_an_unseeded_run_takes_the_tensor_engine_and_records_its_generator(small):
    runs = fl_dp.sweep(*small, "seed=0,null", "engine=lanes", n_jobs=1)
    assert runs["engine"].tolist() == ["lanes", "tensor"]
    assert [privacy_of(run)["cryptographic"] for run in runs["run_id"]] == [False, True]
