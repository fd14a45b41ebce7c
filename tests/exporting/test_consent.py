"""A release stops, and asks once, where it would lose what a study's model has."""

import json
import random
import re
import secrets
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.encoding.features import Category, Encoding, Number
from fl_dp.data.losses import losses
from fl_dp.methods.release_schema import ReleaseSchema

SETTINGS = {"dataset": "table", "dataset.path": "trial.csv", "dataset.target": "outcome"}
SETTINGS |= {"model": "logistic", "nodes": 2, "rounds": 2, "epsilon": 1, "device": "cpu"}
FORM = Path("out-declarations.yaml")
WARDS = [f"ward {name}" for name in "ABCDEFGHIJKL"]


@pytest.fixture(autouse=True)
def _repeatable_secrets(small, monkeypatch):
    entropy = random.Random(0)
    monkeypatch.setattr(secrets, "token_hex", lambda size: entropy.randbytes(size).hex())


def write_trial(rows, events=0.5):
    generator = np.random.default_rng(0)
    table = {
        "arm": generator.choice(["placebo", "drug"], rows),
        "ward": generator.choice(WARDS, rows),
        "age": generator.integers(64, 90, rows),
        "outcome": np.where(generator.random(rows) < events, "ill", "well"),
    }
    pd.DataFrame(table).to_csv("trial.csv", index=False)


def refusal(run, *settings, **more):
    with pytest.raises(fl_dp.FlDpError, match="Nothing was exported") as refused:
        fl_dp.export(run, "out", *settings, **more)
    assert not Path("out").exists()
    return str(refused.value)


def encoded():
    features = json.loads(Path("out/encoding.json").read_text())["features"]
    return {feature["column"]: feature.get("values") for feature in features}


def test_what_counts_as_a_loss():
    def number(name, high):
        return Number(name, "number", ".", 0, high, 0, 1, False)

    study = [Category(name, ("a", "b", "c")) for name in ("whole", "one", "two", "gone")]
    release = [study[0], Category("one", ("a", "b")), Category("two", ("b",))]
    study += [number("flag", 1), number("count", 4)]
    release += [number("flag", 1), number("count", 1)]
    assert losses(Encoding(tuple(study)), Encoding(tuple(release))) == {
        "two": "merges 'a', 'c'",
        "gone": "is left out",
        "count": "merges all its numbers from 1 upwards",
    }


@pytest.mark.slow
def test_a_small_trial_is_asked_once_for_all_that_it_needs_and_before_anything_is_spent():
    write_trial(600, events=0.1)
    message = refusal(None, SETTINGS, {"dataset.exposure": "arm"})
    assert "or spent" in message and "stopped export" not in message
    assert all(f"\n  {name} " in message for name in ("arm", "ward", "outcome"))
    assert FORM.stat().st_mode & 0o077 == 0 and "ward A" in FORM.read_text()
    again = SETTINGS, {"dataset.exposure": "arm", "dataset.dictionary": str(FORM)}
    assert refusal(None, *again) == message  # the rows' values in it declare nothing

    public = {
        "arm": ["placebo", "drug"],
        "ward": WARDS,
        "outcome": ["ill", "well"],
        "age": [18, 99],
    }
    filled = re.sub(
        r'"(\w+)":(?=  # NEEDED)', lambda entry: f"{entry[0]} {public[entry[1]]}", FORM.read_text()
    )
    FORM.write_text(filled)
    fl_dp.export(None, "out", *again)
    assert len(encoded()["ward"]) == 12 and "age" in encoded()
    assert "0 other runs" in Path("out/privacy.md").read_text()


@pytest.mark.slow
def test_a_run_is_released_with_a_loss_only_by_consent(capsys):
    write_trial(1500)
    run = fl_dp.run(SETTINGS, forecast=False)
    FORM.write_text("the user's own")
    assert re.search(r"\n  ward (is left out|merges 'ward)", refusal(run))
    assert FORM.read_text() == "the user's own" and Path("out-declarations-2.yaml").exists()

    fl_dp.export(run, "dropped", "dataset.drop=[ward]")
    capsys.readouterr()
    fl_dp.export(run, "out", accept_losses=True)
    assert "The release loses" in capsys.readouterr().err
    assert len(encoded().get("ward", [])) < 11
    assert b"release loses" not in Path("mlflow.db").read_bytes()


@pytest.mark.slow
def test_each_estimate_that_came_to_nothing_is_counted_once():
    write_trial(1500, events=0.02)
    for more, attempts in (({}, 1), ({}, 1), ({"dataset.drop": ["age"]}, 2)):
        message = refusal(None, SETTINGS, more, accept_losses=True)
        assert "outcome has no known classes" in message and f"as {attempts} stopped" in message
    classes = {"dataset.categories.outcome": ["ill", "well"]}
    fl_dp.export(None, "out", SETTINGS, classes, accept_losses=True)
    assert "2 other runs" in Path("out/privacy.md").read_text()


@pytest.mark.slow
def test_other_clients_or_another_trust_make_another_estimate():
    write_trial(1500, events=0.02)
    changes = {"nodes": 3}, {"nodes": 4}, {"nodes": 4, "trust": "secure_sum"}
    for attempts, change in enumerate(changes, 1):
        assert f"as {attempts} stopped" in refusal(None, SETTINGS | change, accept_losses=True)


@pytest.mark.slow
def test_an_estimate_is_counted_if_its_export_is_interrupted(monkeypatch):
    write_trial(1500)
    estimate = ReleaseSchema.__call__

    def interrupted(*arguments):
        estimate(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ReleaseSchema, "__call__", interrupted)
        fl_dp.export(None, "out", SETTINGS, accept_losses=True)
    fl_dp.export(None, "out", SETTINGS, "dataset.drop=[ward]", accept_losses=True)
    assert "1 other run " in Path("out/privacy.md").read_text()
