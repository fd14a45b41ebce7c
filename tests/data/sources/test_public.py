import gzip
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.workloads import CENSUS_FEATURES
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.data.sources import loan
from fl_dp.data.sources.census import BUNDLED
from fl_dp.data.sources.table import Table
from fl_dp.errors import UnavailableError
from scripts import build_census

COMPOSER = Composer.standalone()


def source(name, path=None):
    return build(COMPOSER, {"dataset": name, "dataset.path": path and str(path)}).source


def test_census_gives_table_one():
    data = source("census").load()
    labels, groups = (
        np.concatenate([getattr(s, part) for s in (data.train, data.test)])
        for part in ("labels", "groups")
    )
    assert (data.classes, data.groups) == (("<=50K", ">50K"), ("Asian", "Black", "Other", "White"))
    assert pd.crosstab(labels, groups).to_numpy().tolist() == [
        [6641, 23364, 6621, 193844],
        [600, 801, 197, 16398],
    ]
    assert data.groups[data.privileged] == "White"
    assert source("census").features == CENSUS_FEATURES


@pytest.mark.slow
def test_the_script_rebuilds_the_bundled_census(real_data):
    rebuilt = build_census.build(str(real_data / "census"))
    assert rebuilt.equals(pd.read_parquet(BUNDLED))


@pytest.mark.slow
def test_adult_from_a_folder_from_its_archive_and_as_a_messy_table(real_data):
    with zipfile.ZipFile("adult.zip", "w") as archive:
        for file in (real_data / "adult").iterdir():
            archive.writestr(file.stem, gzip.decompress(file.read_bytes()))
    data, zipped = source("adult", real_data / "adult").load(), source("adult", "adult.zip")
    assert (len(data.train) + len(data.test), data.classes) == (48_842, ("<=50K", ">50K"))
    assert zipped.load().fingerprint == data.fingerprint

    frame = zipped.read().head(3000).assign(fnlwgt=lambda rows: rows["fnlwgt"] / 100)
    text = frame.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    with gzip.open("adult.csv.gz", "wt", encoding="utf-8-sig") as file:
        file.write("Adult\n\n" + text.replace(";", " ; "))
    clean, messy = Table(frame=frame, target="income"), Table(path="adult.csv.gz", target="income")
    np.testing.assert_array_equal(messy.load().train.features, clean.load().train.features)


@pytest.mark.slow
def test_loan_follows_the_recipe(real_data):
    paper = source("loan", real_data / "loan" / "loans_2007_2011.csv.gz")
    data, whole = paper.load(), replace(paper, train_rows=None, test_rows=None).load()
    assert (len(data.train), len(data.test), len(data.classes)) == (10_000, 10_000, 7)
    raw = pd.read_csv(paper.path, low_memory=False).drop(columns="desc")
    complete = raw.loc[:, raw.isna().mean() <= 0.3].dropna()
    assert len(whole.train) + len(whole.test) == len(complete) == 38_442
    readers = {(f.column, getattr(f, "reader", "one-hot")) for f in data.encoding.features}
    assert {("issue_d", "month"), ("zip_code", "digits"), ("term", "one-hot")} <= readers
    assert not {"sub_grade", "desc", "emp_title"} & {column for column, _ in readers}
    spreads = data.test.features.std(axis=0, dtype=float)
    np.testing.assert_allclose(spreads[spreads > 0], 1, atol=1e-3)


@pytest.mark.slow
def test_a_long_loan_file_is_sampled_whatever_its_chunks(real_data, monkeypatch):
    rows = gzip.decompress((real_data / "loan" / "accepted_sample_2000.csv.gz").read_bytes())
    with gzip.open("loans.csv.gz", "wb", compresslevel=1) as file:
        file.write(rows + b"Total amount funded in policy code 1: 6417608175" + b"," * 150 + b"\n")
    few = replace(source("loan", "loans.csv.gz"), train_rows=100, test_rows=100)
    at_once = few.read()
    monkeypatch.setattr(loan, "_CHUNK", 300)
    assert len(at_once) == 800 and few.read().index.equals(at_once.index)
    assert at_once.index.to_numpy().mean() == pytest.approx(1000, abs=60)
    assert len(few.load().train) == 100


@pytest.mark.slow
def test_the_basket_loader_reads_location_and_checks_the_shape(real_data):
    path = real_data / "location" / "dataset_location.tgz"
    data = source("location", path).load()
    assert (len(data.train), data.width, len(data.classes)) == (4000, 446, 30)
    assert set(np.unique(data.train.features)) == {0, 1}
    source("location", path).read().to_csv("plain", header=False, index=False)
    with pytest.raises(UnavailableError, match="197324"):
        source("purchase", "plain").read()


@pytest.mark.slow
def test_synthetic_purchases_have_the_real_shape_and_are_marked():
    synthetic = source("purchase_synthetic")
    data = synthetic.load()
    assert (len(data.train), len(data.test), data.width, len(data.classes)) == (
        10_000,
        10_000,
        600,
        100,
    )
    assert synthetic.synthetic and not source("purchase").synthetic
