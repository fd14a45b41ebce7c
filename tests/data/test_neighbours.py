"""Tables that differ in one cell. In a release, all their other rows must be read alike."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from fl_dp.data.encoding.embedding import items_in
from fl_dp.data.encoding.features import READERS, Category
from fl_dp.data.encoding.fitting import declared_features
from fl_dp.data.encoding.schema import Estimate, Schema
from fl_dp.data.labels import read_classes
from fl_dp.data.quantities import read_quantity
from fl_dp.data.reading import cells
from fl_dp.data.sources.arrays import Arrays
from fl_dp.data.sources.table import Table
from fl_dp.data.splitting.people import clients_in, people_in
from fl_dp.errors import FlDpError

ROWS, LONG = 60, 2**60
NOON = datetime(2020, 1, 31, 23, tzinfo=UTC)
ODD_NUMBERS = [None, 1.0, 0.5, -0.0, -5, -999, 1e300]
ODD_TEXTS = ["", "NA", "TRUE", "1.0", "1,5", "<1", "Total", "ill", "2020-01-01T00:00:00.123456789"]
ODD_CELLS = [*ODD_NUMBERS, *ODD_TEXTS, True, False, date(2020, 1, 1)]
ODD_OBJECTS = [*ODD_CELLS, Decimal("1.00"), [1], {"a": 1}, b"1", np.True_, pd.NaT]


def assert_read_alike(column, other):
    """By every reader of cells, in all the rows but the first."""
    readers = [Category("c", tuple(set(map(cells.name, column)))).places, cells.filled]
    readers += [lambda column: cells.each(column, cells.text), cells.any_numbers]
    for name, read in READERS.items():
        forms = ("dmy", "mdy or serial") if name in ("year", "month") else (".", ",")
        readers += [lambda column, read=read, form=form: read(column, form) for form in forms]
    for read in readers:
        np.testing.assert_array_equal(read(other)[1:], read(column)[1:], str(other[0]))


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, 10**16],
        [1.0, 0.0, 2.5],
        [True, False],
        ["1", "0", "1,234", "2.5", "1e3"],
        ["1500-03-01", "9999-12-31", "2020-01-01T10:00", "01/02/2020"],
        [NOON.astimezone(timezone(timedelta(hours=2)))],
        [np.datetime64("2020-01-01")],
        [timedelta(days=2), timedelta(hours=1)],
        [Decimal(1), Decimal(0)],
    ],
    ids=lambda values: repr(values[0])[:24],
)
def test_a_cell_is_read_alike_beside_any_other_and_in_any_dtype(values):
    column = pd.Series([values[0], *values])
    for cell in [*ODD_OBJECTS, NOON, 0, 1]:
        for dtype in (object, None):
            assert_read_alike(column, pd.Series([cell, *values], dtype=dtype))
    assert_read_alike(column, pd.Series([10**400, *values], dtype=object))


def table():
    """Its columns hold Python objects, so that each writer below chooses their types."""
    generator = np.random.default_rng(0)
    columns = {name: generator.integers(2, size=ROWS) for name in ("smoker", "sex", "ill", "ward")}
    columns["who"] = LONG + generator.permutation(ROWS) // 2
    columns["days"] = generator.integers(1, 9, ROWS)
    columns["seen"] = generator.choice(["2020-03-01", "9999-12-31"], ROWS)
    columns["insured"] = generator.random(ROWS) < 0.5
    for name in ("smoker", "sex", "ill", "ward"):
        columns[name][:2] = 1
    return pd.DataFrame({name: values.tolist() for name, values in columns.items()}, dtype=object)


def as_frame(rows):
    """A DataFrame cannot hold long integers beside a float, so those stay objects."""
    return {"frame": rows.infer_objects().assign(who=rows["who"])}


def as_csv(rows):
    rows.to_csv("rows.csv", index=False)
    return {"path": "rows.csv"}


def as_excel(rows):
    rows.astype({"who": str}).to_excel("rows.xlsx", index=False)
    return {"path": "rows.xlsx"}


def as_parquet(rows, path="rows.parquet"):
    pq.write_table(pa.table({name: column.tolist() for name, column in rows.items()}), path)
    return {"path": path}


def as_sites(rows):
    """The first row has a file to itself, so its cells decide that file's types."""
    Path("sites").mkdir(exist_ok=True)
    as_parquet(rows[:1], "sites/a.parquet")
    as_parquet(rows[1:], "sites/b.parquet")
    return {"path": "sites"}


def as_stata(rows):
    numbers = rows.astype({"who": str, "seen": str, "insured": float}).infer_objects()
    pyreadstat.write_dta(numbers, "rows.dta", variable_value_labels={"sex": {0: "0", 1: "1"}})
    return {"path": "rows.dta"}


def as_arff(rows):
    kinds = {name: "string" if name in ("who", "seen", "insured") else "numeric" for name in rows}
    header = [f"@attribute {name} {kind}" for name, kind in kinds.items()]
    body = rows.to_csv(header=False, index=False, na_rep="?")
    Path("rows.arff").write_text("\n".join(["@relation t", *header, "@data", body]))
    return {"path": "rows.arff"}


def gap_or_mark(column):
    """The cells that a typed column can hold. Only `who` has the mark -1."""
    return {"seen": ODD_TEXTS, "insured": [None], "who": [None, -1]}.get(column, ODD_NUMBERS)


class FixedCoins:
    """Each unit's coin is the same in both tables, whose fingerprints differ."""

    def generator(self, name):
        return np.random.default_rng(0)


def from_declarations(inputs, labels, known, fingerprint, training):
    """An estimator without noise, for a table in which all is declared."""
    forms = {name: ("year", "dmy") if name == "seen" else ("number", ".") for name in inputs}
    bounded = [name for name in inputs if name in known.bounds]
    return Estimate({n: declared_features(n, *forms[n], True, known) for n in bounded}, {})


def released(where, timed=False, **settings):
    categories = dict.fromkeys(("smoker", "sex", "ill"), (0, 1)) | {"insured": (True, False)}
    source = Table(
        **where,
        target="days" if timed else "ill",
        features=("smoker", "seen", "insured"),
        protected="sex",
        categories=categories,
        bounds={"days": (0, 9), "seen": (2000, 2030)},
        missing={"who": (-1,)},
        **settings,
    )
    schema = Schema("declared", split="coins", event="ill" if timed else None)
    read = read_quantity if timed else read_classes
    return source.load(schema, from_declarations, read, coins=FixedCoins())


def all_but_the_first_row(data):
    """What each other row is read as, and which of them share a person or a client."""
    read = {"schema": repr((data.classes, data.groups, data.encoding, data.scale))}
    for side, split, rows in (
        ("train", data.train, data.cells),
        ("test", data.test, data.held_out_cells),
    ):
        others = rows.index != 0
        blank = np.zeros(len(split), bool) if split.blank is None else split.blank
        parts = {"rows": rows.index, "features": split.features, "labels": split.labels}
        parts |= {"groups": split.groups, "values": split.values, "blank": blank}
        read |= {(side, k): part[others].tolist() for k, part in parts.items() if part is not None}
        read[side, "people"] = pd.factorize(people_in(rows["who"])[others])[0].tolist()
        read[side, "clients"] = pd.factorize(clients_in(rows["ward"])[others])[0].tolist()
        read[side, "names"] = cells.each(rows["ward"], cells.fold)[others].tolist()
    return read


@pytest.mark.parametrize("timed", [False, True], ids=["classes", "survival"])
@pytest.mark.parametrize(
    ("save", "odd_cells"),
    [
        (as_frame, lambda column: ODD_OBJECTS),
        (as_csv, lambda column: ODD_CELLS),
        (as_excel, lambda column: ODD_CELLS),
        (as_sites, lambda column: ODD_CELLS),
        (as_parquet, gap_or_mark),
        (as_stata, gap_or_mark),
        (as_arff, lambda column: [None]),
    ],
    ids=["frame", "csv", "excel", "sites", "parquet", "stata", "arff"],
)
def test_one_cell_changes_no_other_row_and_raises_nothing(save, odd_cells, timed):
    generator = np.random.default_rng(timed)
    usual = all_but_the_first_row(released(save(table()), timed))
    for column in table():
        choices = odd_cells(column)
        drawn = [choices[place] for place in generator.permutation(len(choices))[:2]]
        always = [cell for cell in choices if repr(cell) in ("None", "True", "-5")]
        for cell in [*always, *drawn]:
            rows = table()
            rows.at[0, column] = cell
            assert all_but_the_first_row(released(save(rows), timed)) == usual, (column, cell)


def test_a_file_with_one_more_category_leaves_the_column_categorical():
    Path("sites").mkdir()
    for site, codes in {"a": ["1", "2"], "b": ["1", "3"]}.items():
        rows = pd.DataFrame({"grade": pd.Categorical(codes * 10), "ill": [0, 1] * 10})
        rows.to_parquet(f"sites/{site}.parquet")
    (feature,) = Table(path="sites", target="ill", differs="grade").load().encoding.features
    assert feature == Category("grade", ("1", "2", "3"))


@pytest.mark.parametrize(
    ("column", "cell", "said"),
    [("days", -5, "negative"), ("ill", "maybe", "holds 'maybe'"), ("days", 1e300, "far outside")],
)
def test_a_row_whose_time_or_event_is_of_no_use_stays_as_a_blank(column, cell, said):
    usual, rows = released(as_csv(table()), timed=True), table()
    row = usual.cells.index[3]
    rows.at[row, column] = cell
    data = released(as_csv(rows), timed=True)
    assert data.cells.index.equals(usual.cells.index)
    assert np.flatnonzero(data.train.blank).tolist() == [3] and not data.train.values[3].any()
    assert any(said in note for note in data.notes)


def test_a_label_that_only_the_held_out_file_has_stops_a_study_and_no_release():
    rows = table()
    rows.at[ROWS - 1, "ill"] = "maybe"
    rows[:40].to_csv("train.csv", index=False)
    rows[40:].to_csv("test.csv", index=False)
    files = {"path": "train.csv", "test_path": "test.csv"}
    assert len(released(files).test) == ROWS - 40 - 1
    with pytest.raises(FlDpError, match="has the label 'maybe'"):
        Table(**files, target="ill").load()


def test_what_a_study_refuses_for_a_few_cells_is_a_note_in_a_release():
    rows = table()
    rows.insert(len(rows.columns), "smoker", [0, *rows["smoker"][1:]], allow_duplicates=True)
    rows.iloc[-1, 0] = "Total"
    notes = " ".join(released(as_csv(rows)).notes)
    assert "starts with 'Total'" in notes and "More than one column is named 'smoker'" in notes


def test_an_image_that_is_not_there_is_an_empty_cell_in_a_release():
    Path("scan.png").touch()
    scans = ["lost.png", "~nobody-at-all/scan.png", "x" * 300, *["scan.png"] * (ROWS - 3)]
    rows = pd.DataFrame({"scan": scans, "ill": np.arange(ROWS) % 2})
    source = Table(**as_csv(rows), target="ill", categories={"ill": (0, 1)})
    data = source.load(Schema("declared", split="coins", images="scan"), from_declarations)
    column = pd.concat([data.cells, data.held_out_cells]).sort_index()["scan"]
    assert items_in(column, {"kind": "image"}) == ["", "", "", *scans[3:]]
    assert any("3 image(s), such as 'lost.png'" in note for note in data.notes)


def test_an_array_with_nan_is_a_blank_row_in_a_release():
    inputs = np.random.default_rng(0).normal(size=(ROWS, 3))
    inputs[::2, 0] = np.nan
    arrays = {"inputs": inputs, "labels": np.arange(ROWS) // 2 % 2}
    source = Arrays(frame=arrays, target="labels", categories={"labels": (0, 1)})
    data = source.load(Schema("declared", split="coins"), from_declarations)
    assert np.isfinite(data.train.features).all()
    np.testing.assert_array_equal(data.train.blank, data.cells.index % 2 == 0)
    with pytest.raises(FlDpError, match=r"30 row.*row 0, hold NaN"):
        source.load()
