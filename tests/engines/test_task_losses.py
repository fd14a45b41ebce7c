"""The losses of regression and survival in every engine, against autograd."""

from dataclasses import replace

import numpy as np
import pytest

from fl_dp.engines.select import Request
from fl_dp.models.dense import Network
from fl_dp.models.losses import HAZARD, SQUARED_ERROR, CauseHazards
from fl_dp.tasks.survival import Survival
from tests.builders import synthetic
from tests.engines.engines import FAST, OnHost
from tests.engines.test_conformance import varied_lanes


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("hidden", [(), (20, 9)])
@pytest.mark.parametrize(("loss", "outputs"), [(SQUARED_ERROR, 1), (HAZARD, 6), (HAZARD, 19)])
def test_every_engine_takes_the_steps_of_opacus(name, hidden, loss, outputs):
    data, generator = synthetic(), np.random.default_rng(0)
    values = generator.normal(size=(300, 1))
    if loss == HAZARD:  # with times of zero, on an end, and beyond the last
        times = np.column_stack(
            [generator.integers(0, 2 * outputs + 4, 300) / 2, data.train.labels]
        )
        values = Survival(ends=tuple(range(1, outputs + 1))).encode(times)
    data = replace(data, train=replace(data.train, values=values.astype(np.float32)))
    network = Network((6, *hidden, outputs), loss)
    lanes = varied_lanes(network, classes=2)
    expected = OnHost("opacus cpu", data, network).train(lanes)
    np.testing.assert_allclose(OnHost(name, data, network).train(lanes), expected, atol=2e-5)
    assert Request.of(network, "auto", "auto", False) == (("lanes", "tensor"), "lanes", "auto")


def test_the_tensor_engine_takes_the_steps_of_opacus_with_late_entry_and_competing_events():
    data, generator = synthetic(), np.random.default_rng(0)
    entries, times = np.sort(generator.integers(0, 9, (2, 300)) / 2, axis=0)
    task = Survival(ends=(1, 2, 3), competing=True, origin=0.0)
    values = task.encode(np.column_stack([times, generator.integers(0, 3, 300), entries]))
    data = replace(data, train=replace(data.train, values=values.astype(np.float32)))
    network = Network((6, 9, 6), CauseHazards(2))
    lanes = varied_lanes(network, classes=2)
    expected = OnHost("opacus cpu", data, network).train(lanes)
    np.testing.assert_allclose(
        OnHost("tensor cpu", data, network).train(lanes), expected, atol=2e-5
    )
