"""Hashing finds words in every script, and its rows stay compact."""

import json
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import HashingVectorizer

import fl_dp
from fl_dp.data.encoding import encoders, sparse
from fl_dp.data.encoding.embedding import Embedding
from fl_dp.data.encoding.features import clip_rows
from fl_dp.data.encoding.words import words_in
from fl_dp.runner import expanding
from tests.data.test_encoders import scored
from tests.stored import artifact

TEXT = "dataset=table", "dataset.path=texts.csv", "dataset.target=liked", "dataset.text=[text]"
QUICK = *TEXT, "nodes=2", "rounds=3", "device=cpu"
# What joins a script's words, some neutral words, and a bad and a good one.
SCRIPTS = {
    "chinese": ("", ["今天", "我们", "医生", "房间", "时间", "电话"], ("糟糕", "满意")),
    "hindi": (" ", ["आज", "कमरा", "समय", "घर", "बहुत", "शहर"], ("हानि", "खुशी")),
    "english": (" ", ["the", "ward", "café", "was", "quiet", "today"], ("awful", "lovely")),
}


def write_texts(script, rows=400):
    space, neutral, telling = SCRIPTS[script]
    generator = np.random.default_rng(0)
    liked = generator.integers(2, size=rows)
    words = [generator.permutation([*generator.choice(neutral, 6), telling[k]]) for k in liked]
    table = pd.DataFrame({"text": list(map(space.join, words)), "liked": liked})
    table.to_csv("texts.csv", index=False)
    return table


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("मिला खुशी, आज", ["मिला", "खुशी", "आज"]),
        ("很满意。新iPhone", ["很", "满", "意", "很满", "满意", "新", "iphone"]),
        ("すし・パン", ["す", "し", "すし", "パ", "ン", "パン"]),
        ("ดีมาก", ["ดี", "ม", "า", "ก", "ดีม", "มา", "าก"]),
        (unicodedata.normalize("NFD", "Été à Huế"), ["été", "huế"]),
        ("love❤️it", ["love", "it"]),
    ],
)
def test_the_words_of_each_script(text, words):
    assert words_in(text) == words


def test_version_1_hashes_as_scikit_learn_does_and_so_does_version_2_for_plain_words():
    texts = ["It's a FINE day_2, no?", "", "x", "Größe und Привет", "मिला खुशी सामान", "很满意"]
    expected = HashingVectorizer(n_features=64, binary=True).transform(texts).toarray()
    earlier = {"kind": "hashed", "width": 64}
    np.testing.assert_allclose(encoders.encode(earlier, texts), expected, atol=1e-7)
    later = np.asarray(encoders.encode(earlier | {"version": 2}, texts))
    assert np.isclose(later, expected).all(axis=1).tolist() == [True] * 4 + [False] * 2


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_each_script_is_learnt_and_only_a_job_whose_vectors_changed_runs_again(script, monkeypatch):
    table = write_texts(script)
    with monkeypatch.context() as earlier:  # as a release that knew only version 1 named the job
        earlier.setattr(expanding, "differs_from_version_1", lambda encoder, items: False)
        before = fl_dp.run(*QUICK, "epsilon=inf")
    run = fl_dp.run(*QUICK, "epsilon=inf")
    assert (run["run_id"].item() == before["run_id"].item()) == (script == "english")
    assert run["roc_auc"].item() > 0.99
    stored = json.loads(artifact(run["run_id"].item(), "model/model.json").read_bytes())
    assert stored["format"] >= 6  # so that a release which would hash otherwise refuses it
    if script == "chinese":
        table.loc[0, "text"] *= 20_000  # longer than a cell that `csv` reads unless told
        table.to_csv("new.csv", index=False)
        out = fl_dp.export(run, Path("out"), force=True)
        expected = fl_dp.load_model(run).predict_proba(table)[:, 1]
        np.testing.assert_allclose(scored(out, "new.csv"), expected, atol=1e-5)


@pytest.mark.parametrize("plain_is_sparse", [False, True])
def test_ragged_rows_act_as_the_dense_rows_that_they_stand_for(plain_is_sparse):
    generator = np.random.default_rng(0)
    hashing = {"kind": "hashed", "width": 16, "version": 2}
    vectors = encoders.encode(hashing, ["one two three", "", "two", "four five", "?"])
    embedding = Embedding("text", hashing, tuple(generator.random(16) / 9), 0.2)
    plain = generator.random((5, 3), np.float32)
    if plain_is_sparse:
        plain = sparse.SparseRows(plain, np.tile(np.uint16([4, 0, 2]), (5, 1)), 6)
    block = (np.asarray(vectors) - embedding.centre) / 0.2 * np.c_[[1, 0, 1, 1, 0]]
    dense = np.hstack([plain, block, block]).astype(np.float32)
    ragged = sparse.side_by_side([plain, *[embedding.standardised(vectors)] * 2])

    def with_canaries(rows):
        planted = sparse.one_each(rows, rows.shape[1] + np.arange(2), np.array([True, False]), 2)
        return sparse.joined([sparse.widened(rows, 2), planted])

    for change in (
        lambda rows: rows[1:4],
        lambda rows: rows[np.array([3, 0, 3])],
        lambda rows: rows[np.arange(5) % 2 == 0],
        lambda rows: rows[:0],
        lambda rows: clip_rows(rows, 2.0),
        with_canaries,
    ):
        assert isinstance(change(ragged), sparse.RaggedRows)
        np.testing.assert_allclose(change(ragged), change(dense), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("model=mlp", "audit=canary"),
        ("engine=tensor", "audit=membership"),
        ("mechanism=objective", "model=logistic"),
        ("mechanism=input", "dataset.schema=private"),
    ],
)
def test_a_job_gives_on_ragged_rows_what_it_gives_on_dense_ones(options, monkeypatch):
    write_texts("english")
    line = *QUICK, "encoder.width=100", "epsilon=8", "dataset.categories.liked=[0,1]", *options
    ragged = fl_dp.run(*line)
    monkeypatch.setattr(expanding, "encode", lambda *given: np.asarray(encoders.encode(*given)))
    dense = fl_dp.run(*line, "tracking.experiment=dense")
    assert ragged["run_id"].item() != dense["run_id"].item()
    assert ragged["roc_auc"].item() == pytest.approx(dense["roc_auc"].item(), abs=1e-3)
    table = pd.read_csv("texts.csv")
    predictions = [fl_dp.load_model(run).predict_proba(table) for run in (ragged, dense)]
    np.testing.assert_allclose(*predictions, atol=1e-3)


@pytest.mark.slow
def test_short_texts_take_little_memory_even_beside_a_very_long_one():
    line = *QUICK, "epsilon=inf", "rounds=1", "encoder.width=16384"
    write_texts("english")
    fl_dp.run(*line)  # so that imports and compiling are not counted
    table = write_texts("english", 10_000)
    table.loc[5000, "text"] = " ".join(f"w{number}" for number in range(50_000))
    table.to_csv("texts.csv", index=False)
    tracemalloc.start()
    try:
        fl_dp.load_model(fl_dp.run(*line)).predict_proba(table)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    one_dense_copy = 10_000 * 16_384 * 4
    assert peak < one_dense_copy / 4
