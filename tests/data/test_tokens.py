"""`encoder=tokens`: a module is given each text as its tokenizer's ids."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fl_dp
from fl_dp.data.encoding import encoders, pretrained
from fl_dp.data.encoding.encoder_settings import Tokens
from fl_dp.errors import FlDpError
from tests.data.conftest import WORDS
from tests.data.test_encoders import scored

pytestmark = pytest.mark.slow
PAD, UNKNOWN, FIRST, LAST = range(4)


class Bag(nn.Module):
    def __init__(self, out_features, words=19):
        super().__init__()
        self.table = nn.Embedding(words, out_features, padding_idx=PAD)
        nn.init.zeros_(self.table.weight)

    def forward(self, ids):
        return self.table(ids).sum(1)


class BagAndAge(Bag):
    def forward(self, rows):
        return super().forward(rows[:, -10:].long()) + rows[:, :1]


@pytest.fixture
def tokens(notes, tiny):
    named = "encoder=tokens", f"encoder.name={tiny / 'words'}", "encoder.length=10"
    return *notes, "dataset.text=[note]", *named, "rounds=3"


def test_a_text_gets_its_own_ids_at_one_length_whatever_it_holds(tiny):
    encoder = Tokens(str(tiny / "words"), length=5).of_text()
    the, ward, was = (4 + WORDS.index(word) for word in ("the", "ward", "was"))
    expected = {
        "The ward": [FIRST, the, ward, LAST, PAD],
        "the ward was quiet " * 999: [FIRST, the, ward, was, LAST],
        "": [FIRST, LAST, PAD, PAD, PAD],
        "[PAD]": [FIRST, UNKNOWN, UNKNOWN, UNKNOWN, LAST],
        "\ud800 was": [FIRST, UNKNOWN, was, LAST, PAD],
    }
    assert encoders.encode(encoder, list(expected)).tolist() == list(expected.values())
    assert encoders.encode(encoder, ["The ward"]).tolist() == [expected["The ward"]]
    assert encoders.about_cuts(encoder, ["the ward was", "the ward was quiet"]).startswith("1 text")


def test_raw_text_goes_through_a_release_its_model_and_its_export(tokens, tiny, tmp_path):
    release = "dataset.features=[]", "dataset.categories.hired=[0,1]", "seed=null"
    run = fl_dp.run(*tokens, *release, model=Bag).iloc[0]
    assert run["roc_auc"] > 0.95 and run["privacy.guarantee"] == "proved"
    model, table = fl_dp.load_model(run), pd.read_csv("people.csv")
    ids = [[FIRST, 4 + len(WORDS), LAST] + [PAD] * 7]
    assert model.encode(pd.DataFrame({"note": ["Awful"]})).tolist() == ids
    by_module = model.module()(torch.tensor(ids)).softmax(1).detach()
    np.testing.assert_allclose(
        model.predict_proba(pd.DataFrame({"note": ["awful"]})), by_module, 1e-5
    )
    by_script = scored(fl_dp.export(run, tmp_path / "out"), "people.csv", "--encoders", tiny)
    np.testing.assert_allclose(by_script, model.predict_proba(table)[:, 1], atol=1e-5)


def test_the_other_columns_come_before_the_ids(tokens):
    assert fl_dp.run(*tokens, model=BagAndAge)["roc_auc"].item() > 0.8
    with pytest.raises(FlDpError, match=r"dataset\.features=\[\]"):
        fl_dp.run(*tokens, model=Bag)


def test_a_module_is_tried_on_the_largest_id_and_not_on_the_texts(tokens):
    """That id is of [MASK], which no text gives."""
    with pytest.raises(FlDpError, match=r"the value 18.*own tokenizer"):
        fl_dp.run(*tokens, "dataset.features=[]", {"model.words": 18}, model=Bag)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"model": "mlp"}, "model=custom"),
        ({"dataset.text": None}, r"dataset\.text"),
        ({"encoder.name": None}, r"encoder\.name=null"),
        ({"encoder.length": 2}, r"encoder\.length=2"),
    ],
)
def test_a_wrong_setting_is_named(tokens, setting, message):
    with pytest.raises(FlDpError, match=message):
        fl_dp.run(*tokens, {"model": Bag}, setting)


def test_a_stored_model_notices_another_vocabulary(tokens, tiny):
    folder = shutil.copytree(tiny / "words", Path("words").resolve())
    run = fl_dp.run(*tokens, "dataset.features=[]", f"encoder.name={folder}", model=Bag)
    content = json.loads((folder / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["awful"], ids["lovely"] = ids["lovely"], ids["awful"]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    pretrained.tokenizer.cache_clear()
    with pytest.raises(FlDpError, match="has changed since"):
        fl_dp.load_model(run)
