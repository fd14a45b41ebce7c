import numpy as np
import pytest
from scipy import stats

from fl_dp.engines.cpu import draws
from fl_dp.streams import Streams
from tests.builders import lane
from tests.engines.engines import TRITON_DEVICES, assert_draws_as_the_host

KEY = Streams(3, 1, 4).key("test")


def batch(rows, rate, step):
    out = np.empty(rows, np.int64)
    return out[: draws.poisson_batch(out, rows, rate, KEY, step)]


def noise(size, step):
    out = np.empty(draws.noise_length(size, False), np.float32)
    draws.unit_noise(out, np.empty(2 * len(out), np.uint32), KEY, step, False)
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


# With this key and 3,001 weights, these steps draw a word of 2, and one of 0.
RARE_STREAMS, RARE_STEPS = Streams(3, 1), (310_871, 8_391_772)


def test_the_tail_goes_on_past_nine_and_ordinary_draws_are_plain_box_muller():
    assert draws.radius_of(np.uint32(0), draws.fraction_of(np.uint64(0), np.uint64(0))) > 11.5
    out, words = np.empty(3008, np.float32), np.empty(2 * 3008, np.uint32)
    for step in RARE_STEPS:
        draws.unit_noise(out, words, RARE_STREAMS.key("noise"), step, False)
        radii, plain = np.hypot(*out.reshape(2, -1)), np.sqrt(-2 * np.log((words + 0.5) / 2**32))
        (changed,) = np.flatnonzero(np.abs(radii - plain[:1504]) > 1e-3)
        assert np.floor(2**32 * np.exp(-(float(radii[changed]) ** 2) / 2)) == words[changed] < 3
    assert radii.max() > 7.2


def test_rows_are_taken_independently_at_the_sample_rate():
    taken = np.zeros((20_000, 30))
    for step, row in enumerate(taken):
        row[batch(30, 0.1, step)] = 1
    np.testing.assert_allclose(taken.mean(axis=0), 0.1, atol=0.008)
    assert taken.sum(axis=1).var() == pytest.approx(30 * 0.1 * 0.9, rel=0.03)
    assert np.abs(np.corrcoef(np.hstack([taken[1:], taken[:-1]]).T) - np.eye(60)).max() < 0.035


@pytest.mark.parametrize("device", TRITON_DEVICES)
@pytest.mark.parametrize("step", RARE_STEPS)
def test_a_gpu_draws_the_same_batches_and_noise(device, step):
    rows, rates = np.arange(1000)[::-1], (1e-9, 0.003, 0.4, 1.0)
    lanes = [lane(None, rows, rate=q, clip=1.0, sigma=1.0, streams=RARE_STREAMS) for q in rates]
    lanes.append(lane(None, rows[:7], rate=1 / 7, sigma=1.0))
    assert_draws_as_the_host(device, lanes, step)
