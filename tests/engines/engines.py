"""Every engine that can run here, taking and giving NumPy's arrays."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from fl_dp.arrays import fetch, upload
from fl_dp.engines.select import Placement, make_engine
from fl_dp.engines.tensor.draws import HostDraws

HAS_GPU = torch.cuda.is_available()
INTERPRETS = bool(find_spec("triton")) and not HAS_GPU
NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not HAS_GPU, reason="no GPU")]
NEEDS_INTERPRETER = [
    pytest.mark.slow,
    pytest.mark.skipif(not INTERPRETS, reason="Triton is not interpreted here"),
]

INTERPRETED = pytest.param("lanes interpreted", marks=NEEDS_INTERPRETER)
FAST = ["lanes cpu", "tensor cpu", INTERPRETED]
FAST += [pytest.param(f"{engine} cuda", marks=NEEDS_GPU) for engine in ("lanes", "tensor")]
ALL = [*FAST, "opacus cpu", pytest.param("opacus cuda", marks=NEEDS_GPU)]
TRITON_DEVICES = [
    pytest.param("cpu", marks=NEEDS_INTERPRETER),
    pytest.param("cuda", marks=NEEDS_GPU),
]


def assert_draws_as_the_host(device, lanes, step):
    from fl_dp.engines.gpu.draws import DeviceDraws

    def filled(source, place):
        batches, noise = (torch.zeros(len(lanes), size, device=place) for size in (1008, 3001))
        source.load(lanes)
        source.fill(step, batches := batches.long(), noise)
        return fetch([batches, noise])

    found = filled(DeviceDraws(partial(upload, device=device)), device)
    expected = filled(HostDraws(), "cpu")
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], atol=1e-5)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def _hasten_the_interpreter():
    """Halve its time. It patches Triton's language anew at each call inside a kernel, and works
    out checks for overflow that only a debugging run would read."""
    from triton.runtime import interpreter

    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    builder.options = replace(builder.options, sanitize_overflow=False)
    launch, call, patched = function.run, function.__call__, set()

    def run(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    def call_patching_once(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    function.run, function.__call__ = run, call_patching_once


if INTERPRETS:
    _hasten_the_interpreter()


def marked(marks):
    def decorate(test):
        for mark in marks:
            test = mark(test)
        return test

    return decorate


class OnHost:
    def __init__(self, name, data, network):
        if name == "lanes interpreted":
            from fl_dp.engines.gpu.engine import GpuLanes

            self.engine = GpuLanes(data, network, "cpu")
        else:
            self.engine = make_engine(Placement(*name.split()), data, network)

    def train(self, lanes):
        put = self.engine.put
        moved = [
            replace(
                lane, start=put(lane.start), drift=None if lane.drift is None else put(lane.drift)
            )
            for lane in lanes
        ]
        return fetch(self.engine.train(moved))

    def scores(self, models, held_out=True):
        return fetch(self.engine.scores(self.engine.put(models), held_out=held_out))

    def gradient_norms(self, weights, rows):
        return fetch(self.engine.gradient_norms(self.engine.put(weights), rows))
