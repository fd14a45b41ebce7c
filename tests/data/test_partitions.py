from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from fl_dp.data.partitions import Column, Dirichlet, DirichletMix, Group, Iid, Quantity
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
    for partition in (Iid(), Dirichlet(alpha), DirichletMix(alpha), Group(alpha), Quantity(alpha)):
        clients = partition.deal(DATA, nodes, np.random.default_rng(seed))
        assert len(clients) == nodes
        np.testing.assert_array_equal(np.sort(np.concatenate(clients)), np.arange(3000))
        if type(partition) in (Iid, DirichletMix):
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


@pytest.mark.parametrize(("partition", "skewed"), [(Quantity(0.5), ()), (Group(0.5), ("groups",))])
def test_quantity_skews_only_the_sizes_and_group_the_protected_attribute(partition, skewed):
    clients = [own for own in partition.deal(DATA, 8, np.random.default_rng(0)) if len(own) > 30]
    assert max(map(len, clients)) > 3 * min(map(len, clients))
    for name in ("labels", "groups"):
        values = getattr(DATA.train, name)
        counts = [np.bincount(values[own], minlength=values.max() + 1) for own in clients]
        assert (chi2_contingency(counts).pvalue < 1e-3) == (name in skewed)


def test_dealing_by_group_needs_groups_and_takes_rows_of_none():
    with pytest.raises(FlDpError, match=r"partition=group.*dataset\.protected"):
        Group(1.0).count(replace(DATA, groups=()), 3)
    strays = replace(DATA, train=replace(DATA.train, groups=DATA.train.groups - 1))
    assert sum(map(len, Group(1.0).deal(strays, 3, np.random.default_rng(0)))) == 3000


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
