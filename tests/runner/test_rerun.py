"""What a run stores of its origin, and what a colleague can do with the store alone."""

import json
import platform
import shutil
import subprocess
import sys
import urllib.request
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.config.parsing.overrides import parse
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.runner.rerun import rerun
from fl_dp.tracking.origin import Origin
from fl_dp.tracking.store import Store
from tests.builders import people
from tests.processes import command, free_port, in_process, listening, started

PLUG_IN = {
    "shared_parts.py": """
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from fl_dp.extend import Algorithm, ServerOptimizer
from shared_tools.steps import damped

Path("imported").touch()


@dataclass(frozen=True)
class Damped(Algorithm, ServerOptimizer):
    share: float

    def configure(self, parts):
        return replace(parts, server_optimizer=self)

    def update(self, weights, update, round, memory):
        return weights + damped(update, self.share), memory


class Skip(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.direct = nn.Linear(in_features, out_features)
        self.bent = nn.Linear(in_features, out_features)

    def forward(self, rows):
        return self.direct(rows) + self.bent(rows).tanh()
""",
    "shared_tools/__init__.py": "",
    "shared_tools/steps.py": "def damped(update, share):\n    return share * update\n",
    "conf/algorithm/damped.yaml": "defaults: [damped_class]\nshare: 0.5\n",
    "conf/algorithm/damped_class.yaml": "_target_: shared_parts.Damped\n",
    "conf/algorithm/unused.yaml": "_target_: shared_parts.Damped\nshare: 2\n",
    "unrelated.py": "",
}
SECRET = [
    *("seed=null", "dataset.categories.hired=[no,yes]", "dataset.categories.sex=[F,M]"),
    *("dataset.features=[age]", "dataset.bounds.age=[18,70]"),
]
REGISTER = """
import sys, mlflow, pandas
uri = f"runs:/{sys.argv[1]}/model"
try:
    mlflow.pyfunc.load_model(uri)
except Exception as error:
    print(error)
assert "shared_parts" not in sys.modules
version = mlflow.register_model(uri, "hiring").version
model = mlflow.pyfunc.load_model(f"models:/hiring/{version}", model_config={"stored_code": True})
assert model.metadata.metadata["private"] is False
model.predict(pandas.read_csv("copy.csv"), params={"method": "predict_proba"}).to_csv("chances.csv")
"""


def write(files):
    for place, text in files.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        Path(place).write_text(text)


def git(*arguments):
    author = "-c", "user.name=A", "-c", "user.email=a@example.org"
    return subprocess.check_output(["git", *author, *arguments], text=True).strip()


def artifacts(run_id):
    return Path("mlartifacts", run_id, "artifacts")


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def plug_in(monkeypatch):
    """The plug-in's files in the working folder. Calling the result forgets their modules."""

    def forget():
        for name in ("shared_parts", "shared_tools", "shared_tools.steps"):
            sys.modules.pop(name, None)

    write(PLUG_IN)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    yield forget
    forget()


@pytest.mark.slow
def test_a_colleague_reruns_a_plug_ins_sweep_and_serves_its_model(small, tmp_path, monkeypatch):
    author, colleague = tmp_path / "author", tmp_path / "colleague"
    author.mkdir()
    shutil.move("people.csv", author)
    monkeypatch.chdir(author)
    write(PLUG_IN)
    git("init", "-q")
    git("add", "shared_parts.py")
    git("commit", "-qm", "Add a method")
    commit = git("rev-parse", "HEAD")
    typed = [
        *("-m", "--config-dir", "conf", *(s for s in small if s != "model=logistic")),
        *("algorithm=damped", "algorithm.share=0.2,1", "model=custom"),
        *("model._target_=shared_parts.Skip", "hydra.launcher.n_jobs=1"),
    ]
    done = command(*typed)
    assert done.returncode == 0, done.stderr

    colleague.mkdir()
    shutil.move("mlflow.db", colleague)
    shutil.move("mlartifacts", colleague)
    monkeypatch.chdir(colleague)
    shutil.rmtree(author)
    people().to_csv("copy.csv", index=False)
    first = fl_dp.load_results().set_index("algorithm.share").sort_index()
    run_id = first["run_id"][1]
    origin = json.loads((artifacts(run_id) / "origin.json").read_text())
    assert (origin["command"], origin["commit"]) == (f"python -m fl_dp {' '.join(typed)}", commit)
    tags = Store.at(None).run(run_id).tags
    assert (tags["mlflow.source.name"], tags["mlflow.source.git.commit"]) == ("fl_dp", commit)

    refused = command("rerun", "fl_dp", "dataset.path=copy.csv")
    assert refused.returncode == 2 and "shared_tools/steps.py" in refused.stderr
    assert "--stored-code" in refused.stderr and not Path("imported").exists()
    write({"shared_parts.py": "raise ImportError('a file of the same name')"})
    done = command("rerun", "fl_dp", "dataset.path=copy.csv", "--stored-code")
    assert done.returncode == 0, done.stderr
    assert "In 2 run(s), roc_auc is within 0 of the stored one." in done.stdout
    again = fl_dp.load_results("fl_dp rerun").set_index("algorithm.share").sort_index()
    assert set(again["run_id"]).isdisjoint(first["run_id"]) and first["loss"].nunique() == 2
    assert list(again["job.code"]) == list(first["job.code"])
    np.testing.assert_allclose(again["loss"], first["loss"], rtol=1e-6)

    Path("shared_parts.py").unlink()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Store.at(None).uri)
    done = subprocess.run([sys.executable, "-c", REGISTER, run_id], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 'model_config={"stored_code": True}' in done.stdout
    stored = pd.read_parquet(artifacts(run_id) / "predictions.parquet")
    chances = pd.read_csv("chances.csv")["yes"][stored["row"]]
    np.testing.assert_allclose(chances, stored["score"], atol=1e-5)

    port, rows = free_port(), people().iloc[stored["row"]]
    serve = "models", "serve", "-m", "models:/hiring/1", "--env-manager", "local"
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # for uvicorn
    asked = {"SERVING_MODEL_CONFIG": '{"stored_code": true}'}
    with started("mlflow", *serve, "--host", "127.0.0.1", "--port", port, **asked):
        listening(port)
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations",
            f'{{"dataframe_records": {rows.to_json(orient="records")}}}'.encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=120) as reply:
            served = json.load(reply)["predictions"]
    assert served == [("no", "yes")[n] for n in stored["prediction"]] and len(set(served)) == 2


def test_a_run_stores_the_files_that_its_job_reaches_and_the_versions(small, plug_in):
    results = fl_dp.sweep(*small, algorithm=["fedavg", "damped"], config_dir="conf", n_jobs=1)
    built_in, damped = map(artifacts, results["run_id"])
    for place in ("shared_parts.py", "shared_tools/steps.py"):
        assert (damped / "code" / place).read_text() == PLUG_IN[place]
    assert len(files_in(damped / "code")) == 3
    assert files_in(damped / "conf") == ["algorithm/damped.yaml", "algorithm/damped_class.yaml"]
    assert not [path for path in (built_in / "code", damped / "model/code") if path.exists()]
    origin = json.loads((built_in / "origin.json").read_text())
    assert origin["versions"]["python"] == platform.python_version()
    for library in ("numpy", "torch", "numba", "dp-accounting"):
        assert origin["versions"][library] == version(library)


def test_files_on_hydras_search_path_are_stored_too(small, plug_in, monkeypatch):
    search_path = f"hydra.searchpath=[file://{Path('conf').resolve()}]"
    assert not in_process(monkeypatch, *small, "algorithm=damped", search_path)
    stored = artifacts(fl_dp.load_results()["run_id"].item()) / "conf"
    assert files_in(stored) == ["algorithm/damped.yaml", "algorithm/damped_class.yaml"]


def test_the_dataset_column_repeats_only_the_runs_params_and_tags(small):
    results = fl_dp.sweep(*small, seed=[0, 1], n_jobs=1)
    for _, row in results.iterrows():
        (used,) = Store.at(None).client.get_run(row["run_id"]).inputs.dataset_inputs
        assert dict(used.dataset) == {
            "name": "people.csv",
            "digest": row["data.fingerprint"],
            "source_type": "local",
            "source": json.dumps({"uri": row["dataset.path"]}),
            "schema": None,
            "profile": None,
        }


@pytest.mark.parametrize(
    ("started_as", "stored"),
    [
        (["python", "/home/me/study.py", "--seed", "8315"], "python study.py"),
        (["python", "-c", "import fl_dp; seed = 8315"], "python"),
        (["python", "/bin/fl-dp", "seed=range(2)"], "python -m fl_dp 'seed=range(2)'"),
        (
            ["python", "/bin/fl-dp", "tracking.uri=mysql://me:8315@127.0.0.1/db?password=8315&a=b"],
            "python -m fl_dp 'tracking.uri=mysql://me:***@127.0.0.1/db?password=***&a=b'",
        ),
        (
            ["python", "/bin/fl-dp", "+hydra.job.env_set.TOKEN=8315"],
            "python -m fl_dp '+hydra.job.env_set.TOKEN=***'",
        ),
    ],
)
def test_a_stored_command_holds_no_secret(monkeypatch, started_as, stored):
    monkeypatch.setattr(sys, "orig_argv", started_as)
    monkeypatch.setattr(sys, "argv", started_as[1:])
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    assert Origin.of_this_process("", {}, {}).command == stored


def test_a_secret_seed_is_nowhere_in_the_store_and_an_export_has_no_origin(small, monkeypatch):
    seeds, save = set(), Checkpoint.save

    def noting(checkpoint, path):
        seeds.add(int(checkpoint.state.seed))
        save(checkpoint, path)

    monkeypatch.setattr(Checkpoint, "save", noting)
    results = fl_dp.run(*small, *SECRET)
    (seed,) = seeds
    for file in (Path("mlflow.db"), *Path("mlartifacts").rglob("*.*")):
        assert not [text for text in (f"{seed}", f"{seed:x}") if text.encode() in file.read_bytes()]
    exported = set(files_in(fl_dp.export(results, "released")))
    assert "privacy.md" in exported and not exported & {"origin.json", "MLmodel"}


def test_a_rerun_keeps_a_studys_names_and_warns_of_what_cannot_be_repeated(small, capsys):
    methods = [{"name": "Plain"}, {"name": "Tight", "epsilon": 5}]
    first = fl_dp.sweep(*small, *SECRET, methods, n_jobs=1)
    file = artifacts(first["run_id"][1]) / "origin.json"
    origin = json.loads(file.read_text())
    origin["versions"]["numpy"] = "1.0"
    file.write_text(json.dumps(origin))
    assert rerun(first["run_id"][1], {}, stored_code=False) == 0
    warned = capsys.readouterr().err
    assert f"numpy 1.0 (here {np.__version__})" in warned and "spends its budget again" in warned
    again = fl_dp.load_results("fl_dp rerun")
    assert again[["study.method", "epsilon"]].to_numpy().tolist() == [["Tight", 5]]
    assert len(fl_dp.load_results()) == 2


def test_each_run_is_rerun_with_the_code_that_it_had(small, plug_in, capsys):
    def loss_of(name):
        plug_in()
        rerun(name, parse([f"tracking.experiment=again {name}"]), stored_code=True)
        return fl_dp.load_results(f"again {name}")["loss"].item()

    earlier = fl_dp.run(*small, algorithm="damped", config_dir="conf")
    plug_in()
    write({"shared_tools/steps.py": "def damped(update, share):\n    return -update\n"})
    later = fl_dp.run(*small, algorithm="damped", config_dir="conf")
    assert later["loss"].item() > earlier["loss"].item()
    assert loss_of("fl_dp") == pytest.approx(later["loss"].item())
    assert f"Rerun each by its id, such as {earlier['run_id'].item()}" in capsys.readouterr().err
    assert loss_of(earlier["run_id"].item()) == pytest.approx(earlier["loss"].item())


def test_a_run_without_an_origin_is_rerun_and_bad_requests_are_refused(small):
    first = fl_dp.run(*small)
    file = artifacts(first["run_id"].item()) / "origin.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"code": ["../config.yaml"]}))
    fl_dp.run(*small[2:], data=people(), tracking={"experiment": "frames"})
    for name, settings, message in [
        ("fl_dp", [], "lies outside code/"),
        ("fl_dq", [], "has no experiment 'fl_dq'"),
        ("0" * 32, [], "has no run"),
        ("fl_dp", ["epsilon=1,2"], "one value for each setting"),
        ("frames", [], "got its rows from Python"),
    ]:
        with pytest.raises(fl_dp.FlDpError, match=message):
            rerun(name, parse(settings), stored_code=True)
    file.unlink()
    rerun("fl_dp", {}, stored_code=False)
    assert fl_dp.load_results("fl_dp rerun")["loss"].item() == pytest.approx(first["loss"].item())
