"""fl_dp's own queries are given many rows at once, so each is held to what it gives row by row."""

import importlib
import pkgutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fl_dp.methods
from fl_dp.cohort.counts import CellCounts, codes_for_shares
from fl_dp.config.composing.composer import Composer
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.data.encoding.features import Category, Number
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.federated.noisy_scores import NoisyScorer, unchanged_outputs
from fl_dp.federated.thresholds import CountsAroundCuts
from fl_dp.federated.usual import KindsOfCell
from fl_dp.gate.query import Public, Query
from fl_dp.gate.rows import EncodedRows, FixedRows
from fl_dp.gate.sums import bounded_sums
from fl_dp.methods.private_schema import Questions
from fl_dp.methods.schema_queries import (
    Cells,
    LeftoverCounts,
    Leftovers,
    Range,
    Values,
    VectorSum,
    Vocabulary,
    WordCounts,
)
from tests.builders import job, started, synthetic

DATA = synthetic(90)
DATA = replace(DATA, train=replace(DATA.train, blank=np.arange(90) % 7 == 0))
OF_THE_SCHEMA = Questions(["c"], ["c"], Declarations({}, {}, {}), 1e-5).queries()


def planned_queries():
    """Those of every option in conf/, so that a new method is tested without being listed here."""
    settings = [{"privacy.clipping": ["adaptive"]}, {}]
    for group in ("algorithm", "constraint"):
        files = (fl_dp.config.CONF / group).glob("*.yaml")
        settings += [{group: [file.stem]} for file in sorted(files)]
    queries = {}
    for axes in settings:
        chosen = plan_sweep(Composer.standalone(), axes)[0].job
        methods = {name: getattr(chosen, name) for name in ("algorithm", "constraint", "privacy")}
        rounds = min(chosen.rounds, 2)
        (run,) = started(DATA, job(calibration="auto", l2=0, rounds=rounds, **methods))
        queries |= {query.key: (query, arrays) for query, arrays in run.plan.queries(3)}
    scores = NoisyScorer(run.job.task, DATA, 90, 1.0).queries()
    thresholds = [CountsAroundCuts(np.array([-1.0, 0, 1]), by_group) for by_group in (False, True)]
    return [*queries.values(), *scores, *((query, unchanged_outputs(2)) for query in thresholds)]


def one_by_one(query, selection, arrays):
    """It shares no code with the gate."""
    sums = []
    for first, last in zip(selection.ends, selection.ends[1:], strict=False):
        total = 0
        for row in range(first, last):
            part = np.asarray(query.answer(selection.rows[row : row + 1], arrays), float)
            if selection.blank is None or not selection.blank[row]:
                total += part / max(np.linalg.norm(part) / query.sensitivity("add_remove"), 1)
        sums.append(total)
    return np.array(sums)


def test_each_query_gives_what_its_rows_give_one_by_one():
    (run,) = started(DATA, job())
    weights = np.random.default_rng(0).normal(size=run.plan.weights).astype(np.float32)
    rows, tested = EncodedRows(DATA, list(run.clients), run.engine), set()
    cases = [(q, a, rows.select(q, Public(1, weights))) for q, a in planned_queries()]
    vectors = np.random.default_rng(1).normal(size=(20, 5)) * (np.arange(20) > 3)[:, None]
    cases.append((VectorSum(), {}, FixedRows(0, vectors).select(VectorSum(), Public(0))))
    counts = CellCounts(key="table", place=0, groups=2, codes=codes_for_shares(3), has_moments=True)
    coded = np.column_stack([np.arange(20) % 2, np.arange(20) % 3, np.tanh(vectors[:, 0])])[:, None]
    cases.append((counts, {}, FixedRows(0, coded).select(counts, Public(1))))
    words = pd.DataFrame(np.random.default_rng(2).choice(list("abc"), (20, 3)), columns=list("xyz"))
    for query in (
        WordCounts(column="x", vocabulary=["a", "b"]),
        LeftoverCounts(found={"x": ["a"], "y": [], "z": ["c"]}, vocabulary=["a", "b"]),
    ):
        cells = FixedRows(0, Cells(words, words, words))
        cases.append((query, {}, cells.select(query, Public(0))))
    for query, arrays, selection in cases:
        expected = one_by_one(query, selection, arrays)
        together, fault = bounded_sums(query, selection, arrays), f"{query.key} mixes its rows"
        np.testing.assert_allclose(together, expected, atol=1e-5, err_msg=fault)
        assert abs(expected).sum() > 1, query.key
        tested |= set(type(query).__mro__)

    for module in pkgutil.iter_modules(fl_dp.methods.__path__, "fl_dp.methods."):
        importlib.import_module(module.name)
    tested |= {kind for query, _ in OF_THE_SCHEMA for kind in type(query).__mro__}
    tested |= {Vocabulary, Leftovers}  # tests/data/test_release_schema.py takes their rows away
    tested.add(KindsOfCell)  # which has a test of its own below
    assert {kind for kind in kinds_of(Query) if kind.__module__.startswith("fl_dp.")} <= tested


def kinds_of(kind):
    return {kind}.union(*map(kinds_of, kind.__subclasses__()))


def test_sums_over_more_rows_than_are_taken_at_once_end_with_each_client():
    data = synthetic(20_000)
    (run,) = started(data, job(calibration="auto", nodes=7))
    ((query, arrays),) = run.plan.queries(3)
    public = Public(2, np.linspace(-1, 1, run.plan.weights, dtype=np.float32))
    selection = EncodedRows(data, list(run.clients), run.engine).select(query, public)
    parts = np.split(query.contributions(selection.rows, arrays), selection.ends[1:-1])
    expected = [part.sum(axis=0, dtype=float) for part in parts]
    np.testing.assert_allclose(bounded_sums(query, selection, arrays), expected, atol=1e-6)


CELLS = ["7", "-0.3", "", "x", "2021-03-04", "1e300", "1,5", "1,234", "13/01/2020", "<5", None]


@pytest.mark.parametrize("query", [query for query, _ in OF_THE_SCHEMA], ids=lambda q: q.key)
@given(st.lists(st.sampled_from([*CELLS, 1, 1.0, True]), min_size=1, max_size=6), st.booleans())
def test_the_schemas_queries_judge_each_cell_by_itself(query, cells, as_dates):
    def judged(some):
        table = pd.DataFrame({"c": pd.Series(some, dtype=object)})
        if isinstance(query, Range):
            arrays = Range.arrays(-8, 2050, as_dates, False)
            return query.cells(Cells(table, table), arrays)[0].tolist()
        return query.keys(Cells(table, table)).to_numpy().tolist()

    assert judged(cells) == [judged([cell])[0] for cell in cells]


SOME_CELLS = st.lists(st.sampled_from([*CELLS, "X", "-0", 0, 1, 1.0, True]), min_size=1, max_size=6)


@given(SOME_CELLS)
def test_a_cells_word_depends_on_no_other_cell(cells):
    def words(some):
        table = pd.DataFrame({"c": pd.Series(some, dtype=object)})
        query = Values(column="c", exposure=0, declarations=Declarations({}, {}, {}))
        return query.words(Cells(table, table)).tolist()

    assert words(cells) == [words([cell])[0] for cell in cells]


@pytest.mark.parametrize(
    "feature",
    [
        Category("c", ("x", "1")),
        Number("c", "number", ",", 0, 5, 2, 1, True),
        Number("c", "year", "dmy", 2019, 2021, 2020, 1, True),
    ],
    ids=["category", "number", "date"],
)
@given(SOME_CELLS)
def test_the_cards_counts_judge_each_cell_by_itself(feature, cells):
    def judged(some):
        table = pd.DataFrame({"c": pd.Series(some, dtype=object)})
        return KindsOfCell(feature).cells(table, {})[0].tolist()

    assert judged(cells) == [judged([cell])[0] for cell in cells]
