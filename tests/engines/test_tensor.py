"""What only the tensor engine does, and the fused kernel's way back to it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from fl_dp.accounting.schedule import Schedule
from fl_dp.engines.tensor import engine as tensor_engine
from fl_dp.engines.tensor import graphs
from fl_dp.engines.tensor.draws import HostDraws
from fl_dp.engines.tensor.engine import TensorEngine, batch_capacity
from fl_dp.errors import FallbackWarning
from fl_dp.models.dense import Network
from fl_dp.streams import Secret, Streams
from tests.builders import lane, start_of, synthetic
from tests.engines.engines import NEEDS_GPU, NEEDS_INTERPRETER, OnHost, marked
from tests.simulated_gpu import DEVICE, SimulatedGpu

NETWORK, DATA = Network((6, 2)), synthetic()


def lanes(count=7):
    return [
        lane(start_of(NETWORK, i), range(50), clip=1.0, sigma=1.0, steps=1 + 2 * (i < 3))
        for i in range(count)
    ]


def assert_as_on_the_cpu(engine, some):
    expected = OnHost("lanes cpu", DATA, NETWORK).train(some)
    np.testing.assert_allclose(engine.train(some), expected, atol=1e-5)


def test_lanes_that_do_not_fit_the_device_are_halved(monkeypatch):
    together, sizes = TensorEngine._step_together, []

    def short_of_memory(self, some, max_batch):
        sizes.append(len(some))
        if len(some) > 2:
            raise torch.OutOfMemoryError
        return together(self, some, max_batch)

    monkeypatch.setattr(TensorEngine, "_step_together", short_of_memory)
    assert_as_on_the_cpu(OnHost("tensor cpu", DATA, NETWORK), lanes())
    assert sizes == [7, 4, 2, 2, 2, 1]


@given(st.integers(1, 10**7), st.integers(1, 10**4))
def test_a_batch_all_but_never_fills_its_buffer(rows, batch_size):
    schedule = Schedule.of(rows, batch_size, 1, 1.0)
    assert binom.sf(batch_capacity(schedule) - 1, rows, schedule.sample_rate) < 2.0**-60


def test_a_batch_that_fills_its_buffer_spoils_the_lane_and_is_not_cut(monkeypatch):
    monkeypatch.setattr(tensor_engine, "batch_capacity", lambda _: 16)
    some = [lane(start_of(NETWORK), range(rows), rate=1.0, clip=1.0) for rows in (15, 17)]
    fits, overflows = OnHost("tensor cpu", DATA, NETWORK).train(some)
    assert np.isfinite(fits).all() and np.isnan(overflows).all()


@marked(NEEDS_INTERPRETER)
def test_finished_lanes_are_left_behind_and_only_one_engine_keeps_graphs(monkeypatch):
    with SimulatedGpu().install(monkeypatch) as gpu:
        first, second = (OnHost("tensor meta", DATA, NETWORK) for _ in range(2))
        for engine, count, captures in (
            (first, 40, 2),
            (first, 9, 2),
            (second, 2, 3),
            (first, 5, 5),
        ):
            assert_as_on_the_cpu(engine, lanes(count))
            assert (gpu.captures, len(graphs._graphs[DEVICE])) == (captures, 1)


def test_threads_never_capture_at_once_or_replay_while_another_frees_graphs(monkeypatch):
    """Each thread has its own simulator of the one device."""
    own, captured, together = threading.local(), [], threading.Barrier(2)

    def capture(step):
        thread = threading.get_ident()
        captured.append(thread)
        time.sleep(0.02)
        replay = own.gpu.capture(step)
        assert captured[-1] == thread, "another thread captured at the same time"

        def checked():
            time.sleep(0.01)
            assert captured[-1] == thread, "another thread has freed the device's graphs"
            replay()

        return checked

    def train(count):
        with SimulatedGpu() as own.gpu:
            engine = OnHost("tensor meta", DATA, NETWORK)
            together.wait(60)
            for _ in range(2):
                assert_as_on_the_cpu(engine, lanes(count))

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(TensorEngine, "_device_draws", lambda *_: HostDraws())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, (3, 5)))
    assert len(set(captured)) == 2


def test_each_device_keeps_its_own_graphs_and_captures_in_its_turn(monkeypatch):
    captures = []

    def capture(step):
        captures.append("began")
        time.sleep(0.02)
        captures.append("ended")
        return step

    def train(stepper):
        with graphs.graphed_step(stepper) as step:
            step(1)

    monkeypatch.setattr(graphs, "capture", capture)
    steppers = [Mock(capacity=1, weights=Mock(device=f"gpu {i}")) for i in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, 2 * steppers))
    assert captures == 2 * ["began", "ended"]


@marked(NEEDS_INTERPRETER)
@pytest.mark.parametrize(("name", "fused"), [("lanes", 2), ("tensor", 0)])
def test_secret_lanes_are_drawn_on_the_device(monkeypatch, name, fused):
    some = [lanes()[-1], replace(lanes()[-1], streams=Streams(Secret(1)))]
    with SimulatedGpu().install(monkeypatch) as gpu:
        monkeypatch.setattr(HostDraws, "fill", None)
        assert_as_on_the_cpu(OnHost(f"{name} meta", DATA, NETWORK), some)
        assert gpu.fused == fused  # one launch for each generator


@marked(NEEDS_INTERPRETER)
def test_without_graphs_or_triton_it_warns_and_gives_the_same_weights(monkeypatch):
    from fl_dp.engines.gpu import draws

    def refused(*_):
        raise RuntimeError("not permitted")

    with SimulatedGpu().install(monkeypatch), pytest.warns(FallbackWarning) as caught:
        monkeypatch.setattr(graphs, "capture", refused)
        monkeypatch.setattr(draws.DeviceDraws, "fill", refused)
        engine = OnHost("tensor meta", DATA, NETWORK)
        assert_as_on_the_cpu(engine, lanes())
        assert_as_on_the_cpu(engine, lanes())
    assert [str(warning.message).split()[0] for warning in caught] == ["CUDA", "Triton"]


@marked(NEEDS_GPU)
def test_a_real_capture_that_fails_leaves_the_gpu_usable(monkeypatch):
    capture = graphs.capture
    waiting = lambda step: capture(lambda: (step(), torch.ones(1).cuda().item()))  # noqa: E731
    monkeypatch.setattr(graphs, "capture", waiting)
    with pytest.warns(FallbackWarning, match="CUDA graphs"):
        assert_as_on_the_cpu(OnHost("tensor cuda", DATA, NETWORK), lanes())


@marked(NEEDS_INTERPRETER)
def test_a_kernel_that_is_too_large_falls_back_on_the_tensor_engine(monkeypatch):
    from triton.runtime.errors import OutOfResources

    from fl_dp.engines.gpu.engine import GpuLanes

    def too_large(*_):
        raise OutOfResources(2**20, 2**16, "shared memory")

    monkeypatch.setattr(GpuLanes, "_launch", too_large)
    with pytest.warns(FallbackWarning, match="shared memory"):
        assert_as_on_the_cpu(OnHost("lanes interpreted", DATA, NETWORK), lanes())
