import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fl_dp.data.partitions import Column, Dirichlet, DirichletMix, Iid
from fl_dp.data.sources.table import Table
from fl_dp.errors import FlDpError
from tests.builders import people, synthetic

DATA = synthetic(rows=3000, classes=4)


def label_counts(partition, nodes, seed):
    clients = partition.deal(DATA, nodes, np.random.default_rng(seed))
    return np.array([np.bincount(DATA.train.labels[rows], minlength=4) for rows in clients])


@given(st.floats(1e-4, 1e4), st.integers(1, 600), st.integers(0, 99))
@example(0.01, 500, 0)
@example(0.01, 3000, 0)
def test_each_row_goes_to_exactly_one_client(alpha, nodes, seed):
    for partition in (Iid(), Dirichlet(alpha), DirichletMix(alpha)):
        clients = partition.deal(DATA, nodes, np.random.default_rng(seed))
        assert len(clients) == nodes
        np.testing.assert_array_equal(np.sort(np.concatenate(clients)), np.arange(3000))
        if type(partition) is not Dirichlet:
            assert np.ptp([len(rows) for rows in clients]) <= 1


@pytest.mark.parametrize("alpha", [0.3, 5])
def test_shares_have_the_variance_of_their_dirichlet_distribution(alpha):
    totals = np.bincount(DATA.train.labels)
    per_class = np.array([label_counts(Dirichlet(alpha), 5, s) / totals for s in range(300)])
    assert per_class.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.1)
    generator, q = np.random.default_rng(0), totals / 3000
    first = [DirichletMix(alpha).counts(totals * 100, 20, generator)[:, 0] for _ in range(500)]
    spread = np.var(np.array(first) / 15_000, axis=0).sum()
    assert spread == pytest.approx(np.sum(q * (1 - q)) / (alpha + 1), rel=0.1)


def test_a_column_makes_a_client_of_each_value():
    data = Table(frame=people(), target="hired", drop="site").load()
    partition = Column("Site")
    clients = partition.deal(data, partition.count(data, 15), np.random.default_rng(0))
    assert [set(data.cells["site"].iloc[rows]) for rows in clients] == [
        {"north"},
        {"south"},
        {"São Paulo"},
    ]
    with pytest.raises(FlDpError, match="Did you mean 'site'"):
        Column("sitte").count(data, 15)
