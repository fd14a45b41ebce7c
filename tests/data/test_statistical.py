"""Files of Stata, SPSS and SAS, and REDCap's exports."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fl_dp
from fl_dp import FlDpError
from fl_dp.data.encoding.schema import Schema
from tests.data.tables import CLINIC, SOME, assert_alike, load, written

CODED = CLINIC.assign(sex=1 + (CLINIC["sex"] == "Male"))
LABELS = {"sex": {1: "Female", 2: "Male", 9: "Not asked"}}


def test_stata_with_labels_dates_and_its_own_missing_values():
    seen = pd.Timestamp("2020-01-01") + pd.to_timedelta(CLINIC["egfr"] * 9, "D")
    CODED.assign(seen=seen).to_stata(
        "t.dta", write_index=False, value_labels=LABELS, convert_dates={"seen": "td"}
    )
    assert_alike(load("t.dta"), load(CLINIC.assign(seen=seen)))
    pyreadstat.write_dta(written(CLINIC, bmi="a"), "t.dta", missing_user_values={"bmi": ["a"]})
    assert_alike(load("t.dta"), load(written(CLINIC, bmi=None)))


def test_spss_declares_missing_values_that_later_rows_follow_too():
    frame = CODED.assign(bmi=CODED["bmi"].mask(SOME, -999), crp=CODED["crp"].mask(SOME, 995))
    ranges = {"bmi": [-999], "crp": [{"lo": 990, "hi": 999}]}
    pyreadstat.write_sav(frame, "t.SAV", variable_value_labels=LABELS, missing_ranges=ranges)
    data, empty = load("t.SAV"), written(CLINIC, bmi=None, crp=None)
    assert_alike(data, load(empty))
    later = data.encoding.transform(written(empty, bmi=-999))
    np.testing.assert_array_equal(later, data.encoding.transform(empty))


def test_a_labelled_code_can_be_declared_missing_and_a_partly_labelled_scale_stays_a_quantity():
    frame = CODED.assign(sex=CODED["sex"].mask(SOME, 9), pain=CODED["age"] % 7 + 1)
    labels = LABELS | {"pain": {1: "None", 7: "Worst", 99: "Refused"}, "age": {95: "95 or older"}}
    pyreadstat.write_sav(frame, "t.sav", variable_value_labels=labels)
    assert load("t.sav").groups == ("Female", "Male", "Not asked")
    expected = written(CLINIC, sex=None).assign(pain=frame["pain"])
    assert_alike(load("t.sav", missing={"SEX": 9}), load(expected))


def test_a_sas_transport_file():
    pyreadstat.write_xport(CLINIC, "t.xpt")
    assert_alike(load("t.xpt"), load(CLINIC))


def redcap(kind):
    """Three visits for each person, as REDCap exports them and with all their cells."""
    whole = CLINIC.assign(record_id=np.arange(len(CLINIC)) // 3)
    once = ["age", "sex", "bmi"]
    whole[once] = whole.groupby("record_id")[once].transform("first")
    baselines = whole[["record_id", *once]].drop_duplicates("record_id")
    visits = written(whole.drop(columns=once), crp=None)
    if kind == "redcap_event_name":
        baselines[kind] = "enrolment"
    visits[kind] = np.arange(len(visits)) % 3 + 1
    rows = pd.concat([baselines, visits]).sort_values("record_id", kind="stable")
    return rows, written(whole, crp=None).assign(**{kind: visits[kind]})


@pytest.mark.parametrize("kind", ["redcap_repeat_instance", "redcap_event_name"])
def test_a_persons_baseline_reaches_their_rows_and_no_visit_fills_another(kind):
    rows, whole = redcap(kind)
    rows.to_csv("t.csv", index=False)
    with pytest.raises(FlDpError, match=r"REDCap.*dataset\.person=record_id"):
        load("t.csv")
    people = Schema(person="record_id")
    assert_alike(load("t.csv", people, drop=kind), load(whole.drop(columns=kind), people))


@pytest.mark.slow
def test_single_rows_of_a_redcap_export_cannot_be_protected(small):
    redcap("redcap_repeat_instance")[0].to_csv("people.csv", index=False)
    settings = *small, "dataset.target=event", "dataset.person=record_id"
    with pytest.raises(FlDpError, match=r"privacy\.unit=row: in a REDCap export"):
        fl_dp.run(*settings, "privacy.unit=row")
    assert fl_dp.run(*settings)["privacy.unit"].item() == "person"
