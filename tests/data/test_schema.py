"""What a stored encoding may know of a table's rows."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import fl_dp
from fl_dp.accounting import gaussian
from fl_dp.data.encoding.features import Category, Encoding
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.sources.table import Table
from fl_dp.data.splitting.validation import Validation
from fl_dp.data.stages import Raw
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.methods.schema_queries import Cells, Values
from fl_dp.streams import Streams
from tests.builders import people
from tests.stored import artifact, privacy_of

UNDECLARED = Declarations({}, {}, {})


def load(frame, estimator=None, **schema):
    return Table(frame=frame, target="hired").load(Schema(**schema), estimator)


def by_column(data):
    return {feature.column: feature for feature in reversed(data.encoding.features)}


@pytest.mark.parametrize("coarsen", [False, True])
def test_a_category_keeps_its_commonest_or_its_declared_spelling_when_it_is_stored(coarsen):
    wards = ["ICU", "ICU", "ICU", "icu", "Day Care", "NA"] * 100
    table = Table(
        frame=people(600).assign(ward=wards), target="hired", categories={"sex": ["f", "M"]}
    )
    stored = json.dumps(table.load(Schema(coarsen=coarsen)).encoding.to_json())
    features = {each.column: each for each in Encoding.from_json(json.loads(stored)).features}
    assert features["ward"].values == ("", "day care", "icu")
    assert (features["ward"].names, features["sex"].names) == (("", "Day Care", "ICU"), ("f", "M"))


def visits():
    table = people(1200)
    return table.assign(patient=[f"p{row % 100}" for row in table.index])


@pytest.mark.slow
@given(st.integers(-6, 9), st.integers(0, 5))
def test_a_held_out_schema_quotes_no_cell_and_ignores_one_outlier(power, seed):
    table = people(600, seed)[["score", "site", "hired"]]
    table["score"] *= 1.0371 * 10.0**power
    row = load(table).held_out_cells.index[0]
    table.loc[row, ["score", "site"]] = 1e5 * 10.0**power, "Atlantis"
    exact, coarse = by_column(load(table)), by_column(load(table, coarsen=True))
    assert "atlantis" in exact["site"].values and exact["score"].high == table["score"].max()
    assert coarse["site"].values == ("north", "south", "são paulo")
    score = coarse["score"]
    assert 3000 < score.high / 10.0**power <= 5000 and score.low < score.centre < score.high
    for number in (score.low, score.high, score.centre, score.scale):
        assert number == float(f"{number:.2g}")


def test_whole_clients_are_held_out_and_one_clients_value_is_rare():
    table = visits()
    whole = {"client_column": "patient", "hold_out": "clients", "coarsen": True}
    patient = load(table, **whole).held_out_cells["patient"].iloc[0]
    table.loc[table["patient"] == patient, ["site", "age"]] = "Atlantis", 119
    data = load(table, **whole)
    held_out, training = set(data.held_out_cells["patient"]), set(data.cells["patient"])
    assert (len(held_out), len(training), held_out & training) == (20, 80, set())
    found = by_column(data)
    assert "patient" not in found and "atlantis" not in found["site"].values
    assert found["age"].high < 100
    tuned = Validation(0.1).set_aside(data, 0)
    assert set(tuned.cells["patient"].value_counts()) == {12} and tuned.validation_rows == 8 * 12


@pytest.mark.slow
def test_client_level_runs_and_their_baselines_keep_the_clients_names_out(small, capsys):
    visits().to_csv("people.csv", index=False)
    by_patient = *small, "partition=column", "partition.column=patient"
    runs = fl_dp.sweep(*by_patient, "mechanism=client_level", "baselines=true", n_jobs=1)
    assert capsys.readouterr().err.count("ε does not cover the held-out rows") == 1
    assert runs["nodes"].tolist() == [80, 80, 1, 80, 1] and "clients/accuracy_min" not in runs
    models = [json.loads(artifact(run, "model/model.json").read_bytes()) for run in runs["run_id"]]
    assert all(model["encoding"] == models[0]["encoding"] for model in models)
    assert "patient" not in json.dumps(models)
    asked = fl_dp.run(*by_patient, "dataset.features=[age,patient]")["run_id"].item()
    assert "patient" in artifact(asked, "model/model.json").read_text("utf-8")
    with pytest.raises(fl_dp.FlDpError, match="holds out whole clients"):
        fl_dp.run(*by_patient, "mechanism=client_level", "dataset.hold_out=rows")


@pytest.mark.slow
def test_the_template_of_a_declared_schema_works_once_it_is_filled_in(small):
    people().assign(note=[f"n{row}" for row in range(400)]).to_csv("people.csv", index=False)
    with pytest.raises(fl_dp.FlDpError, match="6 column") as refusal:
        fl_dp.run(*small, "dataset.schema=declared")
    template = str(refusal.value).partition("\n\n")[2]
    preset = yaml.safe_load(template)
    assert "north" not in template and preset["dataset"]["drop"] == ["note"]
    filled = {"age": [18, 70], "joined": [2020, 2023], "score": [0, 5000]}
    filled |= {"sex": ["F", "M"], "site": ["north", "south"]}
    for kind in ("bounds", "categories"):
        preset["dataset"][kind] = {column: filled[column] for column in preset["dataset"][kind]}
    Path("conf/experiment").mkdir(parents=True)
    header = template.splitlines()[0]
    Path("conf/experiment/declared.yaml").write_text(f"{header}\n{yaml.safe_dump(preset)}")
    encodings = []
    for table in (people(), people(seed=1).dropna()):
        table.assign(note="").to_csv("people.csv", index=False)
        run = fl_dp.run(*small, "experiment=declared", config_dir="conf")["run_id"].item()
        encodings.append(json.loads(artifact(run, "model/model.json").read_bytes())["encoding"])
    assert encodings[0] == encodings[1]
    year = encodings[0]["features"][1]
    assert (year["reader"], year["low"], year["high"]) == ("year", 2020, 2023)


def estimator(epsilon=1.0, seed=0, replaces=False):
    return PrivateSchema(epsilon, 1e-5, "replace" if replaces else "add_remove", Streams(seed))


@pytest.mark.slow
def test_a_private_schema_finds_the_columns_and_nothing_rare():
    table = people(20_000).assign(id=lambda t: [f"n{row}" for row in t.index])
    table = table.assign(born=2020 - table["age"], debt=-table["score"].abs() * 1e6)
    table.loc[load(table).held_out_cells.index[:3], ["site", "age"]] = "Atlantis", 900
    data, exact = load(table, estimator(), schema="private"), by_column(load(table))
    found = by_column(data)
    assert found["site"] == Category("site", ("north", "south", "são paulo"))
    assert found["age"].high < 100 and found["score"].flags_missing and "id" in data.left_out
    for column in ("score", "joined", "born", "debt"):
        assert found[column].centre == pytest.approx(
            exact[column].centre, abs=exact[column].scale / 2
        )
        assert found[column].scale == pytest.approx(exact[column].scale, rel=0.5)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_private_schemas_noise_and_threshold_add_up_to_its_budget(monkeypatch, replaces):
    """From the noise that it asks for, and the counts that pass when none is given."""
    asked = []

    class Silent:
        def normal(self, mean, std, size):
            asked.append(std)
            return np.zeros(size)

    monkeypatch.setattr(Streams, "generator", lambda *_: Silent())
    texts = np.repeat([f"text {count}" for count in range(400)], range(400))
    rows = pd.DataFrame({"a": texts, "b": np.arange(len(texts)), "c": 1.5})
    bounded = Declarations({"d": (0, 1)}, {}, {})
    found = estimator(replaces=replaces)(rows.assign(d=0.5), rows[["a"]], bounded, "")
    precision = (1 + replaces) * sum(std**-2 for std in asked)
    assert len(asked) == 9 and gaussian.epsilon(precision**-0.5, 5e-6) == pytest.approx(1, abs=1e-6)
    for texts, std in zip((found.names["a"], found.features["a"][0].values), asked, strict=False):
        fewest = min(int(text.split()[1]) for text in texts)
        assert 1e-6 < 5 * norm.sf((fewest - 1) / std) <= 2.5e-6


@given(
    st.sampled_from(
        ["7", "-0.3", "0", "", "x", "2021-03-04", "1e300", "1,5", "1,234", "13/01/2020", None]
    )
)
def test_one_row_adds_one_to_one_count(cell):
    column = pd.Series(["1", "2.5", "a", "2020-01-01", "?", cell], name="c")
    query = Values(column="c", exposure=1e-9, declarations=UNDECLARED)
    with_it, without = (
        query.keys(Cells(each.to_frame(), pd.DataFrame())).value_counts()
        for each in (column, column[:-1])
    )
    assert with_it.sub(without, fill_value=0).abs().sum() == 1


@pytest.mark.slow
def test_an_unseeded_private_schema_is_secret_and_is_released_once(small, capsys):
    people(8000).to_csv("people.csv", index=False)

    def encoding(*more):
        run = fl_dp.run(*small, "rounds=1", "seed=null", "dataset.schema=private", *more)
        assert privacy_of(run["run_id"].item())["schema"]["epsilon"] == 5
        return json.loads(artifact(run["run_id"].item(), "model/model.json").read_bytes())[
            "encoding"
        ]

    first = encoding("dataset.schema_share=0.5")
    assert encoding("dataset.schema_share=0.5", "rerun=true") == first
    Path(".fl_dp.key").unlink()
    assert encoding("dataset.schema_share=0.5") != first
    assert "does not cover the held-out" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_reader_of_the_runs_cannot_test_a_guess_of_the_table(small, monkeypatch, capsys):
    first = fl_dp.run(*small).iloc[0]
    plain = Table(path="people.csv", target="hired").load().fingerprint
    assert plain.encode() not in Path("mlflow.db").read_bytes()
    assert Path(".fl_dp.key").stat().st_mode & 0o077 == 0
    shutil.rmtree("multirun")
    assert fl_dp.run(*small)["run_id"].item() == first["run_id"]

    Path("reader").mkdir()
    for name in ("mlflow.db", "people.csv"):
        shutil.copy(name, "reader")
    monkeypatch.chdir("reader")
    right_guess = fl_dp.run(*small).iloc[0]
    for tag in ("data.fingerprint", "job.id"):
        assert right_guess[tag] != first[tag]
    assert capsys.readouterr().err.count("made with another .fl_dp.key") == 1
    assert math.isclose(right_guess["loss"], first["loss"])


@pytest.mark.parametrize("seed", range(20))
def test_a_range_that_the_noise_cannot_support_is_refused_or_left_out(seed):
    rows = pd.DataFrame(np.random.default_rng(seed).normal(size=(400, 2)), columns=["x", "y"])
    try:
        found = estimator(seed=seed)(rows, rows[[]], UNDECLARED, "").features
    except fl_dp.FlDpError as refusal:
        assert "'dataset.bounds." in str(refusal)
    else:
        assert all(
            rows[f.column].between(f.low, f.high).mean() > 0.5
            for own in found.values()
            for f in own
        )


@pytest.mark.parametrize(
    ("spelt", "notation", "high"),
    [
        (lambda x: f"{x:.2f}".replace(".", ","), ",", 3),
        (lambda x: f"{x:.3f}", ".", 3),
        (lambda x: f"{1000 * x:,.1f}", ".", 3000),
    ],
)
def test_the_notation_is_a_noisy_vote(spelt, notation, high):
    rows = pd.DataFrame({"x": list(map(spelt, np.linspace(1, 3, 3000)))})
    (found,) = estimator()(rows, rows[[]], UNDECLARED, "").features["x"]
    assert found.notation == notation and found.high == pytest.approx(high, rel=0.15)


def test_a_notation_that_no_vote_decides_is_refused_and_another_column_can_decide_it():
    rows = pd.DataFrame({"x": [f"1,{row % 900 + 100}" for row in range(3000)], "d": "01/02/2020"})
    for column, setting in (("x", "dataset.decimal"), ("d", "dataset.date_order")):
        with pytest.raises(fl_dp.FlDpError, match=setting):
            estimator()(rows[[column]], rows[[]], UNDECLARED, "")
    rows = rows[["x"]].assign(y=[f"{row % 7},5" for row in range(3000)])
    assert estimator()(rows, rows[[]], UNDECLARED, "").features["x"][0].high <= 2


def test_coins_follow_no_label_and_no_other_row():
    table = people(4000)
    data = load(table, split="coins")
    assert len(data.test) == pytest.approx(800, abs=80) and len(data.test) + len(data.train) == 4000
    with pytest.MonkeyPatch.context() as patch:  # each table has its own coins; give both the same
        patch.setattr(Raw, "fingerprint", lambda _: data.fingerprint)
        other = load(table.assign(hired=["", *table["hired"][:0:-1]]), split="coins")
    assert set(data.held_out_rows) - {0} == set(other.held_out_rows)


def test_declared_classes_hold_in_a_simulation_too_and_declared_numbers_are_centred():
    table = people()
    table.loc[:1, "hired"] = "maybe"
    declared = {"categories": {"hired": ("no", "yes")}, "bounds": {"age": (18, 70)}}
    data = Table(frame=table, target="hired", **declared).load()
    assert data.classes == ("no", "yes") and len(data.train) + len(data.test) == 398
    ages = data.train.features[:, 0]
    assert (ages.mean(), ages.std()) == pytest.approx((0, 1), abs=0.1)
