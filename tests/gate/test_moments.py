"""A `Moment` reads several of a person's rows, and a person still moves its sum by at most 1."""

from dataclasses import dataclass

import numpy as np
import pytest

from fl_dp.data.dataset import Split
from fl_dp.errors import FlDpError
from fl_dp.gate.client import People
from fl_dp.gate.moments import Factors, Inputs, Moment, OuterProducts, OuterProductsOfMeans
from fl_dp.gate.rows import ScoredRows, Selection
from fl_dp.gate.sums import bounded_sums
from fl_dp.methods.newton.families import Binomial, PiecewiseExponential
from fl_dp.methods.newton.queries import planned

SIZES = np.random.default_rng(0).integers(1, 9, 2100)  # of people, whose rows are more than a chunk
STARTS = np.cumsum([0, *SIZES[:-1]])


def selection(blank):
    draw, count = np.random.default_rng(1), SIZES.sum()
    features = (draw.normal(size=(count, 3)) * draw.choice([0.1, 9], (count, 1))).astype("f4")
    features[STARTS[5]] = np.nan
    labels = draw.integers(2, size=count)
    times = np.column_stack([draw.exponential(2, count), labels]).astype("f4")
    split = Split(features, labels, np.zeros(count, int), times)
    rows = ScoredRows({"on_host": split, "labels": split.labels}.__getitem__, count, 0, 0)
    return Selection([0, 1], rows, [0, STARTS[10], count], blank, STARTS)


QUERIES = [*planned(Binomial(), 3), *planned(PiecewiseExponential((1.0, 3.0)), 3)[2:]]


@pytest.mark.parametrize(("query", "arrays"), QUERIES, ids=lambda q: str(q)[:6])
def test_a_person_adds_the_mean_of_their_usable_rows(query, arrays):
    blank = np.arange(SIZES.sum()) % 5 == 0
    chosen, parts = selection(blank), []
    arrays = arrays | {"bounds": np.array([4.0, 1.0, 1.0, 4.0])} if "bounds" in arrays else arrays
    with np.errstate(all="ignore"):
        values = query.inputs(chosen.rows.on_host, arrays)
        heads, scales = query.factors(chosen.rows.on_host, Inputs.of(values), arrays)
    factors = np.concatenate([heads, scales[:, None] * values], axis=1).transpose(2, 0, 1)
    for start, size in zip(STARTS, SIZES, strict=True):
        usable = [factors[row] for row in range(start, start + size) if not blank[row]]
        clipped = [np.nan_to_num(each / max(np.linalg.norm(each), 1)) for each in usable]
        clipped = [c * np.isfinite(u).all() for c, u in zip(clipped, usable, strict=True)]
        clipped = clipped or [np.zeros(factors.shape[1:])]
        if isinstance(query, OuterProductsOfMeans):
            parts.append(np.mean(clipped, axis=0).T @ np.mean(clipped, axis=0))
        elif isinstance(query, OuterProducts):
            parts.append(np.mean([each.T @ each for each in clipped], axis=0))
        else:
            parts.append(np.mean(clipped, axis=0)[0])
    assert max(map(np.linalg.norm, parts)) <= 1 + 1e-9
    expected = [np.sum(parts[:10], axis=0), np.sum(parts[10:], axis=0)]
    np.testing.assert_allclose(bounded_sums(query, chosen, arrays), expected, atol=1e-8)


def test_inputs_that_were_kept_serve_no_other_basis():
    (query, arrays), chosen = QUERIES[1], selection(None)
    arrays = arrays | {"basis": arrays["basis"].copy(), "length": np.array([1e3])}
    first = bounded_sums(query, chosen, arrays)
    arrays["basis"] *= 2
    np.testing.assert_allclose(bounded_sums(query, chosen, arrays), 4 * first)


def test_a_person_with_many_rows_is_read_at_evenly_spaced_usable_ones():
    people = np.repeat([0, 1, 2], [2, 12, 5])
    blank = np.isin(np.arange(19), [2, 3, 4, 5, 14, 15, 16])
    train = Split(np.zeros((19, 1)), people, people, blank=blank)
    read = People.of(np.arange(19), people, train).at_most(4)
    assert read.rows.tolist() == [0, 1, 6, 8, 10, 12, 17, 18, 14, 15]
    assert read.starts.tolist() == [0, 2, 6]


@dataclass(frozen=True)
class OwnFactors(Moment):
    def factors(self, rows, inputs, public):
        return Factors(
            (rows.features - rows.features.mean(axis=0)).T[None], np.ones((1, len(rows)))
        )


class OwnInputs(type(QUERIES[1][0])):
    @staticmethod
    def inputs(rows, public):
        return (rows.features - rows.features.mean(axis=0)).T


@pytest.mark.parametrize("query", [OwnFactors(), OwnInputs()])
def test_a_users_query_cannot_read_several_rows_of_a_person(query):
    with pytest.raises(FlDpError, match="cannot be a Moment"):
        bounded_sums(query, selection(None), QUERIES[1][1])
