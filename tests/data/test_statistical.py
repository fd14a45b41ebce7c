"""Files of Stata, SPSS and SAS, and REDCap's exports."""

import shutil
from pathlib import Path
from zipfile import ZipFile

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
    later = data.encoding.transform(written(empty, bmi=-999, crp="992.5"))
    np.testing.assert_array_equal(later, data.encoding.transform(empty))


def test_a_labelled_code_can_be_declared_missing_and_a_partly_labelled_scale_stays_a_quantity():
    frame = CODED.assign(sex=CODED["sex"].mask(SOME, 9), pain=CODED["age"] % 7 + 1)
    labels = LABELS | {"pain": {1: "None", 7: "Worst", 99: "Refused"}, "age": {95: "95 or older"}}
    pyreadstat.write_sav(frame, "t.sav", variable_value_labels=labels)
    assert load("t.sav").groups == ("Female", "Male", "Not asked")
    expected = written(CLINIC, sex=None).assign(pain=frame["pain"])
    assert_alike(load("t.sav", missing={"SEX": 9}), load(expected))


def test_a_range_of_missing_values_may_be_open_and_may_be_given_in_the_settings():
    frame = CLINIC.assign(crp=CLINIC["crp"].mask(SOME, -7))
    pyreadstat.write_sav(frame, "t.sav", missing_ranges={"crp": [{"lo": -np.inf, "hi": -1}]})
    empty = written(CLINIC, crp=None)
    for data in (load("t.sav"), load(frame, missing={"crp": "-9 thru -1"})):
        assert_alike(data, load(empty))
        for later in (-9, -1, "-2,5"):
            inputs = data.encoding.transform(written(CLINIC, crp=later))
            np.testing.assert_array_equal(inputs, data.encoding.transform(empty))


@pytest.mark.parametrize(
    ("low", "high", "no_answer", "declared"),
    [
        (0, 10, [77, 88, 99], True),
        (0, 10, [77, 88, 99], False),
        (1, 7, [8, 9], True),
        (0, 100, [998, 999], False),
        (-5, 5, [-9, -8], False),
    ],
)
def test_a_scale_keeps_its_labelled_ends_beside_codes_for_no_answer(low, high, no_answer, declared):
    trust = pd.Series(np.resize(np.arange(low, high + 1), len(CLINIC)))
    frame = CLINIC.assign(trust=trust.mask(SOME, no_answer[0]))
    labels = {low: "None", high: "Full"} | {code: f"Refused ({code})" for code in no_answer}
    ranges = {"trust": no_answer} if declared else {}
    pyreadstat.write_sav(
        frame, "t.sav", variable_value_labels={"trust": labels}, missing_ranges=ranges
    )
    assert_alike(load("t.sav"), load(CLINIC.assign(trust=trust.mask(SOME))))


def test_yes_and_no_are_no_scale_however_far_apart_their_codes_are():
    smokes = CLINIC["age"] % 2 == 0
    labels = {"smokes": {1: "Yes", 5: "No", 8: "Unsure", 9: "Refused"}}
    frame = CLINIC.assign(smokes=np.where(smokes, 1, 5))
    pyreadstat.write_sav(
        frame, "t.sav", variable_value_labels=labels, missing_ranges={"smokes": [8, 9]}
    )
    assert_alike(load("t.sav"), load(CLINIC.assign(smokes=np.where(smokes, "Yes", "No"))))


def test_an_spss_portable_file():
    pyreadstat.write_por(CLINIC, "t.por")
    data, expected = load("t.por", encoding="latin-1"), load(CLINIC)
    assert (data.classes, data.groups) == (expected.classes, expected.groups)
    np.testing.assert_allclose(data.train.features, expected.train.features, atol=1e-6)


def test_a_sas_transport_file():
    pyreadstat.write_xport(CLINIC, "t.xpt")
    assert_alike(load("t.xpt"), load(CLINIC))


@pytest.mark.parametrize("encoding", ["latin-1", "latin_1", "latin1", "windows_1252", "mac_roman"])
def test_an_encoding_goes_by_any_of_pythons_names(encoding):
    pyreadstat.write_xport(CLINIC.replace({"Male": "M#nnlich"}), "t.xpt")
    file = Path("t.xpt")
    file.write_bytes(file.read_bytes().replace(b"M#nnlich", "Männlich".encode(encoding)))
    assert load("t.xpt", encoding=encoding).groups == ("Female", "Männlich")
    with pytest.raises(FlDpError, match=r"dataset\.encoding"):
        load("t.xpt")


@pytest.mark.parametrize("catalogue", ["t.sas7bcat", "formats.sas7bcat", "FORMATS.sas7bcat"])
def test_sas_labels_come_from_a_catalogue_beside_the_file(catalogue):
    pyreadstat.write_xport(CODED, "t.xpt", variable_format={"sex": "labels6.", "age": "BEST12."})
    assert any("SAS formats of sex, so" in note for note in load("t.xpt").notes)
    Path(catalogue).write_text("no catalogue")
    with pytest.raises(FlDpError, match=f"in {catalogue}, cannot be read"):
        load("t.xpt")

    # ReadStat's C library wrote this one. Its format LABELS has 1 for Female and 2 for Male.
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "formats.sas7bcat", catalogue)
    with ZipFile("t.zip", "w") as archive:
        for name in ("t.xpt", catalogue):
            archive.write(name, f"study/{name}")
    for path in ("t.xpt", "t.zip"):
        assert_alike(load(path), load(CLINIC))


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


@pytest.mark.slow
def test_a_stored_model_keeps_a_range_and_is_not_that_of_a_job_without_it(small):
    """Both files are read as the same cells, so their fingerprints cannot tell the jobs apart."""
    settings = *small, "dataset.path=t.sav", "dataset.target=event"
    pyreadstat.write_sav(CLINIC, "t.sav")
    before = fl_dp.run(*settings)
    pyreadstat.write_sav(CLINIC, "t.sav", missing_ranges={"age": [{"lo": 97, "hi": 99}]})
    after = fl_dp.run(*settings)
    assert before["run_id"].item() != after["run_id"].item()
    model = fl_dp.load_model(after, check=False)
    coded, empty = (model.predict_proba(CLINIC.assign(age=age)) for age in (98, None))
    np.testing.assert_array_equal(coded, empty)
