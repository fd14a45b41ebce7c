from pathlib import Path

import pandas as pd
import pytest

import fl_dp
from fl_dp.data.dictionary import Blank, form, with_dictionary
from fl_dp.data.sources.table import Table

HEADINGS = (
    '"Variable / Field Name","Form Name","Section Header","Field Type","Field Label",'
    '"Choices, Calculations, OR Slider Labels","Field Note",'
    '"Text Validation Type OR Show Slider Number","Text Validation Min","Text Validation Max",'
    'Identifier?,"Branching Logic (Show field only if...)","Required Field?"\r\n'
)
FIELDS = """\
record_id,intake,,text,"Record ID",,,integer,1,9999,,,
age,intake,"Who they are",text,"Age (years)",,years,integer,18,110,,,y
crp,intake,,text,CRP,,,number_1dp_comma_decimal,"0,5",400,,,
weight,intake,,text,Weight,,,number,30,,,,
seen,intake,,text,"Date seen",,,date_mdy,2020-01-01,2024-01-01,,,
born,intake,,text,Born,,,date_dmy,1900-01-01,today,y,,
sex,intake,,radio,Sex,"1, Female | 2, Male",,,,,,,
smokes,intake,,dropdown,"<b>Do they
smoke?</b>","0, No, never|1, Yes | -9, Not asked",,,,,,,
drugs,intake,,checkbox,Drugs,"1, Aspirin | B, Statin | -1, None",,,,,,[age] > 40,
pain,visit,,slider,Pain,"None | | Worst",,number,,,,,
bmi,visit,,calc,BMI,"[weight]/2",,,,,,,
died,visit,,yesno,Died?,,,,,,,,
other,visit,,truefalse,"Not exported",,,,,,,,
"""
RAW = "record_id age crp weight seen born sex smokes drugs___1 drugs___b drugs____1 pain bmi died"


def declared(text, columns, encoding="utf-8", **settings):
    Path("file").write_bytes(text.encode(encoding))
    table = with_dictionary(Table(path="t", target="died", dictionary="file", **settings), columns)
    assert table.dictionary is None
    return table.bounds, table.categories


@pytest.mark.parametrize("saved", ["by the web page", "by the API", "by Excel"])
def test_a_redcap_dictionary_declares_the_columns_of_a_raw_export(saved):
    text, encoding = HEADINGS + FIELDS, "utf-8-sig"
    if saved == "by the API":
        text = "field_name,form_name,section_header,field_type,field_label\n" + FIELDS
    if saved == "by Excel":
        Path("commas.csv").write_text(text.replace("Weight", "Poids é"), "utf-8")
        text, encoding = pd.read_csv("commas.csv", dtype=str).to_csv(sep=";", index=False), "cp1252"
    bounds, categories = declared(text, [*RAW.split(), "visit_complete"], encoding)
    assert bounds == {"age": (18, 110), "crp": (0.5, 400), "seen": (2020, 2024), "pain": (0, 100)}
    assert categories == {
        "sex": ("1", "2"),
        "smokes": ("0", "1", "-9"),
        **dict.fromkeys(["drugs___1", "drugs___b", "drugs____1"], ("0", "1")),
        "died": ("1", "0"),
        "visit_complete": ("0", "1", "2"),
    }


def test_an_export_of_labels_gets_the_labels():
    columns = [
        "Record ID",
        "Age (years)",
        "Sex",
        "Do they smoke?",
        "Drugs (choice=Statin)",
        "Died?",
    ]
    bounds, categories = declared(HEADINGS + FIELDS, columns)
    assert bounds == {"Age (years)": (18, 110)}
    assert categories == {
        "Sex": ("Female", "Male"),
        "Do they smoke?": ("No, never", "Yes", "Not asked"),
        "Drugs (choice=Statin)": ("Unchecked", "Checked"),
        "Died?": ("Yes", "No"),
    }


def test_a_setting_comes_before_the_file():
    bounds, categories = declared(HEADINGS + FIELDS, RAW.split(), bounds={"SEX": (1, 2)})
    assert bounds["SEX"] == (1, 2) and "sex" not in categories


def test_a_form_declares_nothing_of_the_rows_until_it_is_filled_in():
    odd = "a: b # c"
    blanks = [
        Blank(odd, "categories", "is left out", ["no", 'x\n  "dose": [1, 2]', "y\u2028z"]),
        Blank("dose", "bounds", "", (1.0, 3.0)),
    ]
    text = form(Table(path="t", target="died", categories={"died": (0, 1)}), blanks)
    columns = [odd, "dose", "died"]
    assert declared(text, columns) == ({}, {"died": ("0", "1")})
    filled = text.replace(f'"{odd}":', f'"{odd}": [no, 01, ""]')
    assert declared(filled, columns)[1][odd] == ("no", "01", "")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("bounds: {age: [9, 1]}", "the lower one first"),
        ("bounds: {age: [LOW, HIGH]}", "two numbers"),
        ("bounds: {agee: [1, 9]}", "Did you mean 'age'"),
        ("categories: {age: old}", r"as \[VALUE"),
        ("bounds: {age: [1, 9]}\ncategories: {age: [1]}", "both"),
        ("bounds:\n  age: [1,", "no YAML in line 2"),
        ("bounds: [1, 2]", "give a REDCap"),
        ("age,died\n1,0\n", "give a REDCap"),
        ("\0\1", "give a REDCap"),
        (HEADINGS, "declares none"),
    ],
)
def test_a_wrong_file_is_refused(text, advice):
    with pytest.raises(fl_dp.FlDpError, match=advice):
        declared(text, ["age", "died"])


@pytest.mark.slow
def test_a_job_is_known_by_what_its_file_declares(small):
    Path("file.yaml").write_text("bounds: {age: [18, 70]}")
    jobs = [["dataset.dictionary=file.yaml"], ["dataset.bounds.age=[18,70]"]]
    first, second = (fl_dp.run(*small, *more)["run_id"].item() for more in jobs)
    Path("file.yaml").write_text("bounds: {age: [18, 99]}")
    assert first == second != fl_dp.run(*small, *jobs[0])["run_id"].item()
