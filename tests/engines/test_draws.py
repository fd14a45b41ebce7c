import numpy as np
import pytest
import torch
from fl_dp.engines.cpu import draws
from fl_dp.engines.tensor import draws as on_device
from scipy import stats

from fl_dp.streams import Streams

KEY = Streams(3, 1, 4).key("test")
KEYS = torch.tensor(KEY[None].astype(np.int64))


def batch(rows, rate, step):
    out = np.empty(rows, np.int64)
    return out[: draws.poisson_batch(out, rows, rate, KEY, step)]


def noise(size, step):
    out = np.empty(4 * draws.noise_blocks(size), np.float32)
    draws.unit_noise(out, np.empty(len(out), np.uint32), KEY, step)
    return out[:size]


def test_philox_gives_the_published_answer():
    key = (0xA4093822, 0x299F31D0, 0x13198A2E, 0x03707344)
    words = draws.philox(0x243F6A88, 0x85A308D3, key)
    assert words == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_noise_is_standard_normal_into_the_tails():
    sample = noise(2_000_000, 0).astype(float)
    assert stats.kstest(sample, "norm").pvalue > 0.01
    assert stats.kurtosis(sample) == pytest.approx(0, abs=0.02)
    assert np.sum(np.abs(sample) > 4) == pytest.approx(2e6 * 2 * stats.norm.sf(4), rel=0.3)
    assert np.abs(np.corrcoef(sample.reshape(4, -1)) - np.eye(4)).max() < 0.005


def test_rows_are_taken_independently_at_the_sample_rate():
    taken = np.zeros((20_000, 30))
    for step, row in enumerate(taken):
        row[batch(30, 0.1, step)] = 1
    np.testing.assert_allclose(taken.mean(axis=0), 0.1, atol=0.008)
    assert taken.sum(axis=1).var() == pytest.approx(30 * 0.1 * 0.9, rel=0.03)
    assert np.abs(np.corrcoef(np.hstack([taken[1:], taken[:-1]]).T) - np.eye(60)).max() < 0.035


@pytest.mark.parametrize("rate", [0.003, 0.4, 1.0])
def test_the_device_draws_the_same_batches(rate):
    rates = torch.tensor([rate], dtype=torch.float64)
    positions = on_device.poisson_positions(1002, rates, torch.arange(5), KEYS)[:, 0].numpy()
    for step, found in enumerate(positions):
        np.testing.assert_array_equal(found[found < 1000], batch(1000, rate, step))


def test_the_device_draws_the_same_noise():
    found = on_device.unit_noise(5000, torch.arange(3), KEYS)[:, 0]
    np.testing.assert_allclose(found, [noise(5000, step) for step in range(3)], atol=1e-5)
