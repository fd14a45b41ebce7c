"""One file for each site."""

import json
from pathlib import Path

import pandas as pd
import pytest

import fl_dp
from fl_dp import FlDpError
from fl_dp.data.partitions import Column
from tests.data.tables import CLINIC, assert_alike, load

WHOLE = CLINIC.rename(columns={"crp": "crp_level"})
EAST, NORTH, SOUTH = WHOLE[:100], WHOLE[100:300], WHOLE[300:]


@pytest.fixture(autouse=True)
def _sites():
    Path("sites").mkdir()
    EAST.to_csv("sites/east.csv", index=False)
    respelt = NORTH.iloc[:, ::-1].rename(columns={"crp_level": "CRP Level", "event": "Event"})
    respelt.to_csv("sites/north.csv.gz", index=False, sep=";", decimal=",")
    SOUTH.to_parquet("sites/south.parquet", index=False)
    for other in ("README.txt", ".east.csv", "~$east.xlsx"):
        Path("sites", other).write_text("no table")


@pytest.mark.parametrize("path", ["sites", "sites/", "sites/*", "**/[ens]*.*"])
def test_files_that_differ_in_format_order_and_spelling_are_one_table(path):
    data = load(path)
    assert_alike(data, load(WHOLE))
    assert Column("site_file").names(data, 3) == ["east", "north", "south"]
    assert set(data.cells.index[data.cells["site_file"] == "north"]) <= set(NORTH.index)


def test_a_column_that_a_site_lacks_is_missing_there_unless_it_may_have_another_name():
    EAST.drop(columns="bmi").to_csv("sites/east.csv", index=False)
    data = load("sites")
    assert "bmi is missing for all of east" in data.notes
    assert_alike(data, load(WHOLE.assign(bmi=WHOLE["bmi"][100:])))
    EAST.rename(columns={"bmi": "body_mass"}).to_csv("sites/east.csv", index=False)
    with pytest.raises(
        FlDpError, match=r"north lacks 'body_mass'.*east lacks 'bmi'.*dataset\.drop"
    ):
        load("sites")
    assert_alike(load("sites", drop="body_mass"), data)


def test_what_is_no_sites_file_is_refused():
    with pytest.raises(FlDpError, match="no table is there"):
        load("sites/*.tsv")
    pd.DataFrame({"name": ["age"], "unit": ["years"]}).to_csv("sites/codes.csv", index=False)
    with pytest.raises(FlDpError, match="codes has no column 'event'"):
        load("sites")
    EAST.to_parquet("sites/east.parquet")
    with pytest.raises(FlDpError, match=r"east\.csv and east\.parquet are of one site"):
        load("sites")


def test_the_held_out_file_may_be_spelt_otherwise_and_be_of_no_site():
    Path("sites/north.csv.gz").rename("held.csv.gz")
    data = load("sites", test_path="held.csv.gz")
    assert (len(data.train), len(data.test)) == (400, 200)


@pytest.mark.slow
def test_each_file_is_a_client_unless_a_partition_is_given(small, capsys):
    settings = *small, "dataset.path=sites/*", "dataset.target=event", "nodes=5"
    assert fl_dp.run(*settings)["nodes"].item() == 3
    assert "3 clients, with rows: south" in capsys.readouterr().out
    dealt = fl_dp.run(*settings, "partition=iid")
    assert dealt["nodes"].item() == 5 and "site_file" not in fl_dp.load_model(dealt).columns


@pytest.mark.slow
def test_a_model_of_several_files_can_be_released(small):
    declared = {"dataset.bounds": dict.fromkeys(["age", "crp_level", "egfr", "bmi"], (0, 130))}
    declared["dataset.categories"] = {"sex": ["Female", "Male"], "event": [0, 1]}
    settings = "dataset.path=sites", "dataset.target=event", "dataset.missing.bmi=[-999]"
    fl_dp.export(fl_dp.run(*small, *settings, declared), "out")
    about = json.loads(Path("out/encoding.json").read_bytes())
    assert about["missing"] == {"bmi": ["-999"]} and len(about["features"]) == 5
