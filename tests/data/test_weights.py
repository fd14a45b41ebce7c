"""Columns of sampling weights."""

import pytest

import fl_dp
from tests.data.tables import CLINIC, assert_alike, load


@pytest.mark.parametrize(
    "name", ["sample_weight", "Survey Weight", "fnlwgt", "WTMEC2YR", "_LLCPWT"]
)
def test_sampling_weights_are_no_feature_unless_the_settings_make_them_one(name):
    frame = CLINIC.assign(**{name: 100 + 900 * CLINIC["event"] + CLINIC["age"]})
    data = load(frame)
    assert_alike(data, load(CLINIC))
    assert "not applied" in data.left_out[name]
    for settings in ({"bounds": {name: (0, 2000)}}, {"features": ("age", name)}):
        assert name in load(frame, **settings).encoding.columns


@pytest.mark.parametrize("name", ["weight", "wt", "birth_weight", "Weight (kg)", "final_weight"])
def test_a_bodys_weight_is_a_feature(name):
    assert name in load(CLINIC.rename(columns={"bmi": name})).encoding.columns


@pytest.mark.slow
def test_only_a_job_that_loses_its_weights_differs_from_the_one_that_a_store_may_have(small):
    CLINIC.rename(columns={"bmi": "sample_weight"}).to_csv("people.csv", index=False)
    settings = *small, "dataset.target=event"
    fl_dp.run(*settings, "dataset.drop=[sample_weight]", "tracking.experiment=dropped")
    fl_dp.run(*settings, "tracking.experiment=noticed")
    codes = [fl_dp.load_results(name).get("job.code") for name in ("dropped", "noticed")]
    assert codes[0] is None or not codes[0].item()
    assert codes[1].item()
