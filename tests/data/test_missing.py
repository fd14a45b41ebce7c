"""Marks of a missing value, and a laboratory's limits."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp import FlDpError
from fl_dp.config.composing.composer import Composer
from fl_dp.config.parsing.python import axes_from
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.data.encoding.features import Category, Number
from fl_dp.data.encoding.schema import Schema
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.streams import Streams
from tests.builders import clinic
from tests.data.tables import CLINIC, SOME, assert_alike, load, written


def with_limits(frame):
    """The table as a laboratory writes it, and with each limit as a plain number."""
    crp, egfr = frame["crp"].astype(object), frame["egfr"].astype(object)
    limited = frame.assign(crp=crp.mask(crp < 5, "<5"), egfr=egfr.mask(egfr > 45, "≥ 45"))
    return limited, frame.assign(crp=frame["crp"].clip(lower=5), egfr=frame["egfr"].clip(upper=45))


@pytest.mark.parametrize("mark", [".a", ".Z", "._", ".", "#NULL!", "#DIV/0!", "#VALUE!"])
def test_the_marks_of_stata_and_spreadsheets_need_no_setting(mark):
    marked, empty = (
        CLINIC.assign(bmi=CLINIC["bmi"].astype(object).mask(CLINIC["age"] > 60, each))
        for each in (mark, None)
    )
    assert_alike(load(marked), load(empty))


@pytest.mark.parametrize(
    "cell", [-999, -999.0, "-999.00", "-999,0", " −999", "(999)", "-9.99E+02", "Refused"]
)
def test_a_declared_mark_is_an_empty_cell_in_features_groups_and_the_target(cell):
    for column in ("crp", "sex", "event"):
        data = load(written(CLINIC, **{column: cell}), missing=(-999, "refused"))
        assert_alike(data, load(written(CLINIC, **{column: None})))
    assert f"left out {SOME.sum()} row(s) with no event" in data.notes


def test_a_columns_marks_add_to_those_for_all_and_an_empty_list_exempts_it():
    frame = written(CLINIC, crp=-9, bmi=-9, age=-9).assign(egfr=CLINIC["egfr"].mask(SOME, 0))
    frame.loc[1, "egfr"] = -9
    expected = written(frame, crp=None, bmi=None, egfr=None)
    expected.loc[1, "egfr"] = None
    data = load(frame, missing={"*": -9, "EGFR": (0,), "age": ()})
    assert_alike(data, load(expected, missing={"age": ()}))
    assert data.cells["age"].min() == -9
    with pytest.raises(FlDpError, match=r"dataset\.missing: there is no column 'gfr'"):
        load(frame, missing={"gfr": 0})


def test_a_mark_is_no_other_number_and_no_persons_name():
    frame = written(CLINIC, crp="99,000", bmi="990").assign(who=np.arange(len(CLINIC)) // 3)
    data = load(
        frame, Schema(person="who"), missing={"*": 99, "crp": 98, "bmi": 98}, decimal="point"
    )
    assert (
        not pd.concat([data.cells, data.held_out_cells])[["crp", "bmi", "who"]].isna().any().any()
    )


def test_both_forms_join_each_other_and_the_datasets_file():
    Path("conf/dataset").mkdir(parents=True)
    Path("conf/dataset/own.yaml").write_text(
        "_target_: fl_dp.data.sources.table.Table\npath: a.csv\ntarget: y\n"
        "missing: {'*': [-1], smoker: [9]}"
    )
    composer = Composer.standalone("conf")

    def marks(*settings):
        (setup,) = plan_sweep(composer, axes_from(["dataset=own", *settings], {}, sweeps=True))
        return setup.source.missing

    assert marks() == {"*": (-1,), "smoker": (9,)} and marks("dataset.missing=null") is None
    both = ["dataset.missing.Age (y.)=[0]", "dataset.missing=[-999,X]"]
    expected = {"*": (-999, "X"), "smoker": (9,), "Age (y.)": (0,)}
    assert marks(*both) == marks(*both[::-1]) == expected
    assert marks({"dataset.missing": [-999, "X"], "dataset.missing.Age (y.)": [0]}) == expected


def test_a_limit_is_its_number_but_bands_stay_categories():
    limited, plain = with_limits(CLINIC)
    assert_alike(load(limited), load(plain))
    limited.to_csv("comma.csv", sep=";", index=False)
    Path("comma.csv").write_text(Path("comma.csv").read_text().replace(".", ","))
    assert_alike(load("comma.csv"), load(plain))
    banded = CLINIC.assign(age=np.where(CLINIC["age"] < 65, "<65", ">=65"))
    assert load(banded).encoding.features[0] == Category("age", ("<65", ">=65"))


@pytest.mark.parametrize("private", [False, True])
def test_a_column_that_is_mostly_numbers_never_becomes_categories_unannounced(private):
    frame = clinic(2000)
    frame["visits"] = (frame["age"] % 6).astype(object).mask(frame["egfr"] > 85, "not done")
    how = (Schema("private"), PrivateSchema(20, 1e-5, False, Streams(0))) if private else ()
    try:
        told = " ".join(load(frame, *how).notes)
    except FlDpError as error:
        told = str(error)
    assert re.search("visits.*'not done'.*dataset.missing", told)
    data = load(frame, *how, missing="not done")
    assert isinstance(data.encoding.features[-1], Number) and "visits" not in " ".join(data.notes)


def test_a_private_schema_tells_limits_from_bands_too():
    frame = with_limits(clinic(3000))[0]
    frame["age"] = np.where(frame["age"] < 65, "<65", ">=65")
    data = load(frame, Schema("private"), PrivateSchema(20, 1e-5, False, Streams(0)))
    kinds = [type(feature) for feature in data.encoding.features]
    assert kinds == [Category, Number, Number, Number, Category]


@pytest.mark.slow
def test_marks_and_limits_hold_for_a_stored_model_and_for_its_script(small):
    limited, plain = with_limits(CLINIC)
    marked = written(limited, bmi=-999, sex=9)
    marked.loc[1, "bmi"], marked.loc[2, "age"] = ".a", -999
    plain = written(plain, bmi=None, sex=None)
    plain.loc[1, "bmi"], plain.loc[2, "age"] = None, None
    marked.assign(note="x").to_csv("people.csv", index=False)
    marks = "dataset.missing=[-999]", "dataset.missing.sex=[9]"
    run = fl_dp.run(*small, "dataset.target=event", *marks, "decision=parity")
    model = fl_dp.load_model(run)
    np.testing.assert_array_equal(
        model.encode(marked.rename(columns=str.upper)), model.encode(plain)
    )
    np.testing.assert_array_equal(model.predict(marked, seed=0), model.predict(plain, seed=0))

    fl_dp.export(run, "out", force=True)
    assert json.loads(Path("out/encoding.json").read_bytes())["missing"]["sex"] == ["-999", "9"]
    command = [sys.executable, "out/score.py", "people.csv", "--seed=0"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    scored = pd.read_csv(io.StringIO(done.stdout), dtype={"prediction": str})
    np.testing.assert_allclose(scored.iloc[:, 1:-1], model.predict_proba(plain), atol=1e-5)
    assert list(scored["prediction"]) == list(model.predict(plain, seed=0))
    assert all("far outside" in line and "crp" in line for line in done.stderr.splitlines())
