"""Compositions of fl_dp's own files are kept on disk, and must never stand in for any other."""

import shutil

import pytest
from hydra.core.config_store import ConfigStore

from fl_dp.config import CONF
from fl_dp.config.composing import composer
from fl_dp.config.composing.composer import Composer

PRESETS = sorted(file.stem for file in (CONF / "experiment").glob("*.yaml"))
new_composer = Composer.standalone  # taken before any fixture shares one


@pytest.mark.parametrize(
    "choices", [{"dataset": "table", "model": "mlp"}, *({"experiment": name} for name in PRESETS)]
)
def test_a_kept_composition_is_hydras_own(choices, tmp_path):
    new_composer().settings(choices)
    kept, with_a_folder = new_composer(), new_composer(tmp_path)
    kept.loader.load_configuration = None
    assert repr(kept.settings(choices)) == repr(with_a_folder.settings(choices))
    assert repr(kept.sweeper(choices)) == repr(with_a_folder.sweeper(choices))


def test_an_edit_to_any_file_is_seen(tmp_path, monkeypatch):
    own = tmp_path / "own" / "algorithm" / "mine.yaml"
    own.parent.mkdir(parents=True)
    copy = shutil.copytree(CONF, tmp_path / "conf")
    monkeypatch.setattr(composer, "CONF", copy)
    for number in (1, 2):
        own.write_text(f"rho: {number}")
        (copy / "algorithm" / "fedprox.yaml").write_text(f"rho: {number}")
        ConfigStore.instance().store("stored", {"rho": number}, group="algorithm")
        for name, folder in (("mine", own.parents[1]), ("fedprox", None), ("stored", None)):
            settings = new_composer(folder).settings({"algorithm": name})
            assert settings["algorithm"]["rho"] == number, name
    del ConfigStore.instance().repo["algorithm"]


def test_keys_that_are_not_texts_stay_as_they_are_in_every_run(tmp_path, monkeypatch):
    copy = shutil.copytree(CONF, tmp_path / "conf")
    monkeypatch.setattr(composer, "CONF", copy)
    (copy / "algorithm" / "added.yaml").write_text("stages: [{10: 0.5, 2.5: 1}]")
    for _ in range(2):
        settings = new_composer().settings({"algorithm": "added"})
        assert settings["algorithm"]["stages"] == [{10: 0.5, 2.5: 1}]
