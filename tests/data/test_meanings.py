"""Tables whose columns are not what they seem. Every row is invented."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score

import fl_dp
from fl_dp import FlDpError
from fl_dp.data.checks import deciding_columns, warnings_about
from fl_dp.data.encoding.features import Category, Number
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.groups import Groups
from fl_dp.data.partitions import Column, Dirichlet, Iid
from fl_dp.data.sources.table import Table
from fl_dp.data.splitting.people import kept_together, people_in
from fl_dp.data.splitting.validation import Validation
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.streams import Streams
from fl_dp.tracking.store import Store
from tests.builders import job, people, started
from tests.stored import artifact

ROWS = 2000
FRAME, DRAW = people(ROWS), np.random.default_rng(1)
PATIENTS = DRAW.integers(10**5, 10**6, 150)[DRAW.integers(0, 150, ROWS)]


def load(frame, schema=None, estimator=None, **settings):
    source = Table(frame=frame, **{"target": "hired", "protected": "sex"} | settings)
    return source.load(schema, estimator)


def kind_of(data, column):
    return next((type(f) for f in data.encoding.features if f.column == column), None)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("id_student", DRAW.integers(1, 10**4, ROWS), None),
        ("patient_nbr", PATIENTS, None),
        ("PatientID", [f"P{each}" for each in PATIENTS], None),
        ("case_number", DRAW.integers(1, 10**4, ROWS), None),
        ("admission_type_id", DRAW.integers(1, 9, ROWS), Category),
        ("zip", DRAW.choice([10115, 80331, 20095], ROWS), Category),
        ("diag", DRAW.choice(["038", "428", "250.83", "786"], ROWS), Category),
        ("diag", DRAW.choice(["V57", "428", "401"], ROWS, p=[0.05, 0.5, 0.45]), Category),
        ("number_inpatient", DRAW.integers(0, 9, ROWS), Number),
        ("education_num", DRAW.integers(1, 17, ROWS), Number),
        ("num_students", DRAW.integers(10, 40, ROWS), Number),
        ("body_mass_index", DRAW.integers(18, 40, ROWS), Number),
        ("paid", DRAW.integers(1, 10**6, ROWS), Number),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_identifiers_are_left_out_codes_are_categories_and_the_summary_says_which(
    name, values, kind
):
    data = load(FRAME.assign(**{name: values}))
    assert kind_of(data, name) is kind
    assert (name in data.left_out) == (kind is None)
    assert any(f"{name}: read as" in note for note in data.notes) == (kind is Category)
    if kind is not Number and not isinstance(values, list):
        assert kind_of(load(FRAME.assign(**{name: values}), bounds={name: (0, 9)}), name) is Number


def test_a_private_schema_reads_the_same_names_alike():
    frame = FRAME.assign(patient_id=PATIENTS, ward_id=PATIENTS % 3, start=44_197 + PATIENTS % 900)
    estimator = PrivateSchema(50, 1e-5, False, Streams(0))
    data = load(frame, Schema("private", dates="start"), estimator)
    assert (kind_of(data, "patient_id"), kind_of(data, "ward_id")) == (None, Category)
    assert [f.reader for f in data.encoding.features if f.column == "start"] == ["year", "month"]


def test_no_training_row_changes_what_a_column_is_taken_for():
    frame = FRAME.assign(diag=DRAW.choice(["428", "401", "786"], ROWS))
    before = load(frame)
    frame.loc[before.cells.index, "diag"] = "V57"
    assert load(frame).encoding == before.encoding


def test_a_repeated_person_is_noticed_and_can_be_kept_in_one_place():
    frame = FRAME.assign(patient_nbr=PATIENTS)
    (warning,) = warnings_about(load(frame), None)
    assert warning.startswith("100% of the held-out") and "dataset.person=patient_nbr" in warning
    data = Validation(0.2).set_aside(whole := load(frame, Schema(person="patient_nbr")), 0)
    validating = set(whole.cells["patient_nbr"]) - set(data.cells["patient_nbr"])
    assert frame["patient_nbr"].isin(validating).sum() == data.validation_rows
    assert not list(warnings_about(data, None)) and kind_of(data, "patient_nbr") is None
    for partition in (Iid(), Dirichlet(0.5), Column("site")):
        (run,) = started(data, job(partition=partition))
        held = [set(data.cells["patient_nbr"].iloc[client.rows]) for client in run.clients]
        held += [validating, set(data.held_out_cells["patient_nbr"])]
        assert sum(map(len, held)) == len(set().union(*held)) == 150
        assert sum(client.size for client in run.clients) == len(data.train)
    with pytest.raises(FlDpError, match="rows at several clients"):
        load(frame, Schema(person="patient_nbr", client_column="site", hold_out="clients"))


def test_rows_that_name_nobody_are_not_one_person():
    whose = people_in(pd.Series(["p1", "", "p2", None, "?", "P1 ", ""]))
    assert pd.factorize(whose)[0].tolist() == [0, 1, 2, 3, 4, 0, 5]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1))
def test_people_go_to_the_client_of_their_first_row(rows):
    whose, owners = np.array(rows).T
    together = kept_together([np.flatnonzero(owners == client) for client in range(4)], whose)
    first = dict(reversed(rows))
    for client, own in enumerate(together):
        assert sorted(own) == [row for row, person in enumerate(whose) if first[person] == client]


@pytest.mark.slow
def test_columns_that_give_the_label_away_are_named():
    hired = (FRAME["hired"] == "yes").to_numpy()
    frame = FRAME.assign(
        ever=1 * (hired | (DRAW.random(ROWS) < 0.03)),
        started=FRAME["joined"].where(hired),
        salary=np.where(hired, 3000, 0) + DRAW.normal(0, 500, ROWS),
    )
    assert set(deciding_columns(load(frame))) == {"ever", "started", "salary"}
    assert deciding_columns(load(FRAME)) == {}


def test_a_small_third_class_hides_no_column_that_gives_the_label_away():
    hired, void = FRAME["hired"] == "yes", np.arange(ROWS) % 7 == 0
    frame = FRAME.assign(hired=FRAME["hired"].mask(void & ~hired, "void"))
    frame["cycles"] = np.where(hired, FRAME["age"] // 2, 45)
    assert deciding_columns(load(frame, positive="yes")) == {"cycles": 1}
    assert deciding_columns(load(frame, protected=None)) == {"cycles": 1}


@pytest.mark.parametrize("name", ["rownames", "X", "X.1", "...1", "Unnamed: 0", "", "line"])
def test_row_numbers_are_no_feature(name):
    frame = FRAME.sort_values("hired", ignore_index=True)
    frame.insert(0, name, np.arange(ROWS) + 1)
    assert load(frame).encoding == load(frame.iloc[:, 1:]).encoding
    if name != "line":  # which only its cells give away
        private = load(frame, Schema("private"), PrivateSchema(50, 1e-5, False, Streams(0)))
        assert list(private.left_out) == [name or "unnamed 1"]


def test_x_beside_y_is_a_measurement():
    frame = FRAME.rename(columns={"age": "X", "score": "Y"})
    assert kind_of(load(frame), "X") is kind_of(load(frame[["X", "hired"]], protected=None), "X")
    assert kind_of(load(frame), "X") is Number


@pytest.mark.slow
def test_what_the_checks_find_is_printed_and_never_stored(small, capsys):
    FRAME.assign(ever=FRAME["hired"], patient_id=PATIENTS).to_csv("people.csv", index=False)
    with pytest.raises(FlDpError, match=r"dataset\.person=patient_id.*privacy\.unit=row"):
        fl_dp.run(*small)
    assert fl_dp.run(*small, "privacy.unit=row")["privacy.unit"].item() == "record"
    printed, page = capsys.readouterr().err, fl_dp.report(figures="frontier").page.read_text()
    for finding in ("nearly decides the label: ever", "dataset.person=patient_id"):
        assert finding in printed and finding not in page
        assert finding.encode() not in Store.at(None).file.read_bytes()
    fl_dp.run(*small, "dataset.person=patient_id", "privacy.unit=row")
    assert "a person with k rows gets kε" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "no", "yes", "settings", "positive", "favourable", "guessed"),
    [
        ("result", "Pass", "Fail", {}, "Pass", "Pass", True),
        ("two_year_recid", "0", "1", {}, "1", "0", True),
        ("status", "current", "Defaulted", {}, "Defaulted", "current", True),
        ("no_default", "0", "1", {}, "1", "1", True),
        ("hired", "no", "yes", {}, "yes", "yes", True),
        ("default", "0", "1", {"positive": 1}, "1", "1", False),
        ("y", "0", "1", {"favourable": 0}, "1", "0", False),
    ],
)
def test_the_favourable_class(target, no, yes, settings, positive, favourable, guessed):
    frame = FRAME[["age", "sex"]].assign(**{target: np.where(FRAME["hired"] == "yes", yes, no)})
    schema = Schema(favourable=settings.get("favourable"))
    data = load(frame, schema, target=target, positive=settings.get("positive"))
    assert (data.classes[1], data.classes[data.favourable]) == (positive, favourable)
    assert any(f"guessed that {favourable!r}" in note for note in data.notes) == guessed


@pytest.mark.slow
def test_benefit_follows_the_favourable_class_and_f1_the_positive_one(small):
    run = fl_dp.run(*small, "dataset.favourable=no").iloc[0]
    rows = pd.read_parquet(artifact(run["run_id"], "predictions.parquet"))
    by_group = {
        g: recall_score(o["label"], o["prediction"], pos_label=0) for g, o in rows.groupby("group")
    }
    benefit = rows["label"] - rows["prediction"] + 1
    assert run["fairness/eor/F"] == pytest.approx(by_group["F"] / by_group["M"])
    assert run["fairness/gei"] == pytest.approx((((benefit / benefit.mean()) ** 2).mean() - 1) / 2)
    assert run["recall"] == pytest.approx(recall_score(rows["label"], rows["prediction"]))
    assert run["data.favourable"] == "no"


def test_several_positive_values_make_one_class():
    frame = FRAME.assign(hired=DRAW.choice(["NO", "<30", ">30"], ROWS))
    data = load(frame, positive=(">30", "<30"))
    assert data.classes == ("NO", "<30 or >30")
    assert (data.train.labels == (data.cells["hired"] != "NO")).all()
    assert load(frame, Schema(favourable="NO")).classes[1] == "NO"
    with pytest.raises(FlDpError, match="one class only"):
        load(frame, positive=("NO", "<30", ">30"))


def test_marks_for_a_missing_group_are_no_group_unless_declared():
    frame = FRAME.assign(sex=DRAW.choice(["A", "B", "?", "NA", ""], ROWS))
    data = load(frame)
    assert data.groups == ("(missing)", "A", "B")
    later = pd.DataFrame({"sex": ["?", None, "a", "NA"]})
    assert Groups(["sex"], data.groups).read(later).tolist() == [0, 0, 1, 0]
    kept = load(frame, categories={"sex": ("A", "B", "NA")}).groups
    assert kept == ("(missing)", "A", "B", "NA")
    assert Groups(["sex"], kept).read(later).tolist() == [0, 0, 1, 3]


@pytest.mark.slow
def test_a_spreadsheets_serial_dates_are_pointed_out_and_can_be_declared():
    days = (pd.to_datetime(FRAME["joined"]) - pd.Timestamp("1899-12-30")).dt.days
    serial = FRAME.assign(joined=days)
    for frame in (serial, serial.rename(columns={"joined": "start_date"})):
        assert any("dataset.dates" in note for note in warnings_about(load(frame[:100]), None))
    with pytest.raises(FlDpError, match=r"such as '20..', which are no dates"):
        load(FRAME.assign(joined=2000 + FRAME["age"]), Schema(dates="joined"))
    declared, clean = load(serial, Schema(dates="joined")), load(FRAME)
    assert not [*warnings_about(declared, None), *warnings_about(clean, None)]
    np.testing.assert_array_equal(declared.train.features, clean.train.features)
    np.testing.assert_array_equal(
        declared.encoding.transform(FRAME), clean.encoding.transform(FRAME)
    )


@pytest.mark.parametrize(("rows", "least"), [(300, 3), (ROWS, 5)])
def test_a_small_table_keeps_a_category_that_three_held_out_rows_have(rows, least):
    frame = FRAME[:rows].assign(diag="428")
    held_out = load(frame).held_out_cells.index
    frame.loc[held_out[: 2 * least - 1], "diag"] = ["V57"] * least + ["038"] * (least - 1)
    features = load(frame, Schema(coarsen=True)).encoding.features
    assert next(f.values for f in features if f.column == "diag") == ("428", "v57")
