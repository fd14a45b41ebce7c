"""The rules that keep a row from showing other than through the noisy sum, in every engine."""

import math
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from fl_dp.data.encoding.features import Category, Encoding, Number
from fl_dp.data.encoding.sparse import SparseRows
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.engines.cpu.layout import pack_rows
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from fl_dp.models.losses import HAZARD, HINGE, SQUARED_ERROR
from fl_dp.streams import Secret, Streams
from tests.builders import lane, start_of, synthetic
from tests.engines.engines import ALL, NEEDS_GPU, OnHost

# A warning would tell of a row too. Triton's interpreter computes with NumPy, where a GPU is mute.
pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning:fl_dp", "ignore::RuntimeWarning:(triton|numpy)"
)

WIDTH, ROWS = 24, np.arange(12)
ODD = np.array([0, 3, 4, 11])  # the rows that are blank, or that overflow
OTHERS = np.setdiff1d(ROWS, ODD)


def convolutional(inputs, outputs):
    """Its layers' gradients are kept in each of the forms that the tensor engine has."""
    front = nn.Unflatten(1, (2, -1)), nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*front, nn.LazyLinear(8), nn.LayerNorm(8), nn.Linear(8, outputs))


NETWORKS = {
    "logistic": Network((WIDTH, 2)),
    "svm": Network((WIDTH, 2), HINGE),
    "mlp": Network((WIDTH, 16, 5, 2)),
    "tanh": Network((WIDTH, 7, 2), tanh=True),
    "regression": Network((WIDTH, 7, 1), SQUARED_ERROR),
    "survival": Network((WIDTH, 3), HAZARD),
}
MODULE_ENGINES = ["modules cpu", "opacus cpu", pytest.param("modules cuda", marks=NEEDS_GPU)]


def on_engines(names, kinds):
    """Every pair of an engine and a kind of model, with the engine's marks."""
    cases = [pytest.param(name) if isinstance(name, str) else name for name in names]
    return [pytest.param(*case.values, kind, marks=case.marks) for case in cases for kind in kinds]


EVERYWHERE = pytest.mark.parametrize(
    ("name", "kind"), on_engines(ALL, NETWORKS) + on_engines(MODULE_ENGINES, ["module"])
)
EVERY_ENGINE = pytest.mark.parametrize(
    ("name", "kind"), on_engines(ALL, ["logistic"]) + on_engines(MODULE_ENGINES[::2], ["linear"])
)


def model_of(kind):
    builders = {"module": convolutional, "linear": nn.Linear}
    return NETWORKS.get(kind) or Custom(builders[kind], {}).build(WIDTH, 2)


def rows_for(kind):
    """Rows with few inputs each, which the CPU's kernel keeps sparse for a hidden layer."""
    data = synthetic(len(ROWS), WIDTH, density=0.1)
    times = np.column_stack([ROWS % 4 + 0.5 * (ROWS % 3 == 0), data.train.labels])
    values = {"regression": times[:, :1], "survival": times}.get(kind)
    if values is None:
        return data
    return replace(data, train=replace(data.train, values=values.astype(np.float32)))


def spoiled(data, blank):
    """The same rows, but each of the ODD has a cell that float32 cannot work with."""
    features = data.train.features.copy()
    features[ODD, 1] = np.nan, np.inf, -3e38, 1e25
    marks = np.isin(ROWS, ODD) if blank else None
    return replace(data, train=replace(data.train, features=features, blank=marks))


def whole_batches(start, rows, **settings):
    """Two steps on all these rows, at a rate that undoes the division by their number."""
    return lane(start, rows, rate=1.0, steps=2, lr=0.05 * len(rows), **settings)


CLIPPED = [
    {"clip": 0.5, "sigma": 0.3},
    {"clip": 0.5, "automatic_clipping": True, "group_weights": ((2.0, 0.5),) * 3},
]


def assert_odd_rows_add_zero(name, model, honest, odd, cases):
    start = start_of(model)
    expected = OnHost("opacus cpu", honest, model).train(
        [whole_batches(start, OTHERS, **case) for case in cases]
    )
    assert np.abs(expected - start).max(axis=1).min() > 1e-3
    engine = OnHost(name, odd, model)
    found = engine.train([whole_batches(start, ROWS, **case) for case in cases])
    np.testing.assert_allclose(found, expected, atol=1e-5)
    silent = [whole_batches(start, ODD, **case | {"sigma": 0.0}) for case in cases]
    np.testing.assert_array_equal(engine.train(silent), [start] * len(cases))


@EVERYWHERE
def test_a_blank_row_adds_zero_whatever_it_holds_and_whether_or_not_it_is_clipped(name, kind):
    honest = rows_for(kind)
    odd = spoiled(honest, blank=True)
    odd.train.features[ODD[-1]] = honest.train.features[ODD[-1]]  # one blank looks like any row
    if odd.train.values is not None:
        odd = replace(odd, train=replace(odd.train, values=odd.train.values.copy()))
        odd.train.values[ODD[:2]] = np.nan
    assert_odd_rows_add_zero(name, model_of(kind), honest, odd, [*CLIPPED, {}])


@EVERYWHERE
def test_a_blank_row_has_a_norm_of_zero_and_one_that_is_not_finite_of_infinity(name, kind):
    model, honest = model_of(kind), rows_for(kind)
    expected = OnHost("opacus cpu", honest, model).gradient_norms(start_of(model), ROWS)
    blank, overflowing = (
        OnHost(name, spoiled(honest, blank), model).gradient_norms(start_of(model), ROWS)
        for blank in (True, False)
    )
    np.testing.assert_allclose(blank, np.where(np.isin(ROWS, ODD), 0, expected), rtol=1e-4)
    np.testing.assert_allclose(overflowing[OTHERS], expected[OTHERS], rtol=1e-4)
    assert (overflowing[ODD[:2]] == np.inf).all() and not np.isnan(overflowing).any()


@EVERYWHERE
def test_a_row_that_overflows_adds_zero_to_a_clipped_step(name, kind):
    honest = rows_for(kind)
    odd = spoiled(honest, blank=False)
    if kind in ("tanh", "module"):  # tanh levels off, so a huge input has a finite gradient
        odd.train.features[ODD[2:], 1] = -np.inf, np.nan
    assert_odd_rows_add_zero(name, model_of(kind), honest, odd, CLIPPED)


@pytest.mark.parametrize("name", ALL)
def test_so_does_one_that_is_kept_as_indices(name):
    honest = rows_for("logistic")
    odd = spoiled(honest, blank=False)
    places = np.tile(np.arange(WIDTH, dtype=np.uint16), (len(ROWS), 1))
    odd = replace(
        odd, train=replace(odd.train, features=SparseRows(odd.train.features, places, WIDTH))
    )
    assert_odd_rows_add_zero(name, NETWORKS["logistic"], honest, odd, CLIPPED)


@EVERYWHERE
def test_without_clipping_such_a_row_spoils_its_own_lane_alone(name, kind):
    model = model_of(kind)
    start, engine = start_of(model), OnHost(name, spoiled(rows_for(kind), blank=False), model)
    lanes = [whole_batches(start, rows) for rows in (OTHERS, [1, ODD[0]], [1, ODD[1]])]
    assert np.isfinite(engine.train(lanes)).all(axis=1).tolist() == [True, False, False]


def one_cell(model, value, target=None):
    """Rows of zeros and of class 0, the first of which has one other cell."""
    data = synthetic(2, model.shape[0])
    data.train.features[:], data.train.labels[:] = 0, 0
    data.train.features[0, 0] = value
    values = None if target is None else np.full((2, 1), target, np.float32)
    return replace(data, train=replace(data.train, values=values))


def moved_by_first_row(name, model, data, start, clip):
    step = lane(start, [0], rate=1.0, steps=1, clip=clip, lr=1.0)
    return OnHost(name, data, model).train([step])[0] - start


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("network", "weight", "cell", "target"),
    [
        (Network((3, 1), SQUARED_ERROR), 0.0, 1e12, 1e12),  # the gradient's square overflows
        (Network((3, 1), SQUARED_ERROR), 0.0, 1.0, np.nan),  # the target
        (Network((3, 4, 4, 1), SQUARED_ERROR), 1e13, 1e13, 0.0),  # a hidden layer
        (Network((3, 2), HINGE), 1e30, 1e10, None),  # the scores, though the slope is finite
    ],
)
def test_a_row_of_finite_cells_adds_zero_wherever_it_overflows(name, network, weight, cell, target):
    start = np.zeros(network.size, np.float32)
    for layer in network.layers(start):
        layer[:, :-1] = weight
    data = one_cell(network, cell, target)
    assert not moved_by_first_row(name, network, data, start, clip=1.0).any()


@pytest.mark.parametrize("name", [*ALL, "modules cpu"])
def test_a_slope_whose_square_underflows_does_not_hide_a_huge_input(name):
    model = Network((3, 1), SQUARED_ERROR)
    if name == "modules cpu":
        model = Custom(nn.Linear, {}).build(3, 1, SQUARED_ERROR)
    data, start = one_cell(model, 1e19, target=1e-23), np.zeros(model.size, np.float32)
    assert np.linalg.norm(moved_by_first_row(name, model, data, start, clip=1e-6)) <= 1.001e-6


@EVERY_ENGINE
def test_rounding_cannot_take_the_noise_and_leave_the_sum(name, kind):
    """Weights of 768 move only if a step reaches half of float32's spacing there. The rows' sum
    falls just short of that, and the noise is far smaller, so the noise decides for each weight."""
    model, data = model_of(kind), synthetic(64, WIDTH)
    data.train.features[:], data.train.labels[:] = 1, 0
    start = np.full(model.size, 768, np.float32)
    lr = 0.999 * float(np.spacing(start[0])) / 2 / 0.5  # each entry of a row's gradient is ±0.5
    step = lane(start, range(64), rate=1.0, steps=1, clip=4.0, sigma=0.2, lr=lr)
    moved = OnHost(name, data, model).train([step])[0] != start
    assert 0.25 < moved.mean() < 0.75


@pytest.mark.parametrize("seed", [3, Secret(3)])
@pytest.mark.parametrize("threads", [1, 2])
def test_noisy_sums_are_the_first_steps_clipped_sum_and_noise_and_nothing_else(seed, threads):
    network, data = Network((6, 5, 2)), synthetic(1000)
    data = replace(data, train=replace(data.train, blank=np.arange(1000) % 5 == 0))
    start, streams = start_of(network), Streams(seed, 1, 2)
    cases = [(0.1, 0.5, 1.3), (0.1, 0.7, 0.4), (0.1, 0.5, 0.0), (0.1, math.inf, 0.0)]
    cases += [(0.9, 0.5, 1.3), (0.9, 0.2, 2.0), (1e-9, 0.5, 1.3)]  # several tiles, and no row
    unused = {"lr": 0.3, "l2": 0.2, "proximal": 0.1, "momentum": 0.5, "streams": streams}
    lanes = [
        replace(lane(start, range(1000), rate=rate, clip=clip, sigma=sigma, **unused), drift=start)
        for rate, clip, sigma in cases
    ]
    reference, engine = OnHost("opacus cpu", data, network), CpuLanes(data, network, threads)
    for asked, found in zip(lanes, engine.noisy_sums(lanes), strict=True):
        expected = asked.schedule.noise_std * noise_of(asked, 0, network.size)
        if len(batch := batch_of(asked, 0)):
            clip = asked.schedule.clip_norm
            plain = lane(start, batch, rate=1.0, steps=1, clip=clip, lr=float(len(batch)))
            expected += start - reference.train([plain])[0]
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(engine.train(lanes), CpuLanes(data, network).train(lanes))
    with pytest.raises(ValueError, match="no step"):
        engine.noisy_sums([lane(start, range(9), steps=0)])


def test_the_cpus_layout_of_a_table_does_not_follow_its_fullest_row():
    age = Number("age", "number", ".", 0, 100, 50, 25, flags_missing=True)
    encoding = Encoding((age, Category("ward", tuple("abcdefghijklmnopqrstu"))))
    rows = synthetic(5, encoding.width).train
    rows.features[:], rows.features[:, 2] = 0, 1  # everyone is 50 years old, which encodes as 0
    with_older = replace(rows, features=rows.features.copy())
    with_older.features[0, 0] = 1
    for split in (rows, with_older):
        assert pack_rows(split, Network((encoding.width, 4, 2)), encoding).places.shape == (5, 3)
