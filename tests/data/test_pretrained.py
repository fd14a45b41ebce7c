"""Pretrained encoders use only what their checkpoints hold, and say what they leave unread."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.encoding import encoders, pretrained
from fl_dp.data.encoding.embedding import Embedding, probe_of
from fl_dp.data.encoding.encoder_settings import Encoder, Pretrained
from fl_dp.errors import FlDpError
from tests.stored import artifact

transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.slow

GREY = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)


@pytest.fixture
def models(tiny):
    """A copy of the tiny checkpoints, which a test may change."""
    return shutil.copytree(tiny, Path("models").resolve())


def as_in_a_new_process():
    pretrained.text_model.cache_clear()
    pretrained.image_model.cache_clear()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def without(folder, part):
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if part not in name}
    assert len(kept) < len(weights)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def of_images(folder):
    return Encoder(str(folder)).of_images(False)


def inputs_of(encoder, items):
    return Embedding("cells", encoder, (0.0,) * 32, 1.0).inputs(items)


def test_without_a_pooler_an_image_gets_the_mean_of_the_last_layer(models):
    pixels = torch.tensor(GREY / 127.5 - 1, dtype=torch.float32).expand(1, 3, 16, 16)
    with torch.no_grad():
        out = transformers.ViTModel.from_pretrained(models / "pictures")(pixels)
    pooled, mean = out.pooler_output[0], out.last_hidden_state[0].mean(0)
    whole = of_images(models / "pictures")
    np.testing.assert_allclose(inputs_of(whole, [GREY])[0], pooled / pooled.norm(), atol=1e-5)
    assert not encoders.differs_from_version_1(whole, [GREY])

    without(models / "pictures", "pooler")
    encoder = of_images(models / "pictures")
    np.testing.assert_allclose(inputs_of(encoder, [GREY])[0], mean / mean.norm(), atol=1e-5)
    assert encoders.differs_from_version_1(encoder, [GREY])
    del encoder["version"]
    with pytest.raises(FlDpError, match="trained on random weights"):
        inputs_of(encoder, [GREY])


def test_a_missing_weight_is_refused_only_if_a_vector_depends_on_it(models):
    words, pictures = models / "words", models / "pictures"
    whole = inputs_of(Pretrained(str(words)).of_text(), ["lovely ward"])
    without(words, "pooler")
    np.testing.assert_array_equal(
        inputs_of(Pretrained(str(words)).of_text(), ["lovely ward"]), whole
    )
    without(words, "word_embeddings")
    with pytest.raises(FlDpError, match=r"lacks 3 .* such as embeddings\.word_embeddings"):
        inputs_of(Pretrained(str(words)).of_text(), ["lovely ward"])
    without(pictures, "cls_token")
    with pytest.raises(FlDpError, match=r"lacks 1 .* such as embeddings\.cls_token"):
        inputs_of(of_images(pictures), [GREY])


def test_an_encoder_that_masks_at_random_is_refused(models):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTMAEConfig(image_size=16, patch_size=2, intermediate_size=8, **sizes)
    torch.manual_seed(0)
    transformers.ViTMAEModel(config).save_pretrained(models / "pictures")
    with pytest.raises(FlDpError, match="random"):
        probe_of(of_images(models / "pictures"))


def test_a_changed_encoder_is_noticed_by_loading_and_by_the_cache(notes, models, monkeypatch):
    line = *notes, "dataset.text=note", f"encoder.name={models / 'words'}", "rounds=1"
    run = fl_dp.run(*line)
    as_in_a_new_process()
    fl_dp.load_model(run)

    def centre(of):
        stored = json.loads(artifact(of["run_id"].item(), "model/model.json").read_bytes())
        return np.array(stored["encoding"]["embeddings"][0]["centre"])

    honest = pretrained.TextModel.vectors  # as if a library came to read the same files otherwise
    monkeypatch.setattr(pretrained.TextModel, "vectors", lambda *given: -honest(*given))
    with pytest.raises(FlDpError, match=r"^note .* has changed since"):
        fl_dp.load_model(run)
    np.testing.assert_allclose(centre(fl_dp.run(*line, "rerun=true")), -centre(run), atol=1e-6)


def test_e5_gets_its_prefix_and_a_model_stored_without_one_gets_none(models):
    assert Pretrained().of_text()["prefix"] == "query: "
    e5 = str(shutil.copytree(models / "words", "multilingual-e5-base"))
    plain = Pretrained(str(models / "words")).of_text()
    expected = inputs_of(plain, ["query: lovely", "lovely", "the ward lovely"])
    assert not np.allclose(expected[0], expected[1], atol=1e-3)
    earlier = {k: v for k, v in Pretrained(e5).of_text().items() if k not in ("prefix", "version")}
    chosen = Pretrained(e5, prefix="the ward ").of_text()
    for encoder, vector in zip((Pretrained(e5).of_text(), earlier, chosen), expected, strict=True):
        np.testing.assert_allclose(
            inputs_of(encoder, ["lovely", ""]), [vector, 0 * vector], atol=1e-5
        )
    assert encoders.differs_from_version_1(Pretrained(e5).of_text(), ["lovely"])
    assert not encoders.differs_from_version_1(plain, ["lovely"])


def test_texts_that_are_cut_are_counted(notes, models, capsys):
    table = pd.read_csv("people.csv")
    table.loc[10:12, "note"] = [" ".join(["ward"] * words) for words in (510, 511, 900)]
    table.to_csv("people.csv", index=False)
    fl_dp.run(*notes, "dataset.text=note", f"encoder.name={models / 'words'}", "rounds=1")
    printed = " ".join(capsys.readouterr().out.split())
    assert "note: 2 text(s) are read only up to the encoder's 512 tokens" in printed


def test_images_are_said_to_be_cropped_only_where_they_are(models):
    Image.new("L", (16, 40)).save("tall.png")
    images, folder = ["tall.png", "", GREY, np.zeros((3, 16, 50))], models / "pictures"
    assert not encoders.about_cuts(of_images(folder), images)
    edit(
        folder / "preprocessor_config.json",
        image_processor_type="BitImageProcessor",
        size={"shortest_edge": 16},
        crop_size={"height": 16, "width": 16},
    )
    assert encoders.about_cuts(of_images(folder), images).startswith("2 wide or tall image(s)")
    assert not encoders.about_cuts(of_images(folder) | {"size": 16}, images)


@pytest.mark.parametrize("name", ["words", "pictures"])
def test_a_checkpoints_own_code_is_never_run_even_for_a_user_who_would_agree(
    models, name, monkeypatch
):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("the user was asked"))
    (models / name / "own.py").write_text("open('ran', 'w').close()")
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    edit(models / name / "config.json", model_type="own", auto_map=code)
    settings = Pretrained(str(models / name))
    encoder = settings.of_text() if name == "words" else settings.of_images(False)
    with pytest.raises(FlDpError, match="never run"):
        inputs_of(encoder, ["ward"])
    assert not Path("ran").exists()


def test_a_missing_timm_is_named_with_the_way_to_install_it(models):
    if transformers.utils.is_timm_available():
        pytest.skip("timm is installed")
    config = {"model_type": "timm_wrapper", "architecture": "resnet18", "num_classes": 2}
    (models / "pictures" / "config.json").write_text(json.dumps(config))
    with pytest.raises(FlDpError, match=r"^[^\n]*pip install timm[^\n]*$"):
        inputs_of(of_images(models / "pictures"), [GREY])
