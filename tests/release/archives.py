"""Unpack the store that a release made, and compare a run with what that release found."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

from tests.stored import privacy_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def unpacked(release):
    """Put a release's store in the working folder, and return its expected.json.

    Only one test may finish any one interrupted run: MLflow remembers a run's folder by its id for
    as long as the process lasts.
    """
    pytest.importorskip("mlflow", "3.18")  # which made the stores, and no earlier one opens them
    with tarfile.open(FIXTURES / f"release-{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    with closing(sqlite3.connect("mlflow.db", isolation_level=None)) as store:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            change = f"UPDATE {table} SET {column} = replace({column}, '/STORE', ?)"
            store.execute(change, [str(Path.cwd())])
    return json.loads(Path("expected.json").read_text())


def assert_same_record(run_id, expected, atol=1e-7):
    """Check a run's curves, its params and its clients' accounts against the release's."""
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    for key, curve in expected["curves"].items():
        points = sorted(client.get_metric_history(run_id, key), key=lambda point: point.step)
        values = [point.value for point in points]
        np.testing.assert_allclose(values, curve, 1e-4, atol, err_msg=key)
    stated = {key: text for key, text in expected["params"].items() if text != "null"}
    assert client.get_run(run_id).data.params.items() >= stated.items()
    accounts, released_accounts = (
        pd.json_normalize(report, "clients", ["unit", "neighbours"])
        for report in (privacy_of(run_id), expected["privacy"])
    )
    pd.testing.assert_frame_equal(accounts[list(released_accounts)], released_accounts, rtol=1e-6)


def checkpoints():
    """Return the content of every checkpoint in the working folder, by its path."""
    return {file: file.read_bytes() for file in Path("multirun").rglob("*.npz")}
