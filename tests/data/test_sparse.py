"""Rows that are kept as indices give what the same rows give when written out."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_dp.audits.canary import Canary
from fl_dp.audits.membership import Membership
from fl_dp.data.encoding import sparse
from fl_dp.data.sources.table import Table
from fl_dp.data.splitting.validation import Validation
from fl_dp.methods.input import Input
from fl_dp.methods.output import Output
from fl_dp.models.dense import Mlp, Network
from tests.builders import job, lane, people, start_of, trained
from tests.engines.engines import ALL, OnHost


@dataclass(frozen=True, kw_only=True)
class AsIndices(Table):
    keeps_indices: ClassVar = True


@cache
def both(seed):
    kinds = Table, AsIndices
    return [kind(frame=people(seed=seed), target="hired", protected="sex").load() for kind in kinds]


DENSE, SPARSE = both(0)
METHODS = [
    {"audit": Canary(100), "model": Mlp((8,))},
    {"audit": Membership(2)},
    {"mechanism": Input(1.0, 0.2)},
    {"mechanism": Output(1.0, 0.5, 0.01)},
]


@pytest.mark.slow
@given(st.integers(0, 5), st.floats(0.1, 5))
def test_the_encoding_is_the_same_even_after_rows_are_moved_and_shortened(seed, norm):
    dense, kept = (Validation(0.2).set_aside(d, seed).with_row_norm(norm) for d in both(seed))
    assert isinstance(kept.test.features, sparse.SparseRows)
    for part in ("train", "test"):
        found, expected = (getattr(data, part).features for data in (kept, dense))
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("hidden", [(), (5,)])
def test_every_engine_takes_them(monkeypatch, name, hidden):
    monkeypatch.setattr(sparse, "_MOST_CELLS", 50 * DENSE.width)
    network = Network((DENSE.width, *hidden, 2))
    lanes = [lane(start_of(network), range(60), clip=0.5, sigma=0.3, steps=2)]
    engine, reference = OnHost(name, SPARSE, network), OnHost("opacus cpu", DENSE, network)
    models = reference.train(lanes)
    np.testing.assert_allclose(engine.train(lanes), models, atol=1e-5)
    for held_out in (True, False):
        found, expected = (each.scores(models, held_out) for each in (engine, reference))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    found, expected = (
        e.gradient_norms(e.put(models[0]), np.arange(120)).tolist()
        for e in (engine.engine, reference.engine)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("changes", METHODS)
def test_whatever_reads_rows_gives_the_same_metrics(changes):
    dense, kept = (trained(data, job(**changes)) for data in (DENSE, SPARSE))
    assert not kept.failure
    assert kept.state.history[-1] == pytest.approx(dense.state.history[-1], abs=2e-3, nan_ok=True)
