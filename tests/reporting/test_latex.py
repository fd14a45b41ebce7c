import math
import string
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Table
from fl_dp.reporting.tables.columns import Notation, columns_of
from fl_dp.reporting.tables.latex import as_latex
from tests.tex import faults

TEXTS = st.text(string.ascii_letters + string.digits + string.punctuation + "  εαé±", max_size=70)
NUMBERS = st.floats(-300, 300) | st.sampled_from([math.nan, math.inf])
ESTIMATES = st.builds(
    lambda mean, below, above: Estimate(mean, mean - below, mean + above, 3),
    *(st.floats(-2, 2), st.floats(0, 1), st.floats(0, 1)),
)


@st.composite
def tables(draw):
    rows, columns = draw(st.integers(1, 4)), {}
    for name in draw(st.lists(TEXTS.filter(str.strip), min_size=1, max_size=12, unique=True)):
        kind = draw(st.sampled_from([TEXTS, NUMBERS, ESTIMATES]))
        cells = draw(st.lists(kind, min_size=rows, max_size=rows))
        group = draw(st.sampled_from(["", "", "equalised-odds difference\n"]))
        columns[group + name] = cells
    frame = pd.concat([pd.DataFrame(columns)] * draw(st.sampled_from([1, 30])), ignore_index=True)
    return Table("any", "", frame, bold=frozenset((0, name) for name in columns))


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(tables(), st.booleans())
def test_any_table_compiles_and_fits(table, ends):
    # The paragraph after it makes a page even where every column is empty.
    Path("table.tex").write_text(
        as_latex(columns_of(table, Notation(ends))) + r"\par text", encoding="utf-8"
    )
    assert faults("table.tex") == []


@pytest.mark.slow
def test_an_overfull_table_is_noticed():
    Path("table.tex").write_text(r"\noindent\begin{tabular}{l}" + "wide " * 20 + r"\end{tabular}")
    assert faults("table.tex")[0].startswith("Overfull")


def test_headers_are_readable_each_column_has_one_precision_and_none_is_empty():
    narrow, wide = Estimate(0.5, 0.4999, 0.5001, 2), Estimate(-0.25, -0.35, -0.15, 2)
    frame = pd.DataFrame({"partition.alpha": [0.1, 100], "note": "", "roc_auc": [narrow, wide]})
    columns = columns_of(Table("t", "", frame.assign(gone=math.nan)))
    assert {each.header: [" ".join(e[:2]).strip() for e in each.entries] for each in columns} == {
        "Dirichlet α": ["0.100", "100.000"],
        "AUC": ["0.500 ± 0.000", "-0.250 ± 0.100"],
    }
    assert r"100.000 & $-$0.250 $\pm$ 0.100 \\" in as_latex(columns)
