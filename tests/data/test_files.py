"""Files as people save them give the result of the clean one, or a message that names the cause."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_dp.data.cells import number
from fl_dp.data.sources.table import Table
from fl_dp.errors import FlDpError
from tests.builders import people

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
    "month names": dated("%B %d, %Y").to_csv(index=False),
}


def load(path, **settings):
    return Table(path=str(path), target="hired", protected="sex", **settings).load()


def assert_as_clean(data):
    clean = Table(frame=FRAME, target="hired", protected="sex").load()
    for part in ("features", "labels", "groups"):
        np.testing.assert_array_equal(getattr(data.train, part), getattr(clean.train, part))


@pytest.mark.parametrize("name", TEXTS)
def test_text_files(name):
    Path("t.csv").write_text(TEXTS[name], encoding="utf-8", newline="")
    assert_as_clean(load("t.csv"))


@pytest.mark.parametrize("cell", ["-1234.5", "(1,234.50)", "1234.5-", "−1 234.5 €", "-1.2345E3"])
def test_ways_to_write_a_negative_number(cell):
    assert number(cell) == -1234.5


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
    ("cells", "setting", "values"),
    [
        (["1,234", "5,678"], {"decimal": "comma"}, (1.234, 5.678)),
        (["1.234", "5.678"], {"decimal": "comma"}, (1234, 5678)),
        (["01/04/2020", "01/07/2020"], {"date_order": "dmy"}, (2020.25, 2020.5)),
    ],
)
def test_an_ambiguous_column_is_refused_until_a_setting_decides(cells, setting, values):
    FRAME[["sex", "hired"]].assign(a=cells * 200).to_csv("t.csv", index=False, sep=";")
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
        ("t.csv", CLEAN.replace("site", "age", 1), "more than one column is named 'age'"),
        ("t.xlsx", CLEAN, "cannot be read as a table"),
        ("t.csv.gz", CLEAN, "cannot be read as a table"),
    ],
    ids=list("abcdef"),
)
def test_broken_files(name, text, message):
    Path(name).write_text(text, encoding="utf-8")
    with pytest.raises(FlDpError, match=message):
        load(name)


def test_stray_quotes_that_swallow_rows_are_pointed_out():
    lines = CLEAN.splitlines()
    for row in (10, 110):
        lines[row] = '"' + lines[row]
    Path("t.csv").write_text("\n".join(lines), encoding="utf-8")
    assert "100 line(s) that look like rows" in load("t.csv").notes[0]
