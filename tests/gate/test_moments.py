"""A `Moment` reads all of a person's rows, and a person still moves its sum by at most 1."""

from dataclasses import dataclass

import numpy as np
import pytest

from fl_dp.data.dataset import Split
from fl_dp.errors import FlDpError
from fl_dp.gate.moments import Moment
from fl_dp.gate.rows import ScoredRows, Selection
from fl_dp.gate.sums import bounded_sums
from fl_dp.methods.newton.families import Binomial
from fl_dp.methods.newton.queries import planned

SIZES = np.random.default_rng(0).integers(1, 5, 2100)  # of people, who are more than a chunk
STARTS = np.cumsum([0, *SIZES[:-1]])


def selection(blank):
    draw, count = np.random.default_rng(1), SIZES.sum()
    features = (draw.normal(size=(count, 3)) * draw.choice([0.1, 9], (count, 1))).astype("f4")
    features[STARTS[5]] = np.nan
    split = Split(features, draw.integers(2, size=count), np.zeros(count, int))
    rows = ScoredRows({"on_host": split, "labels": split.labels}.__getitem__, count, 0, 0)
    return Selection([0, 1], rows, [0, STARTS[10], count], blank, STARTS)


@pytest.mark.parametrize(("query", "arrays"), planned(Binomial(), 3), ids=lambda q: str(q)[:6])
def test_a_person_adds_the_mean_of_their_usable_rows(query, arrays):
    blank = np.arange(SIZES.sum()) % 5 == 0
    chosen, parts = selection(blank), []
    with np.errstate(all="ignore"):
        factors = query.factors(chosen.rows.on_host, arrays)
    for start, size in zip(STARTS, SIZES, strict=True):
        usable = [factors[row] for row in range(start, start + size) if not blank[row]]
        clipped = [np.nan_to_num(each / max(np.linalg.norm(each), 1)) for each in usable]
        clipped = [c * np.isfinite(u).all() for c, u in zip(clipped, usable, strict=True)]
        clipped = clipped or [np.zeros(factors.shape[1:])]
        if factors.ndim == 2:
            parts.append(np.mean(clipped, axis=0))
        elif query.of_means:
            parts.append(np.mean(clipped, axis=0).T @ np.mean(clipped, axis=0))
        else:
            parts.append(np.mean([each.T @ each for each in clipped], axis=0))
    assert max(map(np.linalg.norm, parts)) <= 1 + 1e-9
    expected = [np.sum(parts[:10], axis=0), np.sum(parts[10:], axis=0)]
    np.testing.assert_allclose(bounded_sums(query, chosen, arrays), expected, atol=1e-8)


def test_a_users_query_cannot_read_several_rows_of_a_person():
    @dataclass(frozen=True)
    class Mine(Moment):
        def factors(self, rows, public):
            return rows.features - rows.features.mean(axis=0)

    with pytest.raises(FlDpError, match="cannot be a Moment"):
        bounded_sums(Mine(), selection(None), {})
