"""What the tests of users' tables share."""

import re
import shlex

import numpy as np

from fl_dp.config.parsing.overrides import parse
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


def advised_marks(message):
    """Each `dataset.missing.COLUMN` in a message, as a shell and then the command line read it."""
    typed = re.findall(r"'dataset\.missing\..*?\]'", str(message))
    axes = [parse(shlex.split(each)).popitem() for each in typed]
    return [(key.removeprefix("dataset.missing."), tuple(marks)) for key, (marks,) in axes]


def assert_alike(data, expected):
    assert data.encoding.columns == expected.encoding.columns
    assert (data.classes, data.groups) == (expected.classes, expected.groups)
    for own, other in ((data.train, expected.train), (data.test, expected.test)):
        for part in ("features", "labels", "groups"):
            np.testing.assert_array_equal(getattr(own, part), getattr(other, part))
