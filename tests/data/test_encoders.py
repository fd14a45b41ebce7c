import stat
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.encoding import encoders
from fl_dp.data.encoding.pretrained import TextModel, text_model
from fl_dp.errors import FlDpError
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.streams import Streams
from tests.exporting.folders import score_here


def scored(folder, *arguments):
    blocked = (
        "import sys, runpy; sys.modules['fl_dp'] = None; sys.path.insert(0, sys.argv.pop(1)); "
    )
    command = [
        sys.executable,
        "-c",
        blocked + "runpy.run_path(sys.path[0] + '/score.py', run_name='__main__')",
    ]
    done = subprocess.run([*command, folder, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    return pd.read_csv(BytesIO(done.stdout)).filter(like="probability").iloc[:, -1]


def test_a_texts_vector_depends_on_it_alone():
    hashing = {"kind": "hashed", "width": 64, "version": 2}
    together = np.asarray(encoders.encode(hashing, ["A fine day", "", "a FINE day!", "rain"]))
    np.testing.assert_array_equal(together[3:], encoders.encode(hashing, ["rain"]))
    np.testing.assert_array_equal(together[0], together[2])
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), [1, 0, 1, 1], atol=1e-6)


@pytest.mark.parametrize(("neighbours", "most"), [("add_remove", 1), ("replace", 2)])
def test_a_private_centre_has_the_noise_of_its_share(neighbours, most):
    vectors = np.eye(500)[np.zeros(20_000, int)]
    schema = PrivateSchema(1.0, 1e-5, neighbours, Streams(0), for_means=0.5)
    noise = schema.means({"a": vectors, "b": vectors})[0][1:].std() * len(vectors)
    assert noise == pytest.approx(schema.entry.noise_multiplier * most * 1.044 / 0.5, rel=0.1)


def test_the_rest_of_a_private_schema_leaves_that_share(monkeypatch):
    from fl_dp.data.encoding.fitting import Declarations
    from fl_dp.gate.private_sum import PrivateSum

    honest, precision = PrivateSum.release, []

    def counted(self, total, sensitivity, share=1.0, stream="", **more):
        precision.append(self.std(sensitivity, share) ** -2)
        return honest(self, total, sensitivity, share, stream, **more)

    monkeypatch.setattr(PrivateSum, "release", counted)
    schema, rows = (
        PrivateSchema(1.0, 1e-5, "add_remove", Streams(0), 0.5),
        pd.DataFrame({"x": range(5000)}),
    )
    schema(rows, rows[[]], Declarations({}, {}, {}), "")
    assert sum(precision) == pytest.approx(0.5 / schema.entry.noise_multiplier**2)


def test_a_table_of_text_alone_is_not_said_to_have_no_features(notes, capsys):
    fl_dp.run(*notes, "dataset.text=[note]", "dataset.drop=[age]", "encoder.width=100")
    out = capsys.readouterr().out
    assert "note gives 100 features" in out and "0 columns" not in out


@pytest.mark.slow
def test_two_releases_with_other_encoders_share_no_noise_in_their_centres(notes, monkeypatch):
    from fl_dp.gate.private_sum import PrivateSum

    honest, noises = PrivateSum.release, []

    def recorded(self, total, sensitivity, share=1.0, stream="", **more):
        noisy = honest(self, total, sensitivity, share, stream, **more)
        if stream.startswith("mean"):
            noises.append((noisy - total)[:100])
        return noisy

    monkeypatch.setattr(PrivateSum, "release", recorded)
    declared = "dataset.bounds.age=[20,80]", "dataset.categories.hired=[0,1]", "seed=null"
    for width in (100, 200):
        fl_dp.run(*notes, *declared, "dataset.text=[note]", f"encoder.width={width}", "rounds=1")
    assert abs(np.corrcoef(noises[0], noises[-1])[0, 1]) < 0.5


@pytest.mark.slow
def test_free_text_says_how_to_use_it_and_then_runs_to_a_release(notes, capsys, tmp_path):
    assert fl_dp.run(*notes)["roc_auc"].item() < 0.65
    assert "left out note: free text; name it in dataset.text" in capsys.readouterr().out
    declared = "dataset.bounds.age=[20,80]", "dataset.categories.hired=[0,1]"
    run = fl_dp.run(*notes, *declared, "dataset.text=[note]", "encoder.width=100", "seed=null")
    assert run["roc_auc"].item() > 0.95 and run["privacy.guarantee"].item() == "proved"
    assert (run["encoder"].item(), run["model"].item()) == ("hashed", "additive")
    out = fl_dp.export(run, tmp_path / "out")
    expected = fl_dp.load_model(run).predict_proba(pd.read_csv("people.csv"))[:, 1]
    np.testing.assert_allclose(scored(out, "people.csv"), expected, atol=1e-5)
    assert "taken to be public" in (out / "privacy.md").read_text().split("The encoder")[1]


@pytest.mark.slow
def test_a_pretrained_encoder_reads_each_text_once_and_keeps_it_private(notes, tiny, monkeypatch):
    honest, read = TextModel.vectors, []

    def recorded(self, texts, prefix):
        read.extend(text for text in texts if text.endswith(("awful", "lovely")))
        return honest(self, texts, prefix)

    monkeypatch.setattr(TextModel, "vectors", recorded)
    line = *notes, "dataset.text=note", f"encoder.name={tiny / 'words'}"
    runs = fl_dp.sweep(*line, "epsilon=10,100", "dataset.split_seed=0,1", n_jobs=1)
    assert runs["roc_auc"].min() > 0.8 and set(runs["encoder"]) == {"pretrained"}
    fl_dp.run(*line, "tracking.experiment=other")
    assert len(read) == pd.read_csv("people.csv")["note"].nunique()
    kept = [Path("multirun/embeddings"), *Path("multirun/embeddings").rglob("*")]
    assert len(kept) > 2 and not any(stat.S_IMODE(each.stat().st_mode) & 0o077 for each in kept)


@pytest.mark.slow
def test_images_in_a_folder_a_column_or_an_array_give_the_same(notes, tiny, pictures, tmp_path):
    from PIL import Image

    files = [Path("photos", str(label), f"{n:03}.png") for n, label in enumerate(pictures[1])]
    for file, image in zip(files, pictures[0], strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    Path("photos/0/._000.png").write_text("what a Mac leaves")
    table = pd.DataFrame({"image": list(map(str, files)), "class": pictures[1]})
    table.to_csv("list.csv", index=False)
    np.savez("arrays.npz", inputs=pictures[0], labels=pictures[1])
    common = f"encoder.name={tiny / 'pictures'}", "epsilon=100", "nodes=2", "device=cpu"
    by_folder = fl_dp.run(*common, "dataset=images", "dataset.path=photos")
    by_array = fl_dp.run(*common, "dataset=arrays", "dataset.path=arrays.npz")
    column = (
        *common,
        "dataset=table",
        "dataset.path=list.csv",
        "dataset.target=class",
        "dataset.images=image",
    )
    by_column = fl_dp.run(*column)
    assert min(run["roc_auc"].item() for run in (by_folder, by_array, by_column)) > 0.99
    expected = fl_dp.load_model(by_array).predict_proba(pictures[0])[:, 1]
    np.testing.assert_allclose(
        fl_dp.load_model(by_column).predict_proba(table)[:, 1], expected, atol=1e-4
    )
    out = fl_dp.export(by_column, tmp_path / "out", force=True)
    assert not any(str(tiny).encode() in file.read_bytes() for file in out.iterdir())
    by_script, _ = score_here(out, "list.csv", "--encoders", tiny)
    np.testing.assert_allclose(
        by_script.filter(like="probability").iloc[:, -1], expected, atol=1e-4
    )
    Image.fromarray(pictures[0][1]).save(files[0])
    assert fl_dp.run(*column)["run_id"].item() != by_column["run_id"].item()
    files[0].write_text("no image")
    with pytest.raises(FlDpError, match=r"000\.png"):
        fl_dp.run(*column)
    files[0].unlink()
    with pytest.raises(FlDpError, match=r"1 image.* missing"):
        fl_dp.run(*column)


def test_without_its_libraries_an_encoder_names_the_extra(notes, monkeypatch):
    text_model.cache_clear()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(FlDpError, match=r"^[^\n]*fl-dp\[encoders\][^\n]*$"):
        fl_dp.run(*notes, "dataset.text=note", "encoder=pretrained")
