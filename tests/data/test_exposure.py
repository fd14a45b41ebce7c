"""`dataset.exposure` is never dropped or pooled, and `dataset.reference` names a real level."""

import numpy as np
import pandas as pd
import pytest

from fl_dp.data.encoding.schema import Schema
from fl_dp.data.sources.table import Table
from fl_dp.errors import FlDpError


def loaded(schema, arm=None, **settings):
    draw = np.random.default_rng(5)
    arm = draw.choice(["a", "b", "c"], 400, p=[0.49, 0.49, 0.02]) if arm is None else arm
    frame = pd.DataFrame({"Arm": arm, "x": draw.normal(size=400), "y": draw.integers(2, size=400)})
    return Table(frame=frame, target="y", **settings).load(Schema(coarsen=True, **schema))


def test_the_exposure_is_a_feature_with_all_its_values():
    assert loaded({}).encoding.features[0].values == ("a", "b")
    data = loaded({"exposure": "arm", "reference": {"arm": "b"}}, features=("x",))
    assert data.encoding.features[0].values == ("a", "b", "c")
    assert (data.exposure, data.reference) == ("Arm", {"Arm": "b"})


@pytest.mark.parametrize(
    ("schema", "settings", "error"),
    [
        ({"exposure": "Arm"}, {"drop": "Arm"}, "named in dataset.drop"),
        ({"exposure": "y"}, {}, "it is the target"),
        ({"exposure": "Arm"}, {"arm": ["a"] * 400}, "one value only"),
        ({"exposure": "Arm"}, {"categories": {"Arm": ("a", "b")}}, "such as 'c'"),
        ({"reference": {"Arm": "z"}}, {}, "give one of a, b"),
        ({"reference": {"x": 1}}, {}, "no feature with categories"),
    ],
)
def test_an_exposure_or_a_reference_that_cannot_be_kept_is_refused(schema, settings, error):
    with pytest.raises(FlDpError, match=error):
        loaded(schema, **settings)
