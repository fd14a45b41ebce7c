"""The limits on an additive model's knots."""

import numpy as np
import pandas as pd
import pytest

from fl_dp import FlDpError
from fl_dp.data.encoding.knots import with_knots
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
