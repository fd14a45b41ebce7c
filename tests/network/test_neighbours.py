"""Whatever a coordinator sends, two neighbouring tables differ only in a site's noisy values.

The two sites have the same key and the same noise. So their replies must be alike in all but the
numbers, and those may differ by no more than the bound that their noise is calibrated to.
"""

import shutil
import sqlite3
import tempfile
from contextlib import chdir, closing
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fl_dp.network.files import SiteFile
from fl_dp.network.site import Site
from fl_dp.network.terms import Study, Terms, version
from fl_dp.network.wire import PUBLIC, Message
from tests.network.sites import NAMES, approve, path_of, settings_of, table, trial

ROWS, ROUNDS = 40, 3
ODD_CELLS = ["", "?", "1e300", "-inf", "nan", "TRUE", "2", "1,5", "2020-01-31", "x" * 300, "-7"]
SCALES = [0, 1, 1, 1, 1e4, 1e19, 3e38]  # of the weights and the public arrays
SETTINGS = st.fixed_dictionaries(
    {"training.batch_size": st.sampled_from([10**6, 20])},
    optional={
        "epsilon": st.sampled_from([0.01, 1, 4.9]),
        "model": st.sampled_from(["mlp", "additive"]),
        "training.lr": st.sampled_from([1e-12, 1e-3, 1]),
        "training.l2": st.sampled_from([0.5, 1]),
        "privacy.clip_norm": st.sampled_from([1e-3, 1e3]),
        "dataset.bounds": st.sampled_from([1e-20, 1e29]).map(
            lambda most: {"x": [-most, most], "size": [-most, most], "days": [0, most]}
        ),
    },
)
SUMMED = {"trust": "secure_sum"}


def requests_of(study, generator):
    """The requests of an honest coordinator, and more, with any numbers in them."""

    def numbers(shape):
        return generator.choice(SCALES) * generator.uniform(-1, 1, shape)

    for round in range(1, ROUNDS + 1):
        arrays = {name: numbers(study.plan.weights) for name in ("weights", "drift")}
        arrays["steering"] = generator.choice([1e-3, 1, 999], 4)
        arrays["group_weights"] = generator.choice([0, 1, 999.0], (len(study.data.groups), 2))
        yield Message({"query": "gradients", "round": round}, arrays)
        for step in range(3):
            for query, like in study.queries():
                arrays = {PUBLIC + name: numbers(array.shape) for name, array in like.items()}
                head = {"query": query.key, "round": round, "step": step, "share": 0.1}
                yield Message(head, arrays | {"weights": numbers(study.plan.weights)})


def behaviour(folder, terms, requests):
    """A site's replies, and what it has been charged after each."""
    state = str(Path(folder, "state").resolve())
    with chdir(folder), mock.patch.dict("os.environ", XDG_STATE_HOME=state):
        with closing(sqlite3.connect("trial/sites/a/ledger.db")) as base, base:
            base.execute("UPDATE secret SET key = ?", [bytes(32)])  # which splits its rows
        approve(terms.settings, "a")
        site = Site(SiteFile.read(path_of("a")), lambda: 0)
        messages = Message(terms.model_dump()), *requests
        replies = [(Message.of(site.answer(m.packed())), site.spending.total()) for m in messages]
        site.close()
    return replies


def distances_between_neighbours(proposed, row, cells):
    """Compare the table that has these cells in one row with the one in which that row is blank."""
    trial(ROWS, out="first/trial")
    shutil.copytree("first", "second")
    sizes = {"sizes": [32] * 3, "held_out": 24}
    terms = Terms(version=version(), study="0" * 8, sites=list(NAMES), settings=proposed, **sizes)
    study = Study(terms)
    requests = list(requests_of(study, np.random.default_rng(row)))
    rows = pd.read_csv("a.csv", dtype=str)
    rows.loc[row, list(cells)] = list(cells.values())
    rows.assign(kept="x").to_csv("a.csv", index=False)
    with_row = behaviour("first", terms, requests)
    rows.loc[row] = ""
    rows.assign(kept="x").to_csv("a.csv", index=False)
    without = behaviour("second", terms, requests)

    distances = []
    for request, (first, spent), (second, spent_without) in zip(
        [None, *requests], with_row, without, strict=True
    ):
        assert (first.head, spent) == (second.head, spent_without)
        assert len(first.packed()) == len(second.packed())
        if first.arrays:
            finite = [np.isfinite(reply.arrays["values"]) for reply in (first, second)]
            np.testing.assert_array_equal(*finite)  # a model may overflow, but not for one row
            assert request.head["query"] == "gradients" or finite[0].all()
            distances.append(distance(study, request, first, second))
    return distances


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        {"algorithm": "scaffold"},
        {"algorithm": "fairfed", "dataset.protected": "sex"},
        {"dataset.target": "days", "dataset.event": "died"},
        SUMMED,
        SUMMED | {"constraint": "odds", "dataset.protected": "sex"},
        SUMMED | {"dataset.target": "size"},
    ],
)
def test_one_row_changes_nothing_but_noisy_values(method):
    distances = []

    @settings(max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate])
    @given(
        changes=SETTINGS,
        row=st.integers(0, ROWS - 1),
        cells=st.dictionaries(
            st.sampled_from(list(table(1, 0))), st.sampled_from(ODD_CELLS), max_size=2
        ),
    )
    def compare(changes, row, cells):
        fixed = {"rounds": ROUNDS, "privacy.delta": 1e-5, "training.local_steps": 1}
        with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
            proposed = settings_of(changes | method | fixed)
            distances.extend(distances_between_neighbours(proposed, row, cells))
        assert max(distances) <= 1.001

    compare()
    assert max(distances) > 0.5  # or the row was never seen, and the bound was not put to the test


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
