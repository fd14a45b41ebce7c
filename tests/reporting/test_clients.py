from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.partitions import Dirichlet
from fl_dp.data.sources.table import Table
from fl_dp.streams import Streams
from tests.stored import privacy_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unrendered")]


def right_answers(run):
    """The table as it was split, and whether the stored model gets each held-out row right."""
    data = Table(path="people.csv", target="hired", protected="sex").load()
    rows = data.held_out_cells
    return data, rows.assign(right=fl_dp.load_model(run).predict(rows) == rows["hired"])


def reported():
    fl_dp.report(figures="clients")
    assert Path("reports/fl_dp/clients_1.png").exists()
    return pd.read_csv("reports/fl_dp/clients.csv").set_index("client")["accuracy"]


def test_a_columns_clients_are_scored_on_their_own_rows(small):
    runs = fl_dp.sweep(
        *small,
        "partition=column",
        "partition.column=site",
        "dataset.log_counts=true",
        seed=[0, 1],
        epsilon=1,
    )
    each = [right_answers(run)[1].groupby("site")["right"].mean() for _, run in runs.iterrows()]
    assert runs["clients/accuracy_mean"].tolist() == pytest.approx([own.mean() for own in each])
    assert reported().to_dict() == pytest.approx(((each[0] + each[1]) / 2).to_dict())


def test_clients_dealt_at_random_are_scored_by_their_mix(small):
    run = fl_dp.run(*small, "partition=dirichlet", "dataset.log_counts=true", epsilon=1)
    data, rows = right_answers(run)
    by_cell = rows.groupby(["hired", "sex"])["right"].mean().rename("expected")
    expected = data.cells.join(by_cell, on=["hired", "sex"])["expected"].to_numpy()
    clients = Dirichlet(1).deal(data, 3, Streams(0).generator("partition"))
    np.testing.assert_allclose(reported(), [expected[own].mean() for own in clients])


def test_without_logged_counts_only_the_sizes_are_drawn(small):
    fl_dp.run(*small, "partition=quantity")
    fl_dp.report(figures="clients")
    assert {file.name for file in Path("reports/fl_dp").glob("clients*")} == {
        "clients_1.png",
        "clients_1.pdf",
    }
    assert "dataset.log_counts=true" in Path("reports/fl_dp/index.html").read_text()


def test_clients_are_named_unless_epsilon_protects_them_whole(small):
    by_site = "partition=column", "partition.column=site"
    runs = fl_dp.sweep(*small, *by_site, "mechanism=dpsgd,client_level", n_jobs=1)
    by_row, whole = (
        [each["name"] for each in privacy_of(run)["clients"]] for run in runs["run_id"]
    )
    assert list(reported().index) == by_row == ["north", "south", "São Paulo"]
    assert whole == ["0", "1"]
