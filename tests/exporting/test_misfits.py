"""score.py, score.R and `load_model`, on rows that do not fit their model and on rows that do."""

import warnings
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.encoding.features import Category, Encoding, Number
from fl_dp.data.encoding.misfits import Usual, examine
from tests.exporting.folders import dense, needs_r, predictor, score_in_r, written

ENCODING = Encoding(
    (
        Number("age", "number", ".", 30, 95, 66, 12, False),
        Number("weight", "number", ".", 35, 180, 78, 15, True),
        Number("shock", "number", ".", 0, 1, 0.04, 0.2, False),
        Number("year", "number", ".", 2010, 2020, 2015, 3, False),
        Category("ward", ("north", "south")),
    )
)
CARD = {"units": {"weight": "kg"}}


def patients(count=12, seed=0):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"p{row}" for row in range(count)],
            "age": generator.normal(66, 12, count).clip(30, 95).round(),
            "weight": generator.normal(78, 15, count).round(1),
            "shock": 1 * (generator.random(count) < 0.04),
            "year": generator.integers(2010, 2021, count),
            "ward": generator.choice(["North", "South"], count),
        }
    )


def with_row(place, cells):
    rows = patients().astype(object)
    return pd.concat([rows[:place], pd.DataFrame([cells], columns=rows.columns), rows[place:]])


ROWS = patients()
MISFITS = {
    "pounds": (ROWS.assign(weight=ROWS["weight"] * 2.2), "weight: the median is 1.*kg"),
    "months": (ROWS.assign(age=ROWS["age"] * 12), "age: the median is 7.*check the unit"),
    "a code": (ROWS.assign(age=[-999, *ROWS["age"][1:]]), "age: -999, in 1 row"),
    "a positive code": (ROWS.assign(age=[999, 999, *ROWS["age"][2:]]), "age: 999, in 2 row"),
    "an empty column": (ROWS.assign(weight=np.nan), "weight: every cell is empty"),
    "other categories": (ROWS.assign(ward=["N", "S"] * 6), "ward: 12 of 12 cells, such as 'N'"),
    "units in cells": (ROWS.assign(age="60 yrs"), "age: 12 of 12 .* cannot be read"),
    "a row of units": (with_row(0, ["", "years", "kg", "", "", ""]), "first row .* units"),
    "a row of totals": (with_row(12, ["Total", 790, 930, 0, "", ""]), "starts with 'Total'"),
}


@pytest.fixture(params=["score.py", pytest.param("score.R", marks=needs_r), "load_model"])
def marks_of(request, score):
    """Scores rows in one of the three ways, and gives their marks."""
    written(*dense(ENCODING, card=CARD))
    loaded = predictor(*dense(ENCODING, card=CARD))

    def run(rows, force=False):
        rows.to_csv("new.csv.gz", index=False)
        if request.param != "load_model":
            script = score if request.param == "score.py" else score_in_r
            return script("new.csv.gz", *(["--force"] if force else []))[0]["warning"].tolist()
        model = fl_dp.load_model("stored", check=False) if force else loaded
        with warnings.catch_warnings(action="ignore"):
            assert len(model.predict("new.csv.gz")) == len(rows)
        return model.marks(rows).tolist()

    return run


@pytest.mark.parametrize("fault", MISFITS)
def test_rows_that_plainly_do_not_fit_are_refused_unless_forced(marks_of, fault):
    rows, said = MISFITS[fault]
    with pytest.raises((SystemExit, fl_dp.FlDpError), match=said) as refusal:
        marks_of(rows)
    assert len(str(refusal.value).strip().splitlines()) == 3
    assert len(marks_of(rows, force=True)) == len(rows)


def test_single_rows_are_marked_and_a_subgroup_or_a_later_year_is_no_misfit(marks_of):
    rows = ROWS.assign(shock=1).astype(object)
    rows.loc[1, ["age", "ward"]] = 104, "East"
    rows.loc[2, "weight"], rows.loc[3, "weight"], rows.loc[4, "age"] = 250, None, "old"
    assert marks_of(rows) == [
        "",
        "age: outside 30 to 95; ward: unknown category",
        "weight: outside 35 to 180 kg",
        "",
        "age: unreadable",
        *[""] * 7,
    ]
    assert marks_of(with_row(0, ["p", "-", "-", "", "", ""]))[:2] == ["no usable cell", ""]
    assert set(marks_of(ROWS.assign(year=2026))) == {"year: outside 2010 to 2020"}
    assert marks_of(ROWS[:1].assign(age=800, weight=None)) == ["age: outside 30 to 95"]


@pytest.mark.parametrize("script", ["score.py", pytest.param("score.R", marks=needs_r)])
def test_a_named_code_counts_as_missing_and_an_id_can_be_kept(score, script):
    written(*dense(ENCODING))
    run = score if script == "score.py" else score_in_r
    ROWS.assign(weight=["-999.0", *ROWS["weight"][1:]]).to_csv("coded.csv", index=False)
    ROWS.assign(weight=[None, *ROWS["weight"][1:]]).to_csv("empty.csv", index=False)
    table = run("coded.csv", "--missing=-999", "--keep=ID")[0]
    assert table.iloc[:, 0].tolist() == ROWS["id"].tolist()
    pd.testing.assert_frame_equal(table.iloc[:, 1:], run("empty.csv")[0])


def test_honest_dozens_pass_a_range_that_leaves_out_a_tenth_at_each_end():
    rough = Encoding((Number("weight", "number", ".", 59, 97, 80, 9, False),))
    everyone = patients(12 * 300, seed=1)
    dozens = [everyone[start : start + 12] for start in range(0, len(everyone), 12)]
    assert not any(examine(rough, rows, {}).misfits for rows in [*dozens, everyone])
    assert all(examine(rough, rows.assign(weight=rows["weight"] * 2.2), {})[0] for rows in dozens)


def test_what_was_usual_in_training_is_no_misfit():
    rows = ROWS.assign(weight=np.nan, ward="elsewhere")
    usual = {"weight": Usual(empty=0.9), "ward": Usual(unknown=0.8)}
    card = {"usual": {name: asdict(of_column) for name, of_column in usual.items()}}
    assert len(examine(ENCODING, rows, {}).misfits) == 2
    findings = examine(ENCODING, rows, card)
    assert not findings.misfits and "weight: every cell is empty" in findings.notes
