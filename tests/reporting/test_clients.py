from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.sources.table import Table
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


def test_clients_dealt_at_random_are_scored_on_rows_of_their_own(small):
    run = fl_dp.run(*small, "partition=dirichlet", epsilon=1).iloc[0]
    rows = pd.read_parquet(f"mlartifacts/{run['run_id']}/artifacts/predictions.parquet")
    expected = right_answers(run)[1]["right"].groupby(rows["client"].to_numpy()).mean()
    np.testing.assert_allclose(reported(), expected)
    np.testing.assert_allclose(run.filter(like="clients/accuracy/").astype(float), expected)
    assert "dataset.log_counts=true" in Path("reports/fl_dp/index.html").read_text()


def test_clients_are_named_unless_epsilon_protects_them_whole(small):
    by_site = "partition=column", "partition.column=site"
    runs = fl_dp.sweep(*small, *by_site, "mechanism=dpsgd,client_level", n_jobs=1)
    by_row, whole = (
        [each["name"] for each in privacy_of(run)["clients"]] for run in runs["run_id"]
    )
    assert list(reported().index) == by_row == ["north", "south", "São Paulo"]
    assert whole == ["0", "1"]
