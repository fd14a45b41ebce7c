"""The datasets that come with clients of their own, and the Dutch census and MNIST."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.data.encoding.sparse import SparseRows
from fl_dp.data.partitions import Column, Dirichlet, Iid
from fl_dp.errors import FlDpError, UnavailableError

COMPOSER = Composer.standalone()
CODES = "AGEP", "COW", "SCHL", "MAR", "OCCP", "POBP", "RELP", "WKHP", "SEX", "RAC1P"


def setup_of(name, path=None, **more):
    named = {key.replace("__", "."): value for key, value in more.items()}
    return build(COMPOSER, {"dataset": name, "dataset.path": path and str(path)} | named)


def loaded(*arguments, **more):
    setup = setup_of(*arguments, **more)
    return setup.source.load(setup.schema)


@pytest.mark.parametrize(
    ("given", "partition"),
    [
        ({}, Column("state")),
        ({"partition": "column"}, Column("state")),
        ({"partition": "column", "partition__column": "sex"}, Column("sex")),
        ({"partition": "dirichlet"}, Dirichlet(1)),
        ({"partition": "iid"}, Iid()),
        ({"nodes": 1}, Iid()),
    ],
)
def test_a_datasets_own_clients_are_used_unless_others_are_asked_for(given, partition):
    setup = setup_of("acs_income", **given)
    assert setup.job.partition == partition and not setup.retargeted


@pytest.mark.parametrize("asks", ["defaults: [override /partition: iid]", "nodes: 10"])
def test_a_preset_can_ask_for_other_clients_too(asks):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text(f"# @package _global_\n{asks}\n")
    setup = build(Composer.standalone("own"), {"experiment": "mine", "dataset": "heart"})
    assert (setup.job.partition, setup.params["partition"]) == (Iid(), "iid")


def survey(rows=400):
    """Synthetic rows in the Bureau's columns, of which four fail one filter each."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame({code: generator.integers(1, 6, rows) for code in CODES})
    table = table.assign(AGEP=17 + table["AGEP"], SEX=1 + table["SEX"] % 2, PWGTP=1, RT="P")
    table = table.assign(ST=np.repeat([6, 56], rows // 2), PINCP=np.resize([50_000, 50_001], rows))
    for row, (code, value) in enumerate(
        {"AGEP": 16, "PINCP": 100, "WKHP": None, "PWGTP": 0}.items()
    ):
        table[code] = table[code].where(table.index != row, value)
    return table


def test_acs_is_the_same_from_the_bureaus_files_their_archives_and_the_whole_table():
    table, folder = survey(), Path("data/2018/1-Year")
    folder.mkdir(parents=True), Path("zips").mkdir()
    for code, own in table.groupby("ST"):
        own.to_csv(file := folder / f"psam_p{code:02}.csv", index=False)
        with zipfile.ZipFile(f"zips/csv_p{code:02}.zip", "w") as archive:
            archive.write(file, file.name), archive.writestr("README.pdf", "no table")
    task = table[4:][[*CODES, "ST", "PINCP"]].astype(float)
    header = "% a remark\n@RELATION acs\n" + "".join(f"@ATTRIBUTE {c} REAL\n" for c in task)
    Path("whole.arff").write_text(f"{header}\n@DATA\n{task.to_csv(index=False, header=False)}")
    frames = [setup_of("acs_income", path).source.read() for path in ("data", "zips", "whole.arff")]
    assert all(frame.equals(frames[0]) for frame in frames)
    assert frames[0]["state"].value_counts().to_dict() == {"WY": 200, "CA": 196}
    assert frames[0]["income"].tolist() == ["<=50K", ">50K"] * 198
    data = loaded("acs_income", "data")
    widths = {feature.column: feature.width for feature in data.encoding.features}
    assert (widths["occupation"], widths["age"], "state" in widths) == (6, 1, False)

    Path("data/2017").mkdir(), table.to_csv("data/2017/psam_p06.csv")
    table.drop(columns="RELP").to_csv("later.csv")
    for path, cause in (("data", "several surveys"), ("later.csv", "lacks.*RELP")):
        with pytest.raises(UnavailableError, match=cause):
            loaded("acs_income", path)


@pytest.mark.slow
def test_acs_has_a_million_rows_in_little_memory(real_data):
    data = loaded("acs_income", real_data / "acs_income")
    features = data.train.features
    assert isinstance(features, SparseRows) and features.values.shape[1] == 10 < 700 < data.width
    states = pd.concat([data.cells, data.held_out_cells])["state"].value_counts()
    assert (states.sum(), len(states), states["WY"], states["PA"]) == (1_121_894, 46, 3064, 68_308)
    assert data.test.labels.mean() == pytest.approx(0.363, abs=5e-4)
    assert len(data.groups) == 7 and data.groups[data.privileged] == "White"


def test_heart_has_flambys_rows_and_its_scaling_is_never_called_proved(real_data):
    usual, theirs = (
        loaded("heart", real_data / "heart", dataset__scaling=s) for s in ("held_out", "flamby")
    )
    sizes = [
        cells["hospital"].value_counts(sort=False).tolist()
        for cells in (usual.cells, usual.held_out_cells)
    ]
    assert sizes == [[199, 172, 30, 85], [104, 89, 16, 45]] and usual.width == theirs.width == 13
    positives = pd.concat([usual.cells, usual.held_out_cells]).groupby("hospital", sort=False)
    assert positives["disease"].sum().tolist() == [139, 98, 45, 101]
    assert usual.cells.index.equals(theirs.cells.index)
    for _, own in pd.DataFrame(theirs.train.features).groupby(theirs.cells["hospital"].to_numpy()):
        np.testing.assert_allclose(own.mean(), 0, atol=1e-5)
        assert set(own.std().round(4)) <= {0, 1}
    guarantees = [
        setup_of("heart", dataset__scaling=s).assembly.guarantee for s in ("held_out", "flamby")
    ]
    assert guarantees == ["proved", "nominal"]


@pytest.mark.parametrize("name", ["heart", "mnist"])
def test_a_published_split_takes_no_fraction(name):
    with pytest.raises(FlDpError, match="its own split"):
        setup_of(name, dataset__test_fraction=0.5)


def test_every_feature_of_the_dutch_census_is_a_category(real_data):
    data = loaded("dutch", real_data / "dutch")
    high = data.train.labels.sum() + data.test.labels.sum()
    assert (len(data.train) + len(data.test), high, data.groups) == (
        60_420,
        28_763,
        ("female", "male"),
    )
    assert (data.train.features.sum(axis=1) == 11).all() and data.width == 61 + 11


@pytest.mark.slow
def test_mnist_keeps_its_own_test_images(real_data):
    data = loaded("mnist", real_data / "mnist")
    assert (len(data.train), len(data.test), data.inputs) == (60_000, 10_000, (1, 28, 28))
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    pixels = data.train.features
    assert (pixels.mean(), pixels.std()) == pytest.approx((0, 1), abs=0.01)
