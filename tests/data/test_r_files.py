"""R's data frames. R itself wrote the fixtures, by the script beside them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rdata

from fl_dp import FlDpError
from fl_dp.data.reading import cells
from fl_dp.data.sources.table import Table
from tests.data.tables import CLINIC, assert_alike, load

FIXTURES = Path(__file__).parents[1] / "fixtures" / "r"


def read(name, **settings):
    return Table(path=str(FIXTURES / name), target="event", **settings).read_all()


@pytest.mark.parametrize("name", ["visits.rds", "study.RData"])
def test_each_of_rs_kinds_of_column_is_read_as_r_prints_it(name):
    raw = read(name)
    assert {title: list(cells.each(column, cells.text)) for title, column in raw.frame.items()} == {
        "event": ["True", "False", ""],
        "count": ["1", "", "3"],
        "dose": ["", "0.5", "2"],
        "town": ["Köln", "", "Bern"],
        "ward": ["7", "", "12"],
        "stage": ["early", "late", "early"],
        "seen": ["2020-02-29", "", "1950-01-01"],
        "admitted": ["2021-06-01T00:30:00", "", "2021-12-01T08:00:00"],
        "stay": ["3", "10", ""],
        "record": ["9007199254740993", "", "2"],
        "sex": ["Female", "Male", ""],
        "trust": ["0", "10", ""],
    }
    assert raw.frame["ward"].dtype == "category"
    assert raw.marks == {"trust": ["77", "80 thru 99"]}


def test_of_several_data_frames_the_first_with_the_target_is_read_unless_one_is_named():
    assert "dataset.sheet can name later" in read("study.RData").frame.attrs["notes"][-1]
    for sheet in ("later", 2):
        assert read("study.RData", sheet=sheet).frame["count"].tolist() == [5, 6]
    with pytest.raises(FlDpError, match=r"dataset\.sheet: there is no data frame 'version'"):
        read("study.RData", sheet="version")


def test_a_table_from_r_trains_as_the_same_dataframe_does():
    table = CLINIC.astype({"sex": object})
    rdata.write_rds("t.rds", table)
    rdata.write_rda("t.rda", {"clinic": table})
    for path in ("t.rds", "t.rda"):
        assert_alike(load(path), load(CLINIC))


def test_text_that_states_no_encoding_needs_the_right_one():
    rdata.write_rds(
        "t.rds",
        pd.DataFrame({"event": ["no", "yes"], "town": ["K#ln", "Bern"]}, dtype=object),
        compression=None,
    )
    file = Path("t.rds")
    marked_as_ascii = b"\x00\x04\x00\x09\x00\x00\x00\x04K#ln"
    assert marked_as_ascii in file.read_bytes()
    unmarked = b"\x00\x00\x00\x09\x00\x00\x00\x04K\xf6ln"
    file.write_bytes(file.read_bytes().replace(marked_as_ascii, unmarked))
    with pytest.raises(FlDpError, match=r"dataset\.encoding=cp1252"):
        Table(path="t.rds", target="event").read()
    assert Table(path="t.rds", target="event", encoding="cp1252").read()["town"][0] == "Köln"


def test_a_file_without_a_data_frame_is_refused():
    rdata.write_rds("t.rds", np.arange(3.0))
    with pytest.raises(FlDpError, match="holds no data frame"):
        load("t.rds")
    Path("t.rds").write_text("event,age\n1,2\n")
    with pytest.raises(FlDpError, match=r"t\.rds cannot be read as a table"):
        load("t.rds")
