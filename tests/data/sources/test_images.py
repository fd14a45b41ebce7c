"""A folder of images gives its classes, and its own split if it has one."""

from pathlib import Path

import pytest

from fl_dp.data.encoding.schema import Schema
from fl_dp.data.sources.images import Images
from fl_dp.errors import FlDpError

SCHEMA = Schema(images="image")


def photos(*folders, ending=".png", **settings):
    """Make ten empty files in each folder, since loading a table opens no image."""
    for folder in folders:
        Path("photos", folder).mkdir(parents=True, exist_ok=True)
        for number in range(10):
            Path("photos", folder, f"{number}{ending}").touch()
    return Images(path="photos", target="class", **settings)


def with_classes(*sides):
    return [f"{side}/{name}" for side in sides for name in ("cat", "dog")]


def tops(cells):
    return {path.split("/")[0] for path in cells["image"]}


@pytest.mark.parametrize(
    ("training", "held_out"),
    [(["train"], "test"), (["Training", "val"], "Testing"), (["seg_train"], "seg_valid")],
)
def test_folders_of_a_split_are_the_split_and_no_classes(training, held_out):
    data = photos(*with_classes(*training, held_out), "unlabelled").load(SCHEMA)
    assert data.classes == ("cat", "dog")
    assert tops(data.cells) == set(training) and tops(data.held_out_cells) == {held_out}
    assert (len(data.train), len(data.test)) == (20 * len(training), 20)
    assert any("passed over 10 image(s), such as unlabelled/0.png" in note for note in data.notes)


def test_a_test_folder_without_classes_is_passed_over():
    data = photos(*with_classes("train"), "test").load(SCHEMA)
    assert data.classes == ("cat", "dog") and tops(data.held_out_cells) == {"train"}


def test_a_class_may_be_called_train():
    assert set(photos("train/steam", "car", "plane").load(SCHEMA).classes) == {
        "train",
        "car",
        "plane",
    }


def test_a_split_without_classes_is_refused():
    with pytest.raises(FlDpError, match="a folder of images for each class"):
        photos("train", "test").load(SCHEMA)


def test_settings_that_would_undo_the_split_are_refused():
    folders = with_classes("train", "test")
    with pytest.raises(FlDpError, match=r"dataset\.test_fraction.*own split"):
        photos(*folders, test_fraction=0.5).load(SCHEMA)
    with pytest.raises(FlDpError, match=r"dataset\.folds.*own split"):
        photos(*folders).load(Schema(images="image", folds=2))


def test_jfif_is_read_and_files_that_are_not_read_are_counted():
    photos("cat", ending=".JFIF")
    photos("cat", ending=".heic")
    data = photos("dog").load(SCHEMA)
    assert len(data.train) + len(data.test) == 20
    assert any(note.endswith("of images: 10 .heic") for note in data.notes)
