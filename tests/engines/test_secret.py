"""`seed=null`: batches and noise from a cryptographic generator."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from scipy import stats

import fl_dp
from fl_dp.arrays import upload
from fl_dp.engines.cpu.chacha import keystream
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.federated.run import Run
from fl_dp.models.dense import Network
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.streams import Secret, Streams
from tests.builders import job, lane, start_of, synthetic
from tests.engines.engines import FAST, TRITON_DEVICES, OnHost, assert_draws_as_the_host
from tests.stored import privacy_of

SECRET = Streams(Secret(7), 0, 1)
NOISY = lane(None, np.arange(30), rate=0.1, clip=1.0, sigma=1.0, streams=SECRET)
RARE_STEP = 214_279  # its noise for 3,001 weights has a radius word of 0


def blocks_of(key, count, step, stream=0, first=0):
    """(count, 16) words of the `cryptography` package's ChaCha20."""
    counter_and_nonce = np.array([first, step, stream, 0], "<u4").tobytes()
    cipher = Cipher(ChaCha20(key.tobytes(), counter_and_nonce), None).encryptor()
    return np.frombuffer(cipher.update(bytes(64 * count)), "<u4").reshape(count, 16)


def test_a_secret_stream_is_chacha20s():
    key = np.frombuffer(SECRET._digest("noise", 32), "<u4")
    assert SECRET.generator("noise").bytes(256) == blocks_of(key, 4, step=0).tobytes()


def test_batches_noise_and_the_hosts_generator_have_keys_of_their_own_and_of_256_bits():
    keys = [NOISY.key("batches"), NOISY.key("noise"), SECRET._digest("noise", 32)]
    keys += [Streams(Secret(7), *where).cipher_key("noise") for where in ((1, 1), (0, 2))]
    assert len(set(map(bytes, keys))) == 5 and {len(bytes(key)) for key in keys} == {32}


@pytest.mark.parametrize(("first", "step", "stream"), [(0, 0, 0), (70_000, 2**31 - 1, 1)])
def test_the_cpus_kernel_gives_chacha20s_bytes(first, step, stream):
    key, words = NOISY.key("noise"), np.empty((16, 48), np.uint32)
    keystream(words.ravel(), key, first, step, stream)
    assert words.T.tobytes() == blocks_of(key, 48, step, stream, first).tobytes()


@pytest.mark.parametrize("device", TRITON_DEVICES)
def test_tritons_kernel_gives_chacha20s_bytes(device):
    from tests.engines.kernels import write_chacha20

    key, words = NOISY.key("noise"), torch.zeros(32, 16, dtype=torch.int32, device=device)
    write_chacha20[(1,)](words, upload(key.view(np.int32), device), 70_000, 2**31 - 1, 1)
    assert words.cpu().numpy().tobytes() == blocks_of(key, 32, 2**31 - 1, 1, 70_000).tobytes()


@pytest.mark.parametrize("step", [3, RARE_STEP])
def test_the_noise_is_box_muller_on_those_bytes_and_a_word_of_zero_does_not_end_its_tail(step):
    words, more = (blocks_of(NOISY.key("noise"), 192, step, i).T.reshape(2, -1) for i in (0, 1))
    fractions = np.where(words[0] < 256, (more[0] + (more[1] + 0.5) / 2**32) / 2**32, 0.5)
    radii = np.sqrt(-2 * np.log((words[0] + fractions) / 2**32))
    angles = words[1] * (2 * np.pi / 2**32)
    expected = np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])
    np.testing.assert_allclose(noise_of(NOISY, step, 3001), expected[:3001], atol=2e-5)
    assert (words[0].min() == 0) == (step == RARE_STEP)


def test_the_batch_has_geometric_gaps_from_those_bytes():
    many = lane(None, np.arange(1000), rate=0.1, clip=1.0, sigma=1.0, streams=SECRET)
    high, low = blocks_of(many.key("batches"), 200, step=5).T[:2].astype(np.int64)
    uniforms = ((high << 20 | low >> 12) + 0.5) / 2**52
    rows = np.cumsum(stats.geom.isf(uniforms, 0.1)) - 1
    np.testing.assert_array_equal(batch_of(many, 5), rows[rows < 1000])


@pytest.mark.parametrize("device", TRITON_DEVICES)
def test_a_gpu_draws_the_same_for_secret_and_seeded_lanes_in_one_launch(device):
    rows, cases = np.arange(1000)[::-1], ((0.4, SECRET), (0.4, Streams(7, 0, 1)), (1e-9, SECRET))
    lanes = [lane(None, rows, rate=q, clip=1.0, sigma=1.0, streams=each) for q, each in cases]
    assert_draws_as_the_host(device, lanes, RARE_STEP)


@pytest.mark.slow
def test_its_noise_is_normal_and_fresh_and_its_batches_are_poisson():
    noise = np.array([noise_of(NOISY, step, 20_000) for step in range(3)])
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.03
    taken = np.array([np.bincount(batch_of(NOISY, step), minlength=30) for step in range(8000)])
    np.testing.assert_allclose(taken.mean(axis=0), 0.1, atol=0.012)
    assert taken.max() == 1 and taken.sum(axis=1).var() == pytest.approx(2.7, rel=0.05)


@pytest.mark.parametrize("name", FAST)
def test_no_engine_falls_back_on_philox(name):
    data, network = synthetic(), Network((6, 2))
    secret = replace(NOISY, start=start_of(network))
    seeded = replace(secret, streams=Streams(7, 0, 1))
    found = OnHost(name, data, network).train([secret, seeded])
    reference = OnHost("opacus cpu", data, network).train([secret, seeded])
    np.testing.assert_allclose(found, reference, atol=1e-5)
    assert np.abs(found[0] - found[1]).max() > 0.01


def test_a_resumed_run_keeps_the_kind_of_generator_that_it_began_with():
    state = Run(job(seed=None), synthetic()).state
    for seed, secret in ((state.seed, True), (int(state.seed), False)):
        Checkpoint("attempt", [], replace(state, seed=seed)).save(Path("saved.npz"))
        resumed = Run(job(seed=None), synthetic(), Checkpoint.load(Path("saved.npz")).state)
        assert resumed.server.round(resumed.state).streams().secret == secret


@pytest.mark.slow
def test_an_unseeded_run_records_its_generator(small):
    runs = fl_dp.sweep(*small, "seed=0,null", "engine=lanes", "dataset.schema=held_out", n_jobs=1)
    assert [privacy_of(run)["cryptographic"] for run in runs["run_id"]] == [False, True]
