"""Where an additive model's knots lie, and their limits."""

import numpy as np
import pandas as pd
import pytest

from fl_dp import FlDpError
from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.encoding.knots import continuous_curves, over_the_range, with_knots
from tests.data.tables import CLINIC, load


def wide_table(columns):
    values = np.random.default_rng(0).normal(size=(40, columns))
    frame = pd.DataFrame(values).add_prefix("x").assign(event=[0, 1] * 20)
    return load(frame, protected=None)


def test_one_column_has_at_most_a_thousand_knots():
    data = load(CLINIC)
    widened = with_knots(data, 2, {"age": range(1000)}, None)
    assert widened.encoding.width == data.encoding.width + 1000
    with pytest.raises(FlDpError, match=r"dataset\.knots\.age has 21,000 values; .* 1,000"):
        with_knots(data, 2, {"age": range(21_000)}, None)


def test_declared_knots_count_towards_the_limit_on_features():
    knots = {f"x{column}": range(1000) for column in range(20)}
    with pytest.raises(FlDpError, match=r"dataset\.knots makes 20,020 features"):
        with_knots(wide_table(20), 2, knots, None)


def test_curves_never_have_more_inputs_than_sparse_rows_can_number():
    with pytest.raises(FlDpError, match=r"model\.knots=64: .* 65,650 inputs"):
        with_knots(wide_table(1010), 64, {}, None)


def number(low, high, centre, scale, knots=()):
    return Number("x", "number", ".", low, high, centre, scale, False, knots)


@pytest.mark.parametrize(
    ("low", "high", "knots"),
    [(0, 1, [0, 1]), (0.03, 1.06, [0, 1]), (1, 2, [1, 2]), (-2, 3.2, [-2, -1, 0, 1, 2, 3])],
)
def test_a_short_range_has_no_more_knots_than_whole_numbers(low, high, knots):
    assert over_the_range(number(low, high, (low + high) / 2, 0.4), 10).tolist() == knots


def test_knots_from_a_schema_crowd_where_a_skewed_amount_has_its_rows():
    amounts = np.random.default_rng(0).lognormal(8, 1.2, 10_000).clip(max=60_000)
    knots = over_the_range(number(0, 60_000, amounts.mean(), amounts.std()), 10)
    assert knots[0] == 0 and knots[-1] == 60_000 and len(knots) == 10
    fullest, if_even = (np.histogram(amounts, at)[0].max() for at in (knots, 9))
    assert fullest < if_even / 2


@pytest.mark.parametrize(
    "feature",
    [number(0, 90, 45, 90 / 12**0.5), number(0, 90, 0, 90), number(0, 90, 45, 45)],
    ids=["declared", "uncentred", "two values"],
)
def test_knots_lie_evenly_where_the_schema_tells_no_shape(feature):
    np.testing.assert_allclose(over_the_range(feature, 4), [0, 30, 60, 90], atol=1e-3)


def test_only_a_curve_over_neighbouring_whole_numbers_is_not_continuous():
    score, age = number(0, 9, 1, 1, (0, 1, 2, 3, 7)), number(20, 90, 50, 9, (30, 31, 45, 60))
    assert continuous_curves(Encoding((score, age))) == [range(7, 11)]
