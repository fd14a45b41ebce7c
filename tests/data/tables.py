"""What the tests of users' tables share."""

import numpy as np

from fl_dp.data.sources.table import Table
from tests.builders import clinic

CLINIC = clinic()
SOME = np.arange(len(CLINIC)) % 7 == 0


def load(table, schema=None, estimator=None, **settings):
    """Of a DataFrame, or of a path."""
    where = {"path": table} if isinstance(table, str) else {"frame": table}
    return Table(**where, **{"target": "event", "protected": "sex"} | settings).load(
        schema, estimator
    )


def written(frame, **cells):
    """The table with these cells in `SOME` rows."""
    return frame.assign(**{c: frame[c].astype(object).mask(SOME, v) for c, v in cells.items()})


def assert_alike(data, expected):
    assert data.encoding.columns == expected.encoding.columns
    assert (data.classes, data.groups) == (expected.classes, expected.groups)
    for own, other in ((data.train, expected.train), (data.test, expected.test)):
        for part in ("features", "labels", "groups"):
            np.testing.assert_array_equal(getattr(own, part), getattr(other, part))
