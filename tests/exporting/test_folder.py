import errno
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fl_dp.config.stored_model import module_of
from fl_dp.data.encoding.features import READERS, Encoding, Number
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import GROUP_RULE
from fl_dp.exporting.folder import model_files, require_free, write_folder
from fl_dp.exporting.program import exported_program
from tests.exporting.folders import (
    ARRAYS,
    BY_GROUP,
    FEATURES,
    ROWS,
    TABLE,
    TASK,
    dense,
    needs_r,
    predictor,
    score_in_r,
    written,
)

FILES = {"model.pt2": b"model" * 9000, "encoding.json": b"{}", "privacy.md": b"statement"}


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}


# Writing


@pytest.fixture(params=["new/nested", "empty", "link", "dangling", "."])
def out(request, monkeypatch):
    Path("empty").mkdir(0o750)
    Path("link").symlink_to("empty")
    Path("dangling").symlink_to("later")
    if request.param == ".":
        monkeypatch.chdir("empty")
    return Path(request.param)


def test_a_folder_is_written_once_and_keeps_its_permissions(out, tmp_path):
    before = set(tmp_path.rglob("*"))
    require_free(out)
    assert set(tmp_path.rglob("*")) == before
    write_folder(out, FILES)
    assert contents(out) == FILES and not list(tmp_path.rglob(".*"))
    assert (tmp_path / "link").is_symlink() and (tmp_path / "empty").stat().st_mode & 0o777 == 0o750
    with pytest.raises(FlDpError, match="not an empty folder"):
        write_folder(out, {"other": b""})


@pytest.mark.parametrize("name", ["file", "file/below", "loop", "x" * 300, "locked", "locked/new"])
def test_a_place_that_cannot_be_used_is_refused_beforehand(name):
    Path("file").touch()
    Path("loop").symlink_to("loop")
    Path("locked").mkdir(0o500)
    if "locked" in name and os.access("locked", os.W_OK):
        pytest.skip("this user may write anywhere")
    with pytest.raises(FlDpError, match="not an empty folder"):
        require_free(Path(name))


def test_a_read_only_disk_is_refused_beforehand(monkeypatch):
    def mkdir(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", mkdir)
    with pytest.raises(FlDpError, match=r"not an empty folder.*Read-only"):
        require_free(Path("out"))


def fail_at(patch, function, call, fail):
    real, calls = getattr(os, function), iter(range(1, 99))
    patch.setattr(os, function, lambda *given: fail() if next(calls) == call else real(*given))


@pytest.mark.parametrize("function", ["fsync", "rename"])
def test_a_full_disk_leaves_nothing(out, tmp_path, monkeypatch, function):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    fail_at(monkeypatch, function, 3 if function == "fsync" or out == Path() else 1, full)
    with pytest.raises(FlDpError, match="No space left"):
        write_folder(out, FILES)
    assert not [each for each in tmp_path.rglob("*") if each.is_file() or each.name[0] == "."]


def killed_at(function, call, out):
    if not (child := os.fork()):
        try:
            fail_at(pytest.MonkeyPatch(), function, call, lambda: signal.raise_signal(9))
            write_folder(out, FILES)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.parametrize(("function", "call"), [("fsync", 1), ("fsync", 3), ("rename", 1)])
def test_a_kill_leaves_nothing_in_the_way(out, function, call):
    assert killed_at(function, call, out) and not contents(out)
    write_folder(out, FILES)
    assert {file.name for file in out.iterdir()} == set(FILES)


def test_a_kill_among_the_renames_leaves_all_or_no_model(out):
    if killed_at("rename", 3, out):
        assert out == Path() and set(contents(out)) == {"privacy.md", "encoding.json"}
    else:
        assert contents(out) == FILES


# The program


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 2)

    def forward(self, x):
        return self.layer(x.view(x.shape[0], -1))


class Nested(Plain):
    def __init__(self):
        super().__init__()
        table = torch.tensor([1.0, 2.0, 3.0, 1234.5])
        self.cut = table[:3]
        self.register_buffer("unused", table.clone(), persistent=False)

    def forward(self, x):
        with torch.no_grad():
            telltale = x.abs() * self.cut
            with torch.autocast("cpu", enabled=False), torch.set_grad_enabled(True):
                telltale = telltale * 2
        with torch.fx.traceback.annotate({"where": __file__}):
            x = x - telltale
        torch._assert_async(x.isfinite().all(), f"telltale in {__file__}")
        x = torch.cond(self.layer.bias.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return super().forward(x)


class ByLength(Plain):
    def forward(self, x):
        with torch.no_grad():
            telltale = x.abs()
        return self.layer((x + telltale).view(len(x), -1))


class RowByRow(Plain):
    def forward(self, x):
        return torch.stack([self.layer(row.flatten()) for row in x])


class ManyAreSpecial(Plain):
    def forward(self, x):
        return super().forward(x) + (1 if x.shape[0] >= 100 else 0)


class NamedByPath(Plain):
    def __init__(self):
        super().__init__()
        self.add_module("/home/someone/layer", nn.Identity())

    def forward(self, x):
        return getattr(self, "/home/someone/layer")(super().forward(x))


@torch.library.custom_op("test_folder::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


class OwnOperator(Plain):
    def forward(self, x):
        return super().forward(doubled(x))


def custom(kind):
    stored, state = dense(ARRAYS)
    stored["model"] = {"target": f"{__name__}.{kind.__name__}", "arguments": {}}
    return stored, {name.replace("0", "layer"): array for name, array in state.items()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Nested, ByLength])
def test_a_program_takes_any_batch_and_holds_no_path_or_source(kind):
    content = exported_program(*custom(kind))
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        everything = content + b"".join(map(archive.read, archive.namelist()))
    for private in (b".py", b"telltale", b"test_folder", b"File ", np.float32(1234.5).tobytes()):
        assert private not in everything
    loaded, module = torch.export.load(io.BytesIO(content)).module(), module_of(*custom(kind))
    for rows in torch.randn(308, 2, 3).split([1, 7, 300]):
        torch.testing.assert_close(loaded(rows), module(rows))
    assert exported_program(*custom(kind)) == content


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (RowByRow, r"(?s)for 1 row.*loop over rows"),
        (ManyAreSpecial, "for 100 row"),
        (NamedByPath, "looks like a path"),
        (OwnOperator, "PyTorch alone cannot load"),
    ],
)
def test_a_program_that_would_fail_or_name_a_path_is_refused(kind, said):
    with pytest.raises(FlDpError, match=said):
        exported_program(*custom(kind))


@pytest.mark.slow
def test_a_second_process_writes_the_same_program_and_pytorch_stays_out_of_the_first():
    Path("model.pickle").write_bytes(pickle.dumps(dense(hidden=(3,))))
    first = """
import pickle, sys
from fl_dp.exporting.early_start import started_early
with started_early() as write:
    open("model.pt2", "wb").write(write(*pickle.load(open("model.pickle", "rb"))))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", first], check=True)
    assert Path("model.pt2").read_bytes() == exported_program(*dense(hidden=(3,)))


# The script


def assert_agrees(table, model, rows, probabilities=True):
    with warnings.catch_warnings(action="ignore"):
        predicted = model.predict(rows, seed=5)
        chances = model.predict_proba(rows) if probabilities else np.empty((len(table), 0))
    assert len(set(predicted)) > 1
    assert table["prediction"].tolist() == [name.replace("=", "'=") for name in predicted]
    np.testing.assert_allclose(table.filter(like="probability").to_numpy(float), chances, atol=1e-5)


@pytest.mark.parametrize(
    "kind",
    [
        {"hidden": (5,), "outputs": 3},
        {"encoding": Encoding(FEATURES, row_norm=4.0)},
        {"decision": {"threshold": 0.7}},
        {"hinge": True},
        {"hidden": (4, 3), "tanh": True},
        BY_GROUP,
    ],
)
def test_the_script_gives_what_load_model_gives(score, kind):
    assert {each.reader for each in FEATURES if isinstance(each, Number)} == set(READERS)
    written(*dense(**kind))
    table, said = score("rows.csv", "--seed", "5")
    assert_agrees(table, predictor(*dense(**kind)), ROWS, "hinge" not in kind)
    assert "'old', count as missing" in said and "'cook', are none of" in said and "'?'" not in said
    assert ("no group" in said) == ("groups" in kind)


def test_the_script_reads_files_as_people_save_them(score):
    written(*dense())
    expected = score("rows.csv")[0]
    turned = ROWS.iloc[:, ::-1].rename(columns=str.upper)
    for text, encoding, flags in [
        (turned.iloc[:, 2:].to_csv(index=False, sep=";", lineterminator="\r\n"), "utf-8-sig", []),
        (f"Patients, 2024\n\n{turned.to_csv(sep='|')}\n\n", "cp1252", ["--encoding=cp1252"]),
        (ROWS.to_csv(header=False, index=False), "utf-8", [f"--columns={','.join(ROWS)}"]),
    ]:
        Path("saved.csv").write_bytes(text.encode(encoding))
        pd.testing.assert_frame_equal(score("saved.csv", *flags)[0], expected)
    ROWS.to_csv("rows.csv.gz")
    ROWS.to_csv("rows.zip")
    ROWS.to_parquet("rows.parquet")
    for name in ("rows.csv.gz", "rows.zip", "rows.parquet"):
        pd.testing.assert_frame_equal(score(name)[0], expected)

    whole = ROWS.to_csv(index=False)
    Path("gap.csv").write_text(whole.replace("\n", "\n,,,\n", 1) + ",,,\n", "utf-8")
    table, said = score("gap.csv")
    assert table.equals(expected) and "1 empty row(s) among the others" in said
    for content, said in [
        (ROWS.drop(columns=["job", "seen"]).to_csv().encode(), r"lack .*'seen', 'job'\.$"),
        (whole.encode("cp1252"), "--encoding=cp1252"),
        (f"{whole}{'1,' * 12}".encode(), "line 232"),
        (f'{whole}"1,2\n3,4\n'.encode(), "EOF inside string"),
        (whole.splitlines()[0].encode(), "no rows"),
        (b"", "empty"),
    ]:
        Path("bad.csv").write_bytes(content)
        with pytest.raises(SystemExit, match=f"^[^\n]*{said}"):
            score("bad.csv")


@pytest.mark.parametrize("script", ["score.py", pytest.param("score.R", marks=needs_r)])
def test_a_file_is_read_in_the_notation_that_it_shows_or_is_said_to_have(score, script):
    written(*dense())
    run = score if script == "score.py" else score_in_r

    def scored(age, income, seen, *flags):
        rows = ROWS[:4].assign(Age=age, price="7", income=income, seen=seen)
        rows.to_csv("new.csv", index=False, sep=";")
        return run("new.csv", *flags)[0]

    assert scored("41,5", "3,125", "02/13/2021").equals(scored("41.5", "3.125", "13/02/2021"))
    told = scored("41", "3,125", "02/01/2021", "--decimal=comma", "--date-order=mdy")
    assert told.equals(scored("41", "3.125", "01/02/2021"))
    assert scored("41", "3,125", "02/01/2021").equals(scored("41", "3125", "2021-01-02"))


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: dense(ARRAYS), lambda: custom(Plain)])
def test_the_script_takes_arrays(score, build):
    (stored, state), rows = build(), np.random.default_rng(0).integers(0, 9, (50, 2, 3), np.uint8)
    stored["groups"] = {"columns": ["groups"], "names": ["0"]}
    stored["decision"] = dict(
        zip([f"{p}/0" for p in GROUP_RULE], (-1, 0, 1, 0.3, 0.6), strict=True)
    )
    write_folder(Path("out"), model_files(stored, state))
    np.savez("rows.npz", **(given := {"inputs": rows, "groups": np.arange(50) % 2}))
    assert_agrees(score("rows.npz", "--seed=5")[0], predictor(stored, state), given)
    for array, said in [(rows, "lack .*'groups'"), (rows[:, 0], "2, 3"), (rows * np.nan, "NaN")]:
        np.save("bad.npy", array)
        with pytest.raises(SystemExit, match=said):
            score("bad.npy")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Of 230 row")
def test_a_task_gives_raw_outputs_in_a_process_with_only_numpy_and_pandas():
    stored, state = dense(hidden=(4,), outputs=1, **TASK)
    write_folder(Path("out"), files := model_files(stored, state))
    ROWS.to_csv("rows.csv", index=False)
    for absent in ("fl_dp", "pyarrow", "scipy", "sklearn", "torch", "yaml"):
        Path(f"{absent}.py").write_text("raise ImportError")
    command, env = [sys.executable, "out/score.py", "rows.csv"], os.environ | {"PYTHONPATH": "."}
    table = pd.read_csv(io.BytesIO(subprocess.check_output(command, env=env)))
    assert list(table) == ["output 1", "warning"] and contents("out") == files
    np.testing.assert_allclose(table["output 1"], predictor(stored, state).predict(ROWS), atol=1e-5)
    assert json.loads(files["encoding.json"])["classes"] is None


@pytest.mark.slow
def test_the_files_name_the_outcome_and_depend_on_the_model_alone():
    files, older = model_files(*dense(target="hired")), model_files(*dense(hidden=(3,)))
    about = json.loads(files["encoding.json"])
    assert (about["target"], about["positive"]) == ("hired", "=yes()")
    assert torch.__version__.startswith(about["pytorch"])
    assert json.loads(older["encoding.json"])["target"] is None
    assert files == model_files(*dense(target="hired", privacy={"epsilon": 3}))
    assert set(files) - set(older) == {"coefficients.csv", "score.R"}
    assert {name for name in files if b"yes()" in files[name]} == {
        "encoding.json",
        "coefficients.csv",
        "README.md",
        "score.R",
    }
    assert b'\n    outcome: "hired"\n    classes: [' in files["README.md"]  # as a block of code
    assert all(f"`{name}`".encode() in files["README.md"] for name in files if name != "README.md")


# The coefficients

# Raw cells, and what a reader of the table takes each of their terms to be multiplied by.
BY_HAND = {
    "Age": [("33", {"per unit": 33}), ("99", {"per unit": 99}), ("", {})],
    "price": [("1.234,5", {"per unit": 1234.5}), ("?", {}), ("7", {"per unit": 7})],
    "income": [("", {}), ("999", {"per unit of log": np.log(1000)}), ("x", {})],
    "tenure": [("3 years", {"per unit of digits": 3}), ("", {}), ("<1", {"per unit of digits": 0})],
    "seen": [("2020-07-01", {"per year": 2020.5, "per month": 7}), ("", {}), ("", {})],
    "=site": [("=1+1", "'=1+1"), ("", "missing"), ("east", "other")],
    "job": [("Nurse", "nurse"), ("", "other"), ("7", "7")],
}


def from_the_table(table, row, titles):
    """A row's sums, by the table's notes."""
    terms, squares = [], 0.0
    for column, meaning in row.items():
        own = table[table["column"] == column.replace("=", "'=")]
        for _, term in own.iterrows():
            if isinstance(meaning, dict) and term["term"] in meaning:
                held = np.fmin(np.fmax(meaning[term["term"]], term["held_from"]), term["held_to"])
                terms.append(term[titles] * held)
                squares += ((held - term.get("centre", 0)) / term.get("scale", 1)) ** 2
            elif (meaning or "missing") in (term["term"], term["value"]):
                terms.append(term[titles])
                squares += term.get("square", 0)
    total, second = sum(terms), table.iloc[1]
    if second["term"] == "row_norm":
        total = (total + second[titles]) * min(1, float(second["value"]) / squares**0.5)
    return (table.iloc[0][titles] + total).to_numpy(float)


@pytest.mark.filterwarnings("ignore:Of 3 row")
@pytest.mark.parametrize("outputs", [2, 3])
@pytest.mark.parametrize("encoding", [TABLE, Encoding(FEATURES, row_norm=2.0), ARRAYS])
def test_the_coefficients_alone_give_the_log_odds(encoding, outputs):
    stored, state = dense(encoding, outputs=outputs)
    written(stored, state)
    table = pd.read_csv("out/coefficients.csv")
    rows = pd.DataFrame({name: [cell for cell, _ in each] for name, each in BY_HAND.items()})
    meanings = [{name: each[row][1] for name, each in BY_HAND.items()} for row in range(3)]
    if encoding.block:
        rows = np.arange(18.0).reshape(3, 2, 3) / 2
        meanings = [{str(list(i)): {"per unit": x} for i, x in np.ndenumerate(r)} for r in rows]
    titles = (
        ["log-odds of =yes()"] if outputs == 2 else [f"score of {c}" for c in stored["classes"]]
    )
    sums = np.array([from_the_table(table, row, titles) for row in meanings])
    expected = np.diff(np.log(predictor(stored, state).predict_proba(rows)))
    np.testing.assert_allclose(sums if outputs == 2 else np.diff(sums), expected, atol=1e-4)
