"""Whatever a coordinator sends, two neighbouring tables differ only in a site's noisy values.

The two sites have the same key and the same noise. So their replies must be alike in all but the
numbers, and those may differ by no more than the bound that their noise is calibrated to.
"""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fl_dp.errors import FlDpError
from fl_dp.network.files import SiteFile
from fl_dp.network.site import Site
from fl_dp.network.terms import Study, Terms, version
from fl_dp.network.wire import PUBLIC, Message
from tests.network.sites import NAMES, approve, path_of, settings_of, table, trial

ROWS = 40
ODD_CELLS = ["", "?", "1e300", "-inf", "nan", "TRUE", "2", "1,5", "2020-01-31", "x" * 300, "-7"]
SETTINGS = st.fixed_dictionaries(
    {"trust": st.sampled_from(["local", "secure_sum"]), "training.local_steps": st.just(1)},
    optional={
        "epsilon": st.sampled_from([0.01, 1, 4.9]),
        "model": st.sampled_from(["mlp", "additive"]),
        "training.lr": st.sampled_from([1e-12, 1e-3, 1]),
        "training.l2": st.sampled_from([0.5, 1]),
        "training.batch_size": st.sampled_from([1, 10**6]),
        "privacy.clip_norm": st.sampled_from([1e-3, 1e3]),
        "dataset.bounds": st.sampled_from([1e-20, 1e29]).map(
            lambda most: {"x": [-most, most], "size": [-most, most], "days": [0, most]}
        ),
    },
)
METHODS = st.sampled_from(
    [
        {},
        {"algorithm": "scaffold"},
        {"algorithm": "fairfed", "dataset.protected": "sex"},
        {"constraint": "odds", "dataset.protected": "sex"},
        {"dataset.target": "size"},
        {"dataset.target": "days", "dataset.event": "died"},
    ]
)


def requests_of(study, scale, generator):
    """A first round's requests, as an honest coordinator has them but with any numbers."""

    def numbers(shape):
        return np.float32(scale) * generator.uniform(-1, 1, shape).astype(np.float32)

    weights = {"weights": numbers(study.plan.weights)}
    steered = {
        "steering": generator.choice([1e-3, 1, 999], 4),
        "drift": numbers(study.plan.weights),
    }
    yield Message({"query": "gradients", "round": 1}, weights | steered)
    for query, like in study.queries():
        public = {PUBLIC + name: numbers(array.shape) for name, array in like.items()}
        yield Message({"query": query.key, "round": 1, "share": 0.1}, weights | public)


def behaviour(folder, terms, requests):
    """A site's replies, and what it has been charged after each."""
    with chdir(folder), mock.patch.dict("os.environ", XDG_STATE_HOME=str(Path("state").resolve())):
        approve(terms.settings, "a")
        site = Site(SiteFile.read(path_of("a")), lambda: 0)
        messages = Message(terms.model_dump()), *requests
        replies = [(Message.of(site.answer(m.packed())), site.spending.total()) for m in messages]
        site.close()
    return replies


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    changes=SETTINGS,
    method=METHODS,
    scale=st.sampled_from([0, 1, 1e4, 1e19, 3e38]),
    row=st.integers(0, ROWS - 1),
    cells=st.dictionaries(st.sampled_from(list(table(1, 0))), st.sampled_from(ODD_CELLS)),
)
def test_one_row_changes_nothing_but_noisy_values(changes, method, scale, row, cells):
    with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
        trial(ROWS, out="first/trial")
        try:
            proposed = settings_of(changes | method | {"rounds": 1, "privacy.delta": 1e-5})
            sizes = {"sizes": [32] * 3, "held_out": 24}
            terms = Terms(
                version=version(), study="0" * 8, sites=list(NAMES), settings=proposed, **sizes
            )
            study = Study(terms)
        except FlDpError:  # which follows from the settings alone
            return
        requests = list(requests_of(study, scale, np.random.default_rng(row)))
        shutil.copytree("first", "second")
        rows = pd.read_csv("a.csv", dtype=str)
        rows.loc[row, list(cells)] = list(cells.values())
        rows.assign(kept="x").to_csv("a.csv", index=False)
        with_row = behaviour("first", terms, requests)
        rows.loc[row] = ""
        rows.assign(kept="x").to_csv("a.csv", index=False)
        without = behaviour("second", terms, requests)

    assert "sizes" in with_row[0][0].head and with_row[1][0].arrays
    for (first, spent), (second, spent_without) in zip(with_row, without, strict=True):
        assert (first.head, spent) == (second.head, spent_without)
        assert len(first.packed()) == len(second.packed())
        if first.arrays and not study.together:  # a model may overflow, but not because of a row
            finite = (np.isfinite(reply.arrays["values"]) for reply in (first, second))
            np.testing.assert_array_equal(*finite)
    for request, (first, _), (second, _) in zip(requests, with_row[1:], without[1:], strict=True):
        if first.arrays:
            assert distance(study, request, first, second) <= 1.001
            assert request is requests[0] or np.isfinite(first.arrays["values"]).all()


def distance(study, request, first, second):
    """How far two replies lie apart, over the most that one row may move the reply."""
    first, second = first.arrays["values"], second.arrays["values"]
    if request.head["query"] == "gradients":
        purpose, share, bound = "training", 1.0, study.plan.job.privacy.clip_norm
        lr = study.plan.parts.step.lr
        if study.plan.parts.controllers:
            lr, _, _, bound = request.arrays["steering"]
    else:
        query = next(query for query, _ in study.queries() if query.key == request.head["query"])
        purpose, share, bound = query.purpose, 0.1, query.sensitivity("add_remove")
    if study.together:
        unit = study.sum_limit(purpose, bound, share) / 2**30
        moved = (abs((first - second).view(np.int32)) - 1).clip(0) * unit
        return np.linalg.norm(moved) / bound
    if purpose == "training":
        bound *= lr / study.plan.clients[0].schedule.batch_size
    finite = np.isfinite(first)
    first, second = first[finite].astype(float), second[finite].astype(float)
    rounding = 2**-21 * np.maximum(abs(first), abs(second))
    return np.linalg.norm((abs(first - second) - rounding).clip(0)) / bound
