"""Cells that may be no data stop the reading, and the error's advice works."""

from pathlib import Path

import numpy as np
import pytest

from fl_dp import FlDpError
from fl_dp.data.doubts import codes_among
from tests.data.tables import CLINIC, SOME, advised_marks, assert_alike, load, written

DRAW = np.random.default_rng(0)
AGES, INCOMES = DRAW.integers(18, 96, 1000), DRAW.lognormal(10, 0.8, 1000).round()


@pytest.mark.parametrize(
    ("values", "added", "codes"),
    [
        (AGES, [-999] * 50 + [9999] * 50, [-999, 9999]),
        (AGES, [997, 998, 999] * 20, [997, 998, 999]),
        (AGES, [-999] * 3, [-999]),
        (AGES, [-1] * 50, [-1]),
        (AGES, [500] * 50, [500]),
        (AGES % 60, [99] * 20, [99]),
        (AGES % 2, [9] * 50, [9]),
        (AGES % 5 + 1, [-9, -8] * 30, [-9, -8]),
        (AGES / 3, [99.9] * 30, [99.9]),
        (AGES, [500], []),  # nobody shares it
        (AGES, [99] * 50, []),
        (AGES % 10, [], []),
        (AGES % 5 + 5, [], []),
        (2 ** (AGES % 4), [], []),
        (AGES % 3 - 1, [], []),
        (AGES % 9 - 2, [], []),
        (AGES % 2 * 2 - 1, [], []),
        (AGES % 3 * 5, [100] * 200, []),  # doses
        (AGES + 1900, [0] * 500, []),
        (INCOMES.clip(max=99_999), [0] * 300, []),
        (INCOMES, [500_000] * 30, []),  # top-coded
    ],
)
def test_which_values_look_like_codes(values, added, codes):
    assert codes_among(np.array([*values, *added, np.nan])) == codes


@pytest.mark.parametrize("spelt", [9999, "9 999", "9999.000"])
def test_codes_stop_the_reading_until_the_user_says_what_they_are(spelt):
    frame = written(CLINIC, bmi=-999, egfr=spelt).rename(columns={"bmi": "BMI (kg/m2)"})
    with pytest.raises(
        FlDpError, match=rf"has -999 in {SOME.sum()} rows; egfr has {spelt}"
    ) as stop:
        load(frame)
    *as_missing, as_real = advised_marks(stop.value)
    empty = written(frame, **{"BMI (kg/m2)": None, "egfr": None})
    assert_alike(load(frame, missing=dict(as_missing)), load(empty))
    kept = load(frame, missing=dict([*as_missing, as_real]))
    assert kept.encoding.features[1].low == -999


def test_declarations_say_whether_a_value_is_real_and_unused_columns_do_not_matter():
    frame = written(CLINIC, egfr=9999)
    for settings in ({"bounds": {"egfr": (0, 9999)}}, {"drop": "egfr"}):
        load(frame, **settings)
    with pytest.raises(FlDpError, match="egfr has 9999"):
        load(frame, bounds={"egfr": (0, 200)})


def test_a_class_that_looks_like_a_code_is_pointed_out():
    frame = written(CLINIC, event=-9)
    marks = dict(advised_marks(load(frame, positive=1).notes))
    assert_alike(load(frame, positive=1, missing=marks), load(CLINIC[~SOME]))


@pytest.mark.parametrize(
    "rows",
    [
        "years,,mg/L,mL/min,kg/m2,0/1\n",
        ",,,,-,-\n",
        "Age?,Sex?,CRP?,eGFR?,BMI?,Did it happen?\n,,mg/L,,,[0 or 1]\n",
    ],
)
def test_a_row_of_units_is_named_as_such(rows):
    header, body = CLINIC.to_csv(index=False).split("\n", 1)
    Path("t.csv").write_text(f"{header}\n{rows}{body}")
    with pytest.raises(FlDpError, match="seems to hold units") as stop:
        load("t.csv")
    assert_alike(load("t.csv", missing=dict(advised_marks(stop.value))), load(CLINIC))
    Path("t.csv").write_text(f"{header}\nyears,,mg/L,,,\n{body}")
    assert_alike(load("t.csv"), load(CLINIC))


def test_a_row_of_totals_is_named_as_such():
    Path("t.csv").write_text(CLINIC.to_csv(index=False) + "Total,,,,16200,1\n")
    with pytest.raises(FlDpError, match="last row starts with 'Total'"):
        load("t.csv")
