import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_dp.data.encoding import fitting
from fl_dp.data.encoding.features import Encoding, clip_rows
from fl_dp.data.sources.table import Table
from fl_dp.errors import FlDpError
from tests.builders import people


def load(frame, **settings):
    return Table(frame=frame, **{"target": "hired"} | settings).load()


def test_the_split_is_stratified_and_follows_split_seed():
    frame = people()
    data = load(frame)
    assert (len(data.train), len(data.test)) == (320, 80)
    assert data.test.labels.mean() == pytest.approx((frame["hired"] == "yes").mean(), abs=1 / 80)
    assert data.cells.index.equals(load(frame).cells.index)
    assert not data.cells.index.equals(load(frame, split_seed=1).cells.index)
    capped = load(frame, train_rows=100)
    assert capped.train.labels.mean() == pytest.approx(data.train.labels.mean(), abs=0.011)


def test_the_encoding_and_the_groups_owe_nothing_to_training_rows():
    frame = people().astype({"age": object})
    before = load(frame, protected="sex")
    rows = before.cells.index
    frame.loc[rows, ["site", "sex", "age", "joined"]] = "Ada's secret"
    frame.loc[rows, "score"] = 1e9
    after = load(frame, protected="sex", missing={"score": ()})
    assert (after.encoding, after.groups) == (before.encoding, before.groups)
    assert after.fingerprint != before.fingerprint
    assert after.train.features.max() <= before.test.features.max()
    assert any("age: 320 unreadable" in note for note in after.notes)


def test_declared_bounds_and_categories_replace_what_rows_show():
    data = load(
        people(),
        features=("age", "site"),
        bounds={"AGE": (0, 50)},
        categories={"site": ("west", "North")},
    )
    rows = pd.DataFrame({"age": [25, 80, None], "site": ["north", "south", "WEST"]})
    expected = [[0, 0, 1, 0], [3**0.5, 0, 0, 1], [0, 1, 0, 0]]
    np.testing.assert_allclose(data.encoding.transform(rows), expected)


def test_numbers_dates_and_gaps_are_encoded_and_survive_json():
    frame = people()
    data = load(frame, features=("joined", "score"))
    held_out = frame.drop(data.cells.index)
    year, month, score, missing = data.test.features.T
    when = pd.to_datetime(held_out["joined"])
    assert np.corrcoef(year, when.astype("int64"))[0, 1] > 0.9999
    assert np.corrcoef(month, when.dt.month)[0, 1] > 0.9999
    standard = (held_out["score"] - held_out["score"].mean()) / held_out["score"].std(ddof=0)
    np.testing.assert_allclose(score, standard.fillna(0), atol=1e-5)
    np.testing.assert_array_equal(missing, held_out["score"].isna())
    assert Encoding.from_json(json.loads(json.dumps(data.encoding.to_json()))) == data.encoding


def test_each_column_left_out_has_a_reason():
    frame = people().assign(
        patient_id=range(400),
        note=[f"seen on day {i}" for i in range(400)],
        same="x",
        void=None,
        tags=[[1]] * 400,
    )
    reasons = load(frame, drop="site").left_out
    expected = {
        "site": "drop",
        "patient_id": "identifier",
        "note": "free text",
        "same": "one value",
    }
    expected |= {"void": "no values", "tags": "lists"}
    assert reasons.keys() == expected.keys()
    assert all(word in reasons[column] for column, word in expected.items())


def test_several_protected_columns_give_distinct_intersections():
    frame = people()
    frame["a"], frame["b"] = np.tile(["x and y", "x"], 200), np.tile(["z", "y and z", "z", ""], 100)
    data = load(frame, protected=("a", "b"), privileged=("x", "y and z"))
    assert set(data.groups) == {'"x and y" and z', 'x and "y and z"', "x and (missing)"}
    assert data.groups[data.privileged] == 'x and "y and z"'


def test_spellings_of_a_group_merge_unless_declared():
    frame = people().assign(sex=np.tile(["a", "a", "A", "b"], 100))
    assert load(frame, protected="sex").groups == ("a", "b")
    assert load(frame, protected="sex", categories={"sex": ("a", "A", "b")}).groups == (
        "A",
        "a",
        "b",
    )


@pytest.mark.parametrize(
    ("values", "positive", "classes"),
    [
        (["rare", "usual", "usual"], None, ("usual", "rare")),
        (["bad", "good", "good"], None, ("bad", "good")),
        ([0.0, 1.0, 1.0], None, ("0", "1")),
        ([True, True, False], False, ("True", "False")),
        (["10", "9", "2"], 10, ("2", "10", "9")),
    ],
)
def test_the_positive_class_has_index_one(values, positive, classes):
    assert load(people(300).assign(hired=values * 100), positive=positive).classes == classes


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({}, {"target": "hird"}, "Did you mean 'hired'"),
        ({}, {"protected": "gender"}, "no column 'gender'"),
        ({}, {"positive": "maybe"}, "no class 'maybe'"),
        ({}, {"protected": "sex", "privileged": "X"}, "dataset.privileged"),
        ({}, {"target": "site", "protected": "sex"}, "dataset.positive"),
        ({"hired": "yes"}, {}, "one class only"),
        ({"hired": None}, {}, "no values"),
        ({"hired": ["yes", "no"] * 999 + ["no", "yse"]}, {}, "'yse' has one row"),
        ({"hired": range(2000)}, {}, "identifier"),
        ({"ward": [f"w{row % 300}" for row in range(2000)]}, {"protected": "ward"}, "limit is 200"),
        ({"same": 1}, {"features": "same"}, "No column is left"),
    ],
)
def test_bad_tables_get_an_error_that_names_the_cause(columns, settings, message):
    with pytest.raises(FlDpError, match=message):
        load(people(2000).assign(**columns), **settings)


def test_a_table_wider_than_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(fitting, "MOST_WIDTH", 5)
    with pytest.raises(FlDpError, match="limit of 5 features"):
        load(people())


@given(st.floats(1e-3, 1e3), st.floats(1e-3, 1e20))
def test_clipped_rows_are_within_the_norm_after_rounding(norm, scale):
    rows = (np.random.default_rng(0).normal(size=(50, 30)) * scale).astype(np.float32)
    assert np.linalg.norm(clip_rows(rows, norm).astype(float), axis=1).max() <= norm


def test_a_dataframes_own_types_and_named_index_are_respected():
    frame = people().assign(wait=lambda rows: pd.to_timedelta(rows["age"], "D"), ward=[1, 20] * 200)
    data = load(frame.astype({"ward": "category"}).set_index("sex"), protected="sex")
    features = {feature.column: feature for feature in data.encoding.features}
    assert features["ward"].values == ("1", "20") and data.groups == ("F", "M")
    assert features["wait"].centre == pytest.approx(86_400 * features["age"].centre)
