"""Files as people save them give the result of the clean one, or a message that names the cause."""

import csv
import gzip
import hashlib
import zipfile
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fl_dp
from fl_dp.data.reading import bulk, cells
from fl_dp.data.reading.cells import number
from fl_dp.data.sources.table import Table
from fl_dp.data.stages import Raw
from fl_dp.errors import FlDpError
from tests.builders import people
from tests.processes import command_here

FRAME = people()
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)


def dated(form):
    return FRAME.assign(joined=pd.to_datetime(FRAME["joined"]).dt.strftime(form))


def spelt(form):
    return FRAME.assign(score=FRAME["score"].map(form.format, na_action="ignore"))


TEXTS = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "upper case": CLEAN.upper(),
    "one odd case": CLEAN.replace(",yes\n", ",YES\n", 1).replace(",F,", ",f,", 1),
    "padded cells": CLEAN.replace(",", " , "),
    "empty rows": f"{HEADER}\n\n,,,,,\n   \n{BODY},,,,,\n\n",
    "title": f"People, hired\n\nExported on:,2024-01-01\n{CLEAN}",
    "Excel's separator line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "index column": FRAME.to_csv(),
    "repeated header": f"{CLEAN}{HEADER}\n",
    "reversed columns": FRAME.iloc[:, ::-1].to_csv(index=False),
    "marks for missing": FRAME.to_csv(index=False, na_rep="N/A"),
    "thousands and currency": spelt("${:,.2f}").to_csv(index=False),
    "thousands points": spelt("{:_.2f}")
    .to_csv(index=False, sep=";")
    .replace(".", ",")
    .replace("_", "."),
    "day first": dated("%d.%m.%Y").to_csv(index=False),
    "month first": dated("%m/%d/%Y").to_csv(index=False),
    "spaces": FRAME.to_csv(index=False, sep=" ", na_rep="NA"),
    "aligned columns": FRAME.replace("São Paulo", '"São Paulo"').to_string(index=False),
    "a column twice": FRAME.assign(copy=FRAME["age"]).to_csv(index=False).replace("copy", "age"),
    "R's write.table": FRAME.rename(index=str).to_csv(
        sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC, na_rep="NA"
    ),
    "R's write.table with tabs": FRAME.to_csv(sep="\t", index_label=False),
    "month names": dated("%B %d, %Y").to_csv(index=False),
}


def load(path, **settings):
    return Table(path=str(path), target="hired", protected="sex", **settings).load()


@cache
def clean():
    return Table(frame=FRAME, target="hired", protected="sex").load()


def assert_as_clean(data):
    for part in ("features", "labels", "groups"):
        np.testing.assert_array_equal(getattr(data.train, part), getattr(clean().train, part))


@pytest.mark.parametrize("name", TEXTS)
def test_text_files(name):
    Path("t.csv").write_text(TEXTS[name], encoding="utf-8", newline="")
    assert_as_clean(load("t.csv"))


@pytest.mark.parametrize("cell", ["-1234.5", "(1,234.50)", "1234.5-", "−1 234.5 €", "-1.2345E3"])
def test_ways_to_write_a_negative_number(cell):
    assert number(cell) == -1234.5


NUMBERS = st.from_regex(r"[-+< ]?[0-9]{0,4}[.,_]?[0-9]{0,20}([ed]-?[0-9]{1,3})?", fullmatch=True)


@given(st.lists(NUMBERS | st.sampled_from([None, "NA", "inf", "0x1", "true", "\xa0"]), max_size=4))
@pytest.mark.slow
def test_a_column_read_in_bulk_is_read_as_each_cell_alone(texts):
    column = pd.Series(texts, dtype=str)
    for mark in ".,":
        np.testing.assert_array_equal(bulk.numbers(column, mark), cells.numbers(column, mark))
    assert bulk.blank(column).tolist() == [not cells.text(cell) for cell in texts]


def test_a_tables_fingerprint_is_of_pandas_own_hashes():
    column = pd.Series(["a", None, "", "é", "a"], dtype=str)
    hashes = pd.util.hash_pandas_object(column, index=False).to_numpy().tobytes()
    expected = hashlib.sha256(b"['x']" + hashes).hexdigest()[:16]
    assert Raw(column.to_frame("x")).fingerprint() == expected


@pytest.mark.slow
def test_compressed_parquet_excel_and_other_encodings():
    typed = FRAME.assign(joined=pd.to_datetime(FRAME["joined"]))
    Path("t.TSV.GZ").write_bytes(gzip.compress(TEXTS["tabs"].encode()))
    typed.astype({"site": "category"}).to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="about")
        pd.DataFrame(["A title"]).to_excel(book, sheet_name="rows", header=False, index=False)
        typed.to_excel(book, sheet_name="rows", startrow=2, startcol=1, index=False)
    for path, settings in (
        ("t.TSV.GZ", {}),
        ("t.parquet", {}),
        ("t.xlsx", {"sheet": "rows"}),
        ("t.xlsx", {}),
    ):
        assert_as_clean(load(path, **settings))
    for encoding in ("cp1252", "utf-16"):
        Path("t.csv").write_text(CLEAN, encoding=encoding)
        with pytest.raises(FlDpError, match=r"dataset\.encoding"):
            load("t.csv")
        assert_as_clean(load("t.csv", encoding=encoding))


@pytest.mark.parametrize(
    ("texts", "setting", "values"),
    [
        (["1,234", "5,678"], {"decimal": "comma"}, (1.234, 5.678)),
        (["1.234", "5.678"], {"decimal": "comma"}, (1234, 5678)),
        (["01/04/2020", "01/07/2020"], {"date_order": "dmy"}, (2020.25, 2020.5)),
    ],
)
def test_an_ambiguous_column_is_refused_until_a_setting_decides(texts, setting, values):
    FRAME[["sex", "hired"]].assign(a=texts * 200).to_csv("t.csv", index=False, sep=";")
    with pytest.raises(FlDpError, match=f"Column 'a'.*dataset.{min(setting)}"):
        load("t.csv")
    feature = load("t.csv", **setting).encoding.features[0]
    assert (feature.low, feature.high) == pytest.approx(values)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", HEADER, "no rows"),
        ("t.csv", f"{HEADER}\n1,2,3,4,5,6,7\n{BODY}", "row 2 has more cells"),
        ("t.csv", CLEAN.replace("site", "age", 1), "More than one column is named 'age'"),
        ("t.xlsx", CLEAN, "cannot be read as a table"),
        ("t.csv.gz", CLEAN, "cannot be read as a table"),
    ],
    ids=list("abcdef"),
)
def test_broken_files(name, text, message):
    Path(name).write_text(text, encoding="utf-8")
    with pytest.raises(FlDpError, match=message):
        load(name)


def test_only_text_is_told_to_try_another_encoding():
    Path("t.bin").write_bytes(gzip.compress(CLEAN.encode(), mtime=0))
    FRAME.to_stata("stata.csv")
    for name, encoding in product(("t.bin", "stata.csv"), ("utf-8", "latin-1", "utf-16")):
        with pytest.raises(FlDpError, match="it is no text"):
            load(name, encoding=encoding)
    Path("t.csv").write_text(CLEAN, encoding="utf-16-le")
    assert_as_clean(load("t.csv", encoding="utf-16-le"))
    with pytest.raises(FlDpError, match="no such encoding"):
        load("t.csv", encoding="windows")


@pytest.mark.slow
def test_a_codebook_is_not_taken_for_the_rows_and_other_sheets_of_rows_are_named():
    with pd.ExcelWriter("t.xlsx") as book:
        codebook = pd.DataFrame({"variable": FRAME.columns, "meaning": "as recorded"})
        for name, sheet in {"about": codebook, "first": FRAME, "later": FRAME[:50]}.items():
            sheet.to_excel(book, sheet_name=name, index=False)
    assert_as_clean(data := load("t.xlsx"))
    assert "only the sheet 'first' is read; dataset.sheet can name later" in data.notes


def test_stray_quotes_that_swallow_rows_are_pointed_out():
    lines = CLEAN.splitlines()
    for row in (10, 110):
        lines[row] = '"' + lines[row]
    Path("t.csv").write_text("\n".join(lines), encoding="utf-8")
    assert "100 line(s) that look like rows" in load("t.csv").notes[0]


@pytest.mark.parametrize("order", [["id", "text"], ["text", "id"], ["id", "text", "liked"]])
def test_prose_with_line_breaks_is_told_from_rows_that_a_quote_swallowed(order):
    letter = "Dear all,\nthe ward was quiet, clean, and warm,\nso thanks, truly, Ann"
    table = pd.DataFrame({"id": [f"P{n}" for n in range(30)], "text": "fine", "liked": "no"})[order]
    table.assign(text=letter).to_csv("t.csv", index=False)
    assert not Table(path="t.csv", target="id").read().attrs.get("notes")
    table.loc[[3, 5], "text"] = "<fine", "fine<"
    Path("t.csv").write_text(table.to_csv(index=False).replace("<", '"'))
    assert "2 line(s) that look like" in Table(path="t.csv", target="id").read().attrs["notes"][0]


@pytest.mark.parametrize("part", ["word ", "a line, of words\n"])
def test_a_very_long_cell_near_the_top_is_read(part):
    csv.field_size_limit(131_072)  # Python's own, which an earlier test may have raised
    texts = ["short", "x" * 140_000 + part * 9_000 + "end", *["short"] * 300]
    pd.DataFrame({"text": texts, "liked": 1}).to_csv("t.csv", index=False)
    assert Table(path="t.csv", target="liked").read()["text"].tolist() == texts


def test_a_file_without_a_header_is_never_read_as_if_it_had_one():
    Path("t.data").write_text(BODY.replace(",", ", "), encoding="utf-8")
    assert_as_clean(load("t.data", columns=tuple(FRAME)))
    numbered = Table(path="t.data", columns=(), target=-1, protected=4).load()
    assert len(numbered.train) + len(numbered.test) == 400 and numbered.groups == ("F", "M")
    for target in ("hired", "yes", "no", 5):
        with pytest.raises(FlDpError, match="seems to have no header"):
            Table(path="t.data", target=target).load()
    with pytest.raises(FlDpError, match="2 names for 6 columns"):
        load("t.data", columns=("sex", "hired"))


def test_a_column_may_go_by_its_number_and_numbers_may_be_names():
    Path("t.csv").write_text(CLEAN, encoding="utf-8")
    assert_as_clean(Table(path="t.csv", target=5, protected=-2).load())
    years = pd.DataFrame(np.arange(1200).reshape(400, 3) % 7, columns=[2019, 2020, 2021])
    years.assign(hired=FRAME["hired"]).to_csv("t.csv", index=False)
    assert Table(path="t.csv", target="hired").load().encoding.columns == ("2019", "2020", "2021")
    assert Table(path="t.csv", target=3).load().classes == ("no", "yes")
    (years % 2).set_axis([0, 1, 2], axis=1).to_csv("t.csv", index=False)
    assert Table(path="t.csv", target=2).load().encoding.columns == ("0", "1")


def test_arff_gives_its_declared_categories():
    head = "% invented\n@relation r\n@attribute sex {1,2}\n@attribute 'the sector' {310,420,999}\n"
    head += "@attribute hours real\n@attribute hired {no,yes}\n@data\n"
    Path("t.arff").write_text(head + "1,310,?,no\n2,420,8,yes\n1,420,3.5,yes\n2,310,1,no\n" * 25)
    data = load("t.arff")
    hours, sex, sector = data.encoding.features
    assert (sex.values, sector.values) == (("1", "2"), ("310", "420", "999"))
    assert hours.flags_missing and hours.high == 8 and len(data.train) + len(data.test) == 100


def test_a_zip_from_a_mac_and_one_of_several_files():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.mkdir("data")
        for name in ("data/people.csv", "__MACOSX/data/._people.csv", "data/.DS_Store"):
            archive.writestr(name, CLEAN if name == "data/people.csv" else "\0")
    assert_as_clean(load("t.zip"))
    with zipfile.ZipFile("t.zip", "a") as archive:
        archive.writestr("README.txt", "about")
    with pytest.raises(FlDpError, match=r"dataset\.member. data/people.csv, README"):
        load("t.zip")
    for member in ("people.csv", "data/people.csv"):
        assert_as_clean(load("t.zip", member=member))


def test_columns_of_one_name_that_differ_matter_only_if_that_one_is_used():
    Path("t.csv").write_text(
        FRAME.assign(copy=1).to_csv(index=False).replace("copy", "age"), "utf-8"
    )
    assert "age" not in load("t.csv", drop="age").encoding.columns
    assert_as_clean(load("t.csv", drop="age (2)"))


@pytest.mark.slow
def test_names_with_symbols_take_bounds_and_categories_on_the_command_line(small):
    names = {"age": "Age (years)", "score": "emp.var.rate", "site": "a site [1=x]"}
    FRAME.rename(columns=names | {"hired": "Hired (1=yes, 0=no)"}).to_csv("people.csv", index=False)
    done = command_here(
        *small,
        "dataset.target=Hired (1=yes, 0=no)",
        "dataset.bounds={Age (years): [0, 99]}",
        "dataset.bounds.emp.var.rate=[0,5e3]",
        "dataset.categories.a site [1=x]=[north,São Paulo]",
        "dataset.features=[Age (years),emp.var.rate,'a site [1=x]']",
    )
    assert done.returncode == 0, done.stderr
    site, age, rate = fl_dp.load_model(fl_dp.load_results())._model.encoding.features
    assert (site.values, age.high, rate.high) == (("north", "são paulo"), 99, 5000)
