"""`dataset=huggingface`, on local folders. Nothing here reaches the hub."""

import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.config.parsing.study_file import read_study
from fl_dp.data.sources.huggingface import HuggingFace
from fl_dp.data.sources.mnist import Mnist
from fl_dp.errors import FlDpError, UnavailableError

datasets, Image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
QUICK = "dataset=huggingface", "dataset.path=folder", "device=cpu", "epsilon=100"


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def png(pixels):
    Image.fromarray(pixels).save(file := BytesIO(), "png")
    return {"bytes": file.getvalue(), "path": None}


def drawings(count, seed=0):
    """Synthetic colour images of 6 × 8, in which the class is the brightest channel."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=count)
    pixels = generator.integers(0, 100, (count, 6, 8, 3)) + 150 * np.eye(3)[labels][:, None, None]
    return pixels.astype(np.uint8), labels


def split_of(images, labels, names=("red", "green", "blue"), **others):
    rows = datasets.Dataset.from_dict({"img": images, "label": labels, **others})
    rows = rows.cast_column("label", datasets.ClassLabel(names=list(names)))
    return rows.cast_column("img", datasets.Image())


def save_drawings(**sizes):
    parts = {name: drawings(size, size) for name, size in sizes.items()}
    splits = {name: split_of(list(map(png, x)), y) for name, (x, y) in parts.items()}
    datasets.DatasetDict(splits).save_to_disk("folder")
    return parts


def source(**settings):
    return HuggingFace(**{"path": "folder", "target": "label"} | settings)


@pytest.mark.parametrize(("named", "held_out"), [("auto", "test"), ("validation", "validation")])
def test_images_come_with_their_own_split_and_class_names(named, held_out):
    parts = save_drawings(train=30, validation=12, test=15)
    data = source(test_split=named).load()
    for split, (pixels, labels) in ((data.train, parts["train"]), (data.test, parts[held_out])):
        expected = (pixels.transpose(0, 3, 1, 2) - 127.5) / 64
        np.testing.assert_allclose(split.features.reshape(-1, 3, 6, 8), expected, atol=1e-6)
        names = np.array(["red", "green", "blue"])[labels]
        assert [data.classes[label] for label in split.labels] == list(names)
    assert len(source(test_split=None).load().test) == 6


def test_a_folder_of_image_files_leaves_nothing_in_the_librarys_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for number in range(20):
        (folder := Path("folder", "train", ("dark", "light")[number % 2])).mkdir(0o777, True, True)
        pixels = np.full((4 + number, 5), 200 * (number % 2), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}.png")
    data = source().load()
    assert data.inputs == (1, 4, 5) and any("19 image(s) are converted" in n for n in data.notes)
    assert source(image_shape=(3, 2, 7)).load().inputs == (3, 2, 7)
    light = np.array(data.classes)[data.train.labels] == "light"
    np.testing.assert_allclose(data.train.features.mean(1) * 64 + 127.5, 200 * light, atol=1e-3)
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_writers_are_clients_and_classes_that_differ_in_case_stay_apart(small):
    pixels, labels = drawings(300)
    writers = [f"f{number % 6:04}_14" for number in range(300)]
    rows = split_of(list(map(png, pixels)), labels, ("A", "a", "NA"), writer_id=writers)
    rows.rename_column("label", "character").save_to_disk("folder")
    by_writer = "partition=column", "partition.column=writer_id", "dataset.target=character"
    run = fl_dp.run(*QUICK, *by_writer, "rounds=5").iloc[0]
    assert int(run["nodes"]) == 6 and run["accuracy"] > 0.95
    predicted = fl_dp.load_model(run).predict(pixels.transpose(0, 3, 1, 2))
    assert np.mean(predicted == np.array(["A (0)", "a (1)", "NA (2)"])[labels]) > 0.95


@pytest.mark.slow
def test_a_table_with_text_gives_what_the_same_files_give_as_a_table(notes):
    table = pd.read_csv("people.csv").dropna()
    Path("folder").mkdir()
    table[:400].to_parquet("folder/train.parquet", index=False)
    table[400:].to_parquet("folder/test.parquet", index=False)
    common = "dataset.target=hired", "dataset.text=[note]", "encoder.width=100", "rounds=5"
    files = "dataset.path=folder/train.parquet", "dataset.test_path=folder/test.parquet"
    ours = fl_dp.run(*QUICK, *common)
    as_table = fl_dp.run("dataset=table", *files, *QUICK[2:], *common)
    assert ours["roc_auc"].item() > 0.9
    assert ours["loss"].item() == pytest.approx(as_table["loss"].item(), rel=1e-5)


@pytest.mark.slow
def test_a_damaged_image_stops_a_study_and_is_a_blank_row_of_a_release(small):
    pixels, labels = drawings(200)
    images = [{"bytes": b"no image", "path": None}, None, *map(png, pixels[2:])]
    splits = {"train": split_of(images, labels), "test": split_of(images[100:], labels[100:])}
    datasets.DatasetDict(splits).save_to_disk("folder")
    with pytest.raises(FlDpError, match=r"2 image\(s\) cannot be read: that of row 0"):
        fl_dp.run(*QUICK)
    secret = *QUICK, "seed=null", "dataset.categories.label=[red,green,blue]", "rounds=1"
    with pytest.raises(FlDpError, match=r"dataset\.image_shape=null"):
        fl_dp.run(*secret)
    run = fl_dp.run(*secret, "dataset.image_shape=[3,6,8]").iloc[0]
    assert run["privacy.guarantee"] == "proved"
    assert (fl_dp.export(run, "out") / "model.pt2").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_split": "tset"}, "dataset.test_split.*'test'"),
        ({"train_split": "all"}, "dataset.train_split"),
        ({"image": "label"}, "dataset.image.*img"),
        ({"test_fraction": 0.5}, "its own split"),
        ({"features": "label"}, "the images are the only inputs"),
        ({"image_shape": (2, 8, 8)}, "1 or 3 channels"),
        ({"path": "./absent"}, "no such folder"),
        ({"path": None}, "name a dataset"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    save_drawings(train=9, test=6)
    with pytest.raises(FlDpError, match=message):
        source(**settings).load()


def test_a_test_split_without_labels_says_what_to_do():
    images = list(map(png, drawings(6)[0]))
    splits = {"train": split_of(images, [0, 1, 2] * 2), "test": split_of(images, [-1] * 6)}
    datasets.DatasetDict(splits).save_to_disk("folder")
    with pytest.raises(FlDpError, match=r"has no labels.*dataset\.test_split"):
        source().load()


def test_a_name_goes_to_the_library_and_its_failure_is_one_line(monkeypatch):
    calls = []

    def refusing(*arguments, **options):
        calls.append((*arguments, options))
        raise ConnectionError("no route\nand more")

    monkeypatch.setattr(datasets, "load_dataset", refusing)
    with pytest.raises(UnavailableError, match=r"^[^\n]*from the hub[^\n]*no route$"):
        source(path="owner/name", subset="small", revision="abc").load()
    assert calls == [("owner/name", "small", {"revision": "abc"})]
    Path("study.yaml").write_text("dataset: {name: huggingface, path: 'hf://datasets/owner/name'}")
    assert read_study("study.yaml")["dataset.path"] == ["hf://datasets/owner/name"]


def test_without_the_library_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UnavailableError, match=r"fl-dp\[huggingface\]"):
        source().load()


@pytest.mark.slow
def test_mnist_in_the_hubs_layout_has_mnists_own_pixels_and_trains_a_cnn(real_data, small):
    arrays = Mnist(path=str(real_data / "mnist"), target="labels").arrays()
    Path("folder/data").mkdir(parents=True)
    for name, rows in (("train", slice(3000)), ("test", slice(-500, None))):
        images = [png(image[0]) for image in arrays["inputs"][rows]]
        split = split_of(images, arrays["labels"][rows], "0123456789")
        split.to_parquet(f"folder/data/{name}-00000-of-00001.parquet")
    raw = source().read_all()
    np.testing.assert_array_equal(raw.inputs[raw.first_held_out :], arrays["inputs"][-500:])
    run = fl_dp.run(*QUICK, "model=cnn", "nodes=2", "rounds=5").iloc[0]
    assert run["accuracy"] > 0.7
    assert fl_dp.load_model(run).classes == tuple("0123456789")
