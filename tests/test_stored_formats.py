"""What a release stored must open in every later one. Add a fixture for a new format; keep the old.

format-1.tar.xz is a store with two runs on a synthetic table, with the rows and the predictions
that the release gave for them, and the checkpoint of a third job.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.tracking.store import Store


@pytest.fixture(autouse=True)
def _unpacked(_in_its_own_folder):
    pytest.importorskip(
        "mlflow", "3.18"
    )  # which made the store; MLflow opens none from a later one
    with tarfile.open(Path(__file__).parent / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.mark.slow
def test_runs_and_models_of_format_1_open():
    expected, rows = json.loads(Path("expected.json").read_text()), pd.read_csv("people.csv")
    results = fl_dp.load_results()
    assert set(results["run_id"]) == set(expected) and len(fl_dp.load_results(by_round=True)) == 6
    for _, run in results.iterrows():
        stored = expected[run["run_id"]]
        assert run[list(stored["metrics"])].to_dict() == pytest.approx(
            stored["metrics"], nan_ok=True
        )
        found = fl_dp.load_model(run["run_id"]).predict_proba(rows.head(20))
        np.testing.assert_allclose(found, stored["probabilities"], atol=1e-5)
    assert "fairness/tpr/<=50" in pd.read_csv(fl_dp.report().page.with_name("results.csv"))
    assert len(Checkpoint.load(Path("checkpoint.npz")).state.history) == 3


def test_a_later_format_is_refused_by_name():
    store = Store.at(None).open()
    store.client.set_tag(store.runs()[0].id, "format", "2")
    with pytest.raises(fl_dp.FlDpError, match="Upgrade fl_dp"):
        fl_dp.load_results()
