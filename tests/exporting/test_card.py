"""The model card of a release: that it is right, and that it rests on noisy counts alone."""

import json
import random
import re
import secrets
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import fl_dp
from fl_dp.federated.noisy_scores import SCORES
from fl_dp.gate.gate import Gate
from tests.stored import artifact

pytestmark = pytest.mark.slow
SETTINGS = {"dataset": "table", "dataset.target": "died", "model": "logistic", "device": "cpu"}
SETTINGS |= {"nodes": 2, "rounds": 3, "epsilon": 4, "seed": None, "dataset.test_fraction": 0.4}
SETTINGS |= {"dataset.features": ["weight", "lactate", "ward"], "dataset.units": {"WEIGHT": "kg"}}
SETTINGS |= {"dataset.bounds": {"weight": [20, 300], "lactate": [0, 10]}}
SETTINGS |= {"dataset.categories": {"ward": ["North", "South"]}}


def patients(count=5000):
    generator = np.random.default_rng(0)
    weight = generator.normal(78, 15, count).round(1)
    lactate = generator.uniform(0, 10, count).round(1)
    event_time = generator.exponential(100 * np.exp((78 - weight) / 15))
    return pd.DataFrame(
        {
            "weight": weight,
            "lactate": np.where(generator.random(count) < 0.9, np.nan, lactate),
            "ward": generator.choice(["North", "South"], count),
            "died": np.where(generator.logistic(80, 10, count) < weight, "yes", "no"),
            "pressure": (weight + generator.normal(50, 10, count)).round(),
            "days": event_time.clip(1, 200).round(),
            "event": 1 * (event_time < 200),
            "who": [f"person {row // 5}" for row in range(count)],
        }
    )


@pytest.fixture
def release(small, monkeypatch):
    """Trains and exports, always with the same secrets. It gives the run and the folder's files."""

    def run(rows, *settings):
        entropy = random.Random(0)
        monkeypatch.setattr(secrets, "randbits", entropy.getrandbits)
        monkeypatch.setattr(secrets, "token_hex", lambda size: f"{7:0{2 * size}x}")
        shutil.rmtree("out", ignore_errors=True)
        rows.to_csv("rows.csv", index=False)
        result = fl_dp.run(SETTINGS, {"dataset.path": "rows.csv"}, *settings).iloc[0]
        fl_dp.export(result, "out")
        return result, {file.name: file.read_bytes() for file in Path("out").iterdir()}

    return run


@pytest.fixture
def answers(monkeypatch):
    """The gate's answers about the card, in the order in which they were given."""
    ask, given = Gate.ask, []

    def recording(gate, query, public, share=1.0):
        answer = ask(gate, query, public, share)
        if query.purpose == SCORES:
            given.append(answer)
        return answer

    monkeypatch.setattr(Gate, "ask", recording)
    return given


def interval_of(label, files):
    line = re.search(rf"\| {label} \| (\S+) \| (\S+) to (\S+) \|", files["README.md"].decode())
    return tuple(map(float, line.groups()))


def test_the_card_describes_the_model_and_its_counts_are_in_the_ledger(release, answers, score):
    result, files = release(patients())
    page = files["README.md"].decode()
    assert re.search(r'"weight" +"kg" +20 to 300 \(declared\)', page)
    assert '["North", "South"], others merged' in page and re.search(
        r"about [23],[09]00 rows", page
    )
    for label, name in (("AUC", "roc_auc"), ("calibration slope", "calibration/slope")):
        estimate, low, high = interval_of(label, files)
        assert low < result[name] < high < 1.5 * low and estimate != round(result[name], 3)

    # All the answers together have the precision of the ledger's one Gaussian release.
    privacy = json.loads(artifact(result["run_id"], "privacy.json").read_bytes())
    (held_out,) = (entry for entry in privacy["ledger"] if entry["rows"] == "held_out")
    assert SCORES in held_out["purposes"] and held_out["epsilon"] <= 4
    mu = sum(answer.pooled_noise**-2 for answer in answers) ** 0.5
    assert norm.cdf(mu / 2 - 4 / mu) - np.exp(4) * norm.cdf(-mu / 2 - 4 / mu) < 1e-5
    found = float(re.search(r"at most (\S+)% of the members", files["privacy.md"].decode())[1])
    assert norm.cdf(norm.ppf(0.01) + mu) < found / 100 < 0.1  # where ε and δ alone allow 55%

    # Pounds lie within the declared range, and an empty column is usual for this one.
    dozen = patients(12).assign(lactate=None)
    dozen.to_csv("kilograms.csv")
    assert "lactate: every cell is empty" in score("kilograms.csv")[1]
    dozen.assign(weight=2.2 * dozen["weight"]).to_csv("pounds.csv")
    with pytest.raises(SystemExit, match=r"about [78]\d\S* is usual \(range 20 to 300 kg\)"):
        score("pounds.csv")


def test_held_out_rows_reach_the_folder_only_through_the_gates_answers(release, monkeypatch):
    """With the same answers, a table with quite other held-out rows must give the same bytes."""
    ask, given = Gate.ask, []

    def recording(gate, query, *arguments):
        given.append((query.key, ask(gate, query, *arguments)))
        return given[-1][1]

    def replaying(gate, query, *arguments):
        ask(gate, query, *arguments)
        key, answer = given.pop(0)
        assert key == query.key
        return answer

    rows, held_out = patients()[:3000], patients()[3000:].copy()
    apart = {"dataset.test_path": "held out.csv", "dataset.test_fraction": 0.2}
    held_out.to_csv("held out.csv", index=False)
    monkeypatch.setattr(Gate, "ask", recording)
    result, files = release(rows, apart)
    held_out.loc[::2, "died"] = None
    held_out.assign(weight=250, lactate=3, ward="South").to_csv("held out.csv", index=False)
    monkeypatch.setattr(Gate, "ask", replaying)
    other, other_files = release(rows, apart)
    assert other["accuracy"] != result["accuracy"] and not given
    assert [name for name in files if other_files[name] != files[name]] == []
    assert b"| AUC |" in files["README.md"]


def test_a_person_is_counted_once(release, answers):
    files = release(patients(), "dataset.person=who", "epsilon=20")[1]
    assert all(answer.total.sum() == pytest.approx(400, rel=0.2) for answer in answers)
    assert answers and b" people." in files["README.md"]


@pytest.mark.parametrize(
    ("settings", "label", "name"),
    [
        ({"dataset.target": "pressure", "dataset.task": "regression"}, "R²", "r2"),
        (
            {"dataset.target": "days", "dataset.event": "event", "dataset.horizons": 100},
            "C-index",
            "c_index",
        ),
    ],
)
def test_other_tasks_get_their_own_metrics(release, settings, label, name):
    result, files = release(patients(), settings)
    _, low, high = interval_of(label, files)
    assert low < result[name] < high < low + 0.25


def test_a_unit_for_no_column_is_refused(release):
    with pytest.raises(fl_dp.FlDpError, match=r"dataset\.units: there is no column 'wieght'"):
        release(patients(200), "dataset.units.wieght=kg")


def test_a_studys_model_knows_what_is_usual_and_releases_no_scores(small, answers):
    patients().to_csv("rows.csv", index=False)
    model = fl_dp.load_model(fl_dp.run(SETTINGS, {"dataset.path": "rows.csv", "seed": 0}))
    with pytest.warns(UserWarning, match="lactate: every cell is empty"):
        model.predict(patients(30).assign(lactate=None))
    with pytest.raises(fl_dp.FlDpError, match="weight: every cell is empty"):
        model.predict(patients(6).assign(weight=None))
    assert not answers
