"""An image is read as it looks, and one that cannot be read is named."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.encoding import encoders
from fl_dp.data.encoding.encoder_settings import Encoder
from fl_dp.data.encoding.pictures import differs_from_version_1, picture
from fl_dp.errors import FlDpError
from tests.stored import artifact

Image = pytest.importorskip("PIL.Image")


def levels(file, version=2, pixel_range=None):
    return np.asarray(picture(file, version, pixel_range))[0, :, 0].tolist()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_and_white_both_show_on_a_transparent_background(mode):
    drawing = Image.fromarray(np.uint8([[[0, 0, 0, 255], [255, 255, 255, 255], [0, 0, 0, 0]]]))
    drawing.convert(mode).save("drawing.png")
    assert levels("drawing.png") == pytest.approx([0, 255, 128], abs=1)
    assert levels("drawing.png", version=1)[2] == 0 and differs_from_version_1("drawing.png")


def test_an_opaque_image_is_read_as_version_1_read_it():
    for mode in ("RGBA", "RGB", "L"):
        Image.new("RGB", (4, 4), "teal").convert(mode).save("opaque.png")
        assert not differs_from_version_1("opaque.png")


@pytest.mark.parametrize("file", ["scan.png", "scan.tif"])
def test_16_bit_images_share_one_scale(file):
    Image.fromarray(np.uint16([[0, 2570, 5140]])).save(file)
    assert levels(file) == [0, 10, 20]
    assert levels(file, pixel_range=(2000, 4550)) == [0, 57, 255]
    assert levels(file, version=1) == [0, 128, 255] and differs_from_version_1(file)


def test_values_beyond_any_usual_range_ask_for_one():
    Image.fromarray(np.float32([[-1000, 0, 1550]])).save("scan.tif")
    with pytest.raises(FlDpError, match=r"^scan\.tif has values from -1000 .*encoder\.pixel_range"):
        levels("scan.tif")
    assert levels("scan.tif", pixel_range=(-1000, 1550)) == [0, 100, 255]
    with pytest.raises(FlDpError, match=r"encoder\.pixel_range=\[9,9\]"):
        Encoder(pixel_range=(9, 9))


def truncated(file):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    Image.fromarray(noise).save(file)
    Path(file).write_bytes(Path(file).read_bytes()[:900])


FAULTS = {
    "truncated": truncated,
    "huge": lambda file: Image.new("1", (14_000, 14_000)).save(file),
    "empty": lambda file: Path(file).write_bytes(b""),
    "narrow": lambda file: Image.new("L", (1, 9000)).save(file),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_an_unreadable_image_is_named_and_changes_no_other_vector(tiny, fault):
    FAULTS[fault]("bad.png")
    Image.new("L", (1, 1), 200).save("good.png")
    encoder, reasons = Encoder(str(tiny / "pictures")).of_images(False), []
    with pytest.raises(FlDpError, match=r"^bad\.png "):
        encoders.encode(encoder, ["good.png", "bad.png"])
    vectors = encoders.encode(encoder, ["bad.png", "good.png"], reasons)
    np.testing.assert_array_equal(vectors, encoders.encode(encoder, ["", "good.png"]))
    assert len(reasons) == 1 and vectors[1].any()


@pytest.mark.slow
def test_a_release_reads_such_an_image_as_an_empty_cell_and_a_study_still_stops(
    tiny, pictures, capsys
):
    table = pd.DataFrame({"scan": [f"{n}.png" for n in range(160)], "ill": pictures[1]})
    for file, image in zip(table["scan"], pictures[0], strict=True):
        Image.fromarray(image.astype(np.uint16) * 16).save(file)
    truncated("7.png")
    table.to_csv("scans.csv", index=False)
    line = (
        *("dataset=table", "dataset.path=scans.csv", "dataset.target=ill", "dataset.images=scan"),
        *(f"encoder.name={tiny / 'pictures'}", "encoder.pixel_range=[0,4095]", "device=cpu"),
        *("dataset.categories.ill=[0,1]", "epsilon=100", "nodes=2", "rounds=3"),
    )
    run = fl_dp.run(*line, "seed=null")
    assert run["privacy.guarantee"].item() == "proved"
    printed = " ".join(capsys.readouterr().out.split())
    assert "scan: 1 image(s) count as empty cells; 7.png cannot be decoded" in printed
    stored = artifact(run["run_id"].item(), "model").parent.rglob("*")
    assert not any(b"7.png" in file.read_bytes() for file in stored if file.is_file())
    with pytest.raises(FlDpError, match=r"7\.png cannot be decoded"):
        fl_dp.run(*line)
