"""Sites with their own units, codes and column names. Every row is invented."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp import FlDpError
from fl_dp.config.parsing.overrides import parse
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.quantities import read_quantity
from fl_dp.data.sources.table import Table
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.streams import Streams
from tests.data.tables import CLINIC, assert_alike, load

WEST = CLINIC.index >= 400
SITES = np.repeat(["east", "north", "west"], 200)


def with_west(table=CLINIC, **columns):
    """The table with other cells in the last site's rows."""
    return table.assign(**{c: table[c].astype(object).mask(WEST, v) for c, v in columns.items()})


def folder(table, sites=SITES):
    Path("sites").mkdir(exist_ok=True)
    for site, rows in table.groupby(sites):
        rows.to_csv(f"sites/{site}.csv", index=False)
    return "sites"


@pytest.mark.parametrize(
    ("column", "cells", "how"),
    [
        ("crp", CLINIC["crp"] * 10, {"divide": 10}),
        ("bmi", CLINIC["bmi"] / 4, {"multiply": 4}),
        ("bmi", CLINIC["bmi"] * 2 + 32, {"divide": 2, "add": -16}),
        ("sex", CLINIC["sex"].str[0], {"values": {"F": "Female", "m": "Male"}}),
        ("event", CLINIC["event"] + 1, {"values": {1: 0, 2: 1}}),
    ],
)
def test_another_unit_or_coding_stops_a_study_until_it_is_mapped(column, cells, how):
    path = folder(with_west(**{column: cells}))
    with pytest.raises(FlDpError, match=rf"At west, {column} .*'dataset\.map\.west\.{column}=\{{"):
        load(path)
    data, expected = load(path, map={"West": {column: how}}), load(CLINIC)
    assert (data.classes, data.groups) == (expected.classes, expected.groups)
    np.testing.assert_array_equal(data.train.labels, expected.train.labels)
    np.testing.assert_allclose(data.train.features, expected.train.features, atol=1e-5)


def test_a_map_in_the_wrong_direction_is_noticed():
    path = folder(with_west(crp=CLINIC["crp"] * 10))
    with pytest.raises(FlDpError, match="At west, crp"):
        load(path, map={"west.crp.multiply": 10})


def test_a_time_in_months_and_events_in_other_codes_are_noticed_at_one_of_two_sites():
    days = pd.Series(np.random.default_rng(0).exponential(400, len(CLINIC)))
    table = with_west(CLINIC.assign(days=days), days=days / 30, event=CLINIC["event"] + 1)
    path = folder(table, np.where(WEST, "west", "east"))
    recoded = {"west.event.values": {1: 0, 2: 1}}
    for maps, message in ((None, "event has 1, 2, in place of 0, 1"), (recoded, "days is")):
        with pytest.raises(FlDpError, match=f"At west, {message}"):
            Table(path=path, target="days", map=maps).load(
                Schema(event="event"), None, read_quantity
            )


def test_sites_that_differ_in_their_patients_pass():
    generator = np.random.default_rng(0)
    wards = [f"{site} {place % 4}" for place, site in enumerate(SITES)]
    table = with_west(
        CLINIC.assign(ward=wards, beds=np.where(WEST, 40, 900), record_id=CLINIC.index**2),
        age=pd.Series(generator.integers(1, 18, len(CLINIC))),
        sex="Female",
        crp=CLINIC["crp"] * 2.5,
        event=pd.Series(1 * (generator.random(len(CLINIC)) < 0.03)),
    )
    assert {"age", "beds", "crp", "ward"} <= set(load(folder(table)).encoding.columns)


def test_the_advice_confirms_a_real_difference_as_it_is_typed():
    table = with_west(bmi=CLINIC["bmi"] / 4, egfr=CLINIC["egfr"] * 20)
    sites = np.where(WEST, "St. Anne's", SITES)
    path = folder(table.rename(columns={"bmi": "Mass (kg)"}), sites)
    with pytest.raises(FlDpError) as stopped:
        load(path)
    typed = re.search(r"add ('dataset\.differs=.*')\.$", str(stopped.value))[1]
    (advised,) = parse(shlex.split(typed))["dataset.differs"]
    for differs in (tuple(advised), "St. Anne's", ("egfr", "mass (kg)")):
        assert "egfr" in load(path, differs=differs).encoding.columns
    with pytest.raises(FlDpError, match="Mass"):
        load(path, differs="egfr")


def test_a_column_of_hospitals_is_compared_and_mapped_but_other_clients_are_not():
    table = with_west(bmi=CLINIC["bmi"] * 4)
    by_hospital, hospitals = Schema(client_column="hospital_id"), {"hospital_id": SITES}
    with pytest.raises(FlDpError, match="At west, bmi"):
        load(table.assign(**hospitals), by_hospital)
    data = load(table.assign(**hospitals), by_hospital, map={"west.bmi": {"divide": 4}})
    assert_alike(data, load(CLINIC))
    assert "bmi" in load(table.assign(band=SITES), Schema(client_column="band")).encoding.columns


def test_a_renamed_column_keeps_its_marks_of_missing_values():
    gaps = CLINIC.index % 9 == 0
    table = with_west(bmi=CLINIC["bmi"] * 4)
    path = folder(table.assign(bmi=table["bmi"].mask(gaps, -999)))
    west = pd.read_csv("sites/west.csv").rename(columns={"bmi": "mass", "event": "died"})
    west.to_csv("sites/west.csv", index=False)
    maps = {"west": {"bmi": {"column": "mass", "divide": 4}}, "west.event.column": "died"}
    expected = load(CLINIC.assign(bmi=CLINIC["bmi"].mask(gaps)))
    assert_alike(load(path, map=maps, missing=(-999,)), expected)


def test_decimal_commas_are_converted_once_they_are_stated():
    commas = (CLINIC["bmi"] * 4).astype(str).str.replace(".", ",")
    path, maps = folder(with_west(bmi=commas)), {"west.bmi.divide": 4}
    with pytest.raises(FlDpError, match=r"dataset\.decimal=comma"):
        load(path, map=maps)
    assert_alike(load(path, map=maps, decimal="comma"), load(CLINIC))


@pytest.mark.parametrize(
    ("maps", "message"),
    [
        ({"wets.bmi": {"divide": 4}}, "no site 'wets'. Did you mean 'west'"),
        ({"west.bmj": {"divide": 4}}, "no column 'bmj'"),
        ({"west.bmi": {"devide": 4}}, "has no 'devide'. Did you mean 'divide'"),
        ({"west.bmi": {"divide": 0}}, r"dataset\.map\.west\.bmi=.* not 0"),
        ({"west.bmi": 4}, "write it as in"),
        ({"west": 4}, "write it as in"),
    ],
)
def test_a_map_that_would_do_nothing_is_refused(maps, message):
    with pytest.raises(FlDpError, match=message):
        load(folder(CLINIC), map=maps)


def test_a_map_needs_sites():
    with pytest.raises(FlDpError, match=r"dataset\.map needs sites"):
        load(CLINIC, map={"west.bmi": {"divide": 4}})


def test_a_release_only_notes_a_difference_and_reads_the_rows_as_they_are():
    path = folder(with_west(bmi=CLINIC["bmi"] * 4))
    declared = {
        "bounds": dict.fromkeys(["age", "crp", "egfr", "bmi"], (0, 130)),
        "categories": {"sex": ("Female", "Male"), "event": (0, 1)},
    }
    release = Schema("declared", split="coins"), PrivateSchema(1.0, 1e-5, "replace", Streams(0))
    noted = load(path, *release, **declared)
    confirmed = load(path, *release, **declared, differs="west")
    assert_alike(noted, confirmed)
    assert ["At west" in "".join(data.notes) for data in (noted, confirmed)] == [True, False]


@pytest.mark.slow
def test_maps_on_the_command_line_reach_an_export_and_confirming_makes_no_other_job(small):
    table = with_west(bmi=CLINIC["bmi"] * 4, event=CLINIC["event"] + 1)
    path = folder(table.rename(columns={"bmi": "body mass"}))
    declared = {"dataset.bounds": dict.fromkeys(["age", "crp", "egfr", "body mass"], (0, 130))}
    declared["dataset.categories"] = {"sex": ["Female", "Male"], "event": [0, 1]}
    maps = "dataset.map.west.body mass={divide: 4}", "dataset.map.west.event.values={1: 0, 2: 1}"
    settings = *small, f"dataset.path={path}", "dataset.target=event", declared, *maps
    run = fl_dp.run(*settings)
    assert fl_dp.run(*settings, "dataset.differs=[west]")["run_id"].item() == run["run_id"].item()
    fl_dp.export(run, "out")
    assert fl_dp.load_results()["dataset.map"].nunique(dropna=False) == 1
