import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fl_dp
from tests.builders import people
from tests.models.test_rows_apart import WeightUsedTwice
from tests.stored import artifact

pytestmark = pytest.mark.slow

DECLARED = {
    "dataset.schema": "declared",
    "dataset.features": ["age", "score", "site"],
    "dataset.bounds": {"age": [18, 70], "score": [0, 5000]},
    "dataset.categories": {"site": ["north", "São Paulo"]},
}
# Written from the rules in encoding.json alone.
RECIPIENT = """
import json, sys
sys.modules["fl_dp"] = sys.modules["tests"] = None
import numpy as np, pandas as pd, torch
rows, about, inputs = pd.read_csv("people.csv"), json.load(open("out/encoding.json", "rb")), []
for feature in about["features"]:
    cells = rows[feature["column"]]
    if "reader" in feature:
        held = cells.clip(feature["low"], feature["high"])
        inputs.append(((held - feature["centre"]) / feature["scale"]).fillna(0))
        inputs += [cells.isna()] * feature["flags_missing"]
    else:
        inputs += [cells.str.casefold() == value for value in feature["values"]]
        inputs.append(~cells.str.casefold().isin(feature["values"]))
model, inputs = torch.export.load("out/model.pt2").module(), torch.tensor(np.float32(inputs).T)
scores = torch.cat([model(inputs[:1]), model(inputs[1:])])
second = scores[:, 1] - scores[:, 0] > (about["threshold"] or 0)
print(json.dumps([scores.softmax(1).tolist(), [about["classes"][i] for i in second.tolist()]]))
"""


def exported(run, *settings, **more):
    return (fl_dp.export(run, "out", *settings, **more) / "privacy.md").read_text("utf-8")


def releases():
    return fl_dp.load_results("fl_dp releases")


@pytest.mark.parametrize("kind", [{"model": "mlp", "decision": "f1"}, {"model": WeightUsedTwice}])
def test_an_export_predicts_the_same_without_fl_dp_and_holds_nothing_else(small, kind):
    run = fl_dp.run(*small, DECLARED, "seed=null", kind)
    statement = exported(run)
    assert run["privacy.guarantee"].item() == "proved"
    done = subprocess.run([sys.executable, "-c", RECIPIENT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (probabilities, classes), model = json.loads(done.stdout), fl_dp.load_model(run)
    np.testing.assert_allclose(probabilities, model.predict_proba(people()), atol=1e-4)
    assert classes == model.predict(people()).tolist()

    files = {file.name: file.read_bytes() for file in Path("out").iterdir()}
    assert {"model.pt2", "encoding.json", "privacy.md", "score.py"} <= set(files)
    assert json.loads(files["encoding.json"])["target"] == "hired"
    with zipfile.ZipFile("out/model.pt2") as archive:
        program = b"".join(map(archive.read, archive.namelist()))
    for private in ("people.csv", "south", "site-packages", run["data.fingerprint"].item()):
        assert private.encode() not in b"".join([program, *files.values()])
    assert b".py" not in program and "**ε = 10 and δ = 1e-05**" in statement
    assert "swapped for a blank" in statement and "forced" not in statement
    assert ("| Validation |" in statement) == ("decision" in kind)
    assert ("author's own code" in statement) == ("decision" not in kind)
    with pytest.raises(fl_dp.FlDpError, match="not an empty folder"):
        exported(run)


def test_a_simulation_is_trained_once_more_and_only_once(small):
    people(2000).to_csv("people.csv", index=False)
    tuned = "tune=grid", "tune.space.training.lr=[1e-4,0.3]", "decision=odds", "audit=membership"
    run = fl_dp.run(*small, *tuned).iloc[0]
    assert run["privacy.guarantee"] == "simulated" and "simulated" in repr(fl_dp.load_model(run))
    command = [sys.executable, "-m", "fl_dp", "export", run["run_id"], "--out", "first"]
    assert subprocess.run(command).returncode == 0
    statement = exported(run)
    (released,) = releases().to_dict("records")
    assert released["privacy.guarantee"] == "proved" and released["training.lr"] == 0.3
    assert released["decision.private"] and released["roc_auc"] > run["roc_auc"] - 0.05
    assert "3 other runs" in statement and statement == Path("first/privacy.md").read_text("utf-8")
    weights = torch.export.load("out/model.pt2").state_dict["0.weight"]
    assert weights.equal(fl_dp.load_model(released["run_id"]).module()[0].weight)


def test_rows_from_python_are_given_again_and_so_is_a_retargeted_part(small):
    settings = [each for each in small if not each.startswith("dataset.path")]
    own = "algorithm._target_=fl_dp.methods.fedprox.FedProx", "algorithm.rho=2"
    run = fl_dp.run(*settings, *own, data=people(2000))
    with pytest.raises(fl_dp.FlDpError, match="as data="):
        exported(run)
    assert "1 other run " in exported(run, data=people(2000))
    assert releases()["algorithm.rho"].item() == 2


@pytest.mark.parametrize(
    ("setting", "remedy", "admitted"),
    [
        ("partition=dirichlet", "partition=iid", "partition reads labels"),
        ("mechanism=output_paper", "mechanism=output ", "nominal"),
        ("mechanism=none", "mechanism=dpsgd", "no finite ε"),
        ("privacy.noise_multiplier=2", "in place of privacy.noise_multiplier", "held-out rows"),
    ],
)
def test_a_run_whose_epsilon_cannot_hold_is_refused_unless_forced(small, setting, remedy, admitted):
    run = fl_dp.run(*small, DECLARED, "seed=null", setting)
    assert run["privacy.guarantee"].item() != "proved"
    with pytest.raises(fl_dp.FlDpError, match=remedy) as refusal:
        exported(run)
    assert len(str(refusal.value).splitlines()) == 3 and not Path("out").exists()
    statement = exported(run, force=True)
    assert "was forced" in statement and admitted in statement


@pytest.mark.parametrize(
    ("simulated", "advice"),
    [
        ("partition=dirichlet", ["partition=iid"]),
        ("mechanism=none", ["mechanism=dpsgd", "epsilon=9"]),
        ("privacy.noise_multiplier=2", ["privacy.noise_multiplier=null", "epsilon=9"]),
    ],
)
def test_a_refusals_advice_works(small, simulated, advice):
    assert "forced" not in exported(fl_dp.run(*small, DECLARED, simulated), *advice)


@pytest.mark.parametrize(
    "setting",
    ["seed=0", "dataset.schema=held_out", "dataset.split=stratified", "decision.private=false"],
)
def test_no_setting_makes_an_export_that_its_statement_does_not_cover(small, setting):
    run = fl_dp.run(*small, DECLARED, "seed=null", "decision=f1", setting)
    assert run["privacy.guarantee"].item() == "simulated"
    with pytest.raises(fl_dp.FlDpError, match="not fit to be released"):
        exported(run, setting)
    assert "was forced" in exported(run, force=True)


def test_a_secret_search_keeps_its_jobs_rows_and_the_schema_keeps_to_its_share(small):
    people(4000).to_csv("people.csv", index=False)
    tuned = "tune=grid", "tune.space.training.lr=[0.1,0.3]", "dataset.schema_share=0.5"
    run = fl_dp.run(*small, *tuned, "seed=null").iloc[0]
    assert set(fl_dp.load_results(trials=True)["data.rows"]) == {run["data.rows"]}
    assert run["privacy/epsilon_with_tuning"] > 10 and run["privacy.guarantee"] == "simulated"
    assert "card was estimated | ε = 10 and δ = 1e-05 |" in exported(run)
    stored = artifact(releases()["run_id"].item(), "privacy.json")
    assert json.loads(stored.read_bytes())["schema"]["epsilon"] <= 5


def test_an_export_without_a_run_needs_a_stated_epsilon(small):
    with pytest.raises(fl_dp.FlDpError, match="state one, as in epsilon=1"):
        exported(None, *small, DECLARED)
    assert not Path("out").exists() and not Path(".fl_dp.key").exists()
    assert "**ε = 9 and" in exported(None, *small, DECLARED, epsilon=9)
