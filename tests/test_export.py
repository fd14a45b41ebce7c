import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fl_dp
from fl_dp.exporting.bundle import export
from fl_dp.tracking.store import Store
from tests.builders import people
from tests.models.test_rows_apart import WeightUsedTwice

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


def exported(run, force=False):
    export(Store.at(None), run["run_id"].item(), Path("out"), force)
    return Path("out/privacy.md").read_text("utf-8")


@pytest.mark.parametrize("kind", [{"model": "mlp", "decision": "f1"}, {"model": WeightUsedTwice}])
def test_an_export_predicts_the_same_without_fl_dp_and_holds_nothing_else(small, kind):
    run = fl_dp.run(*small, DECLARED, "seed=null", kind)
    statement = exported(run)
    done = subprocess.run([sys.executable, "-c", RECIPIENT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (probabilities, classes), model = json.loads(done.stdout), fl_dp.load_model(run)
    np.testing.assert_allclose(probabilities, model.predict_proba(people()), atol=1e-4)
    assert classes == model.predict(people()).tolist()

    files = {file.name: file.read_bytes() for file in Path("out").iterdir()}
    assert set(files) == {"model.pt2", "encoding.json", "privacy.md"}
    with zipfile.ZipFile("out/model.pt2") as archive:
        everything = b"".join([*files.values(), *map(archive.read, archive.namelist())])
    for private in ("people.csv", "south", "site-packages", ".py", run["data.fingerprint"].item()):
        assert private.encode() not in everything
    stated = float(statement.partition("ε = ")[2].split()[0])
    assert stated == pytest.approx(run["privacy/epsilon"].item() + 5e-4, abs=5e-4)
    assert "Zero-out" in statement and "forced" not in statement
    assert ("validation rows" in statement) == ("decision" in kind)
    with pytest.raises(fl_dp.FlDpError, match="not an empty folder"):
        exported(run)


@pytest.mark.parametrize(
    ("setting", "remedy", "admitted"),
    [
        ("seed=0", "seed=null", "seeded"),
        ("mechanism=output_paper", "mechanism=output ", "nominal"),
        ("mechanism=none", "mechanism=dpsgd", "No finite ε"),
        ("dataset.schema=held_out", "dataset.schema=declared", "fitted on held-out rows"),
    ],
)
def test_a_run_whose_epsilon_does_not_hold_is_refused_unless_forced(
    small, setting, remedy, admitted
):
    run = fl_dp.run(*small, DECLARED, "seed=null", setting)
    with pytest.raises(fl_dp.FlDpError, match=remedy) as refusal:
        exported(run)
    assert len(str(refusal.value).splitlines()) == 3 and not Path("out").exists()
    statement = exported(run, force=True)
    assert "was forced" in statement and admitted in statement


def test_the_command_states_what_tuning_and_the_schema_cost(small):
    people(4000).to_csv("people.csv", index=False)
    tuned = "tune=grid", "tune.space.training.lr=[0.1,0.3]", "dataset.schema_share=0.5"
    run = fl_dp.run(*small, *tuned, "seed=null", "dataset.schema=private").iloc[0]
    command = [sys.executable, "-m", "fl_dp", "export", run["run_id"], "--out", "out"]
    assert subprocess.run(command).returncode == 0
    lines = Path("out/privacy.md").read_text("utf-8").splitlines()
    facts = {line.split("|")[1].strip(): line for line in lines if "ε = " in line}
    stated = float(facts["With tuning"].partition("ε = ")[2].split()[0])
    assert (
        10
        < run["privacy/epsilon_with_tuning"]
        <= stated
        < run["privacy/epsilon_with_tuning"] + 0.01
    )
    assert "ε = 5 and δ = 5e-06" in facts["Ranges and categories"]
