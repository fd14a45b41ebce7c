"""A damaged cache is rebuilt: it stops nothing, and it changes no answer."""

import importlib.util
from pathlib import Path

import pytest

from fl_dp.cache import remembered
from fl_dp.engines import verdicts
from fl_dp.tracking import sqlite


def changed_in_the_middle(content):
    at = len(content) // 2
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGES = {
    "emptied": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "one bit": changed_in_the_middle,
}


def only_file(folder):
    (file,) = (each for each in folder.rglob("*") if each.is_file())
    return file


def test_a_remembered_value_with_any_byte_changed_or_cut_off_is_worked_out_again(empty_cache):
    remembered("epsilon", lambda: [1.25, 3.5])
    whole = (file := only_file(empty_cache)).read_bytes()
    for at, byte in enumerate(whole):
        for damaged in whole[:at], whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :]:
            file.write_bytes(damaged)
            assert remembered("epsilon", lambda: [1.25, 3.5]) == [1.25, 3.5]
    assert remembered("epsilon", None) == [1.25, 3.5]


@pytest.mark.parametrize("content", [b"", b"null", b"[]", b"{}", b'["", 9.0]', b"\xff"])
def test_an_engine_with_a_damaged_verdict_is_checked_again(empty_cache, monkeypatch, content):
    monkeypatch.setattr(verdicts, "_gpu_model", str)
    monkeypatch.setattr(verdicts, "run_check", lambda *_: verdicts.Verdict("wrong noise"))
    verdicts.on_gpu("lanes", "cuda:0")
    only_file(empty_cache).write_bytes(content)
    assert verdicts.on_gpu("lanes", "cuda:0").failure == "wrong noise"
    monkeypatch.setattr(verdicts, "run_check", None)
    assert verdicts.on_gpu("lanes", "cuda:0").failure == "wrong noise"


@pytest.mark.slow
def test_a_damaged_empty_store_is_not_copied(empty_cache, monkeypatch):
    def initialize(engine):
        with engine.begin() as link:
            link.exec_driver_sql("CREATE TABLE runs (name)")

    monkeypatch.setattr("mlflow.store.db.utils._initialize_tables", initialize)
    sqlite.create_tables(first := Path("first.db"))
    for name, damage in DAMAGES.items():
        (file := only_file(empty_cache)).write_bytes(damage(file.read_bytes()))
        sqlite.create_tables(Path(name))
        assert Path(name).read_bytes() == first.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_kernel_with_a_damaged_file_is_compiled_again_and_then_kept(tmp_path, suffix, damage):
    source = tmp_path / "doubling.py"
    source.write_text("from fl_dp.compiling import compiled\n@compiled\ndef twice(x): return 2 * x")

    def compilations():
        spec = importlib.util.spec_from_file_location("doubling", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert (module.twice(2), module.twice(0.25)) == (4, 0.5)
        return module.twice.stats.cache_misses.total(), Path(module.twice.stats.cache_path)

    first, folder = compilations()
    file = min(folder.glob(f"doubling.*.{suffix}"))
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert (first, compilations()[0], compilations()[0]) == (2, 2, 0)
