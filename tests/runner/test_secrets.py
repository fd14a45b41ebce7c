"""Secret noise, and the count of what it has spent, through accidents."""

import pytest

import fl_dp
from fl_dp.tracking import sqlite
from fl_dp.tracking.store import Store
from tests.builders import people


@pytest.mark.slow
def test_a_tables_readers_are_in_any_experiment_and_deleted_or_not(small, monkeypatch):
    lines = [], ["rerun=true"], ["tracking.experiment=other"]
    runs = [fl_dp.run(*small, *line)["run_id"].item() for line in lines]
    people(300).to_csv("people.csv", index=False)
    fl_dp.run(*small)
    store = Store.at(None)
    fingerprint = store.run(runs[0]).tags["data.fingerprint"]
    store.client.delete_experiment(Store.at(None, "other").experiment_id)
    assert [run.id for run in store.readers_of(fingerprint)] == runs[::-1]
    monkeypatch.setattr(sqlite, "read_tagged", lambda *_: None)  # as for a server
    assert [run.id for run in store.readers_of(fingerprint)] == runs[::-1]
    assert Store.at("sqlite:///missing.db").readers_of(fingerprint) == []
