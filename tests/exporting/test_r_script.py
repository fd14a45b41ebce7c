"""score.R, run by R, against what score.py prints for the same file."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from fl_dp.data.encoding.features import Category, Encoding, Number
from tests.exporting.folders import (
    BY_GROUP,
    FEATURES,
    ROWS,
    TASK,
    dense,
    needs_r,
    score_in_r,
    written,
)

pytestmark = needs_r

CURVED = Encoding((replace(FEATURES[0], knots=(20.0, 35.0, 60.0)), *FEATURES[1:]))
REGRESSION = {"_target_": "fl_dp.tasks.regression.Regression", "centre": 50.0, "scale": 7.0}
SURVIVAL = {"_target_": "fl_dp.tasks.survival.Survival", "ends": [1.5, 4.0], "horizons": [4.0]}
# Without chance, since R has other random numbers.
CERTAIN = {name: 0 if "chance_above_low" in name else v for name, v in BY_GROUP["decision"].items()}
CERTAIN |= {name: 1 for name in CERTAIN if "chance_above_middle" in name}
KINDS = {
    "two classes": {},
    "three classes": {"outputs": 3},
    "curves": {"encoding": CURVED},
    "short rows": {"encoding": Encoding(FEATURES, row_norm=2.0)},
    "codes": {"encoding": Encoding(FEATURES, missing={"Age": ["90 thru inf", "33"], "job": ["7"]})},
    "a threshold": {"decision": {"threshold": 0.7}},
    "thresholds by group": BY_GROUP | {"decision": CERTAIN},
    "margins": {"hinge": True},
    "a quantity": {"outputs": 1, "task": REGRESSION},
    "times": {"task": SURVIVAL},
    "competing events": {"outputs": 4, "task": SURVIVAL | {"competing": True}},
    "a user's task": {"outputs": 1, **TASK},
}


def assert_same(table, expected):
    pd.testing.assert_frame_equal(table, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_it_prints_what_the_python_script_prints(score, kind):
    written(*dense(**KINDS[kind]))
    expected = score("rows.csv", "--force")[0]
    assert expected.iloc[:, 0].nunique() > 1
    assert_same(score_in_r("rows.csv", "--force")[0], expected)


def test_it_reads_files_as_people_save_them_in_any_locale(score):
    written(*dense())
    expected = score("rows.csv")[0]
    turned = ROWS.iloc[:, ::-1].rename(columns=str.upper).replace({"41.5": "41,5"})
    turned.to_csv("packed.csv.xz", index=False, sep=";", encoding="utf-8-sig")
    Path("titled.csv").write_bytes(f"Patients\r\n\r\n{turned.to_csv(sep='|')}\n".encode("cp1252"))
    turned.to_csv("wide.txt", index=False, sep="\t", encoding="utf-16")
    for arguments in (
        ["packed.csv.xz"],
        ["titled.csv", "--charset=cp1252"],
        ["wide.txt", "--charset=utf-16"],
    ):
        assert_same(score_in_r(*arguments, env=os.environ | {"LC_ALL": "C"})[0], expected)
    ROWS.drop(columns="job").to_csv("lacking.csv")
    for name, said in (
        ("titled.csv", "--charset"),
        ("lacking.csv", "'job'"),
        ("no.csv", "no such"),
    ):
        with pytest.raises(SystemExit, match=said):
            score_in_r(name)


def test_a_session_scores_a_data_frame_of_factors_and_dates(score):
    features = Number("seen", "year", "dmy", 2000, 2030, 2020, 5, False), FEATURES[0], FEATURES[-1]
    written(*dense(Encoding(features)))
    Path("new.csv").write_text("seen,Age,job\n2020-02-29,33,Nurse\n2011-12-31,,7\n")
    session = (
        'source("out/score.R"); rows <- read.csv("new.csv", stringsAsFactors = TRUE); '
        "rows$seen <- as.Date(rows$seen); cat(score(rows)[[3]])"
    )
    printed = subprocess.check_output(["Rscript", "-e", session], text=True).split()
    expected = score("new.csv")[0].iloc[:, 2].tolist()
    assert list(map(float, printed)) == pytest.approx(expected, abs=1e-5)


def test_a_users_text_stays_text(score):
    odd = ['"); file.create("ran"); ("', "a\\", "`x` <b>é😀\n# y", "%s {0} '"]
    features = [Category(f"{text} of", (text.replace("\n", " "), "plain")) for text in odd]
    features = [replace(f, column=f.column.replace("\n", " ")) for f in features]
    card = {"units": dict.fromkeys([odd[2], features[0].column], odd[2])}
    written(*dense(Encoding(tuple(features)), classes=odd[:3:2], target=odd[2], card=card))
    pd.DataFrame({f.column: f.values for f in features}).to_csv("odd.csv", index=False)
    expected = score("odd.csv")[0]
    assert_same(score_in_r("odd.csv")[0], expected)
    assert not expected["warning"].any() and not Path("ran").exists()
    lines = Path("out/README.md").read_text("utf-8").splitlines()
    quoting = [line for line in lines if "<b>" in line or "# y" in line or "file.create" in line]
    assert quoting and all(line.startswith("    ") for line in quoting)


def test_a_model_with_hidden_layers_gets_no_script():
    written(*dense(hidden=(3,)))
    assert not Path("out/score.R").exists() and "Rscript" not in Path("out/README.md").read_text()
