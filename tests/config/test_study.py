import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

import fl_dp
from fl_dp import FlDpError
from tests.builders import people
from tests.processes import command, command_here
from tests.stored import artifact

STUDY = """
dataset: {name: table, path: people.csv, target: hired, positive: yes, protected: sex}
model: logistic
rounds: 2
privacy: {delta: 1e-6}
epsilon: [1, 3]
seed: range(2)
partition: [iid, {name: dirichlet, alpha: 0.5}]
methods:
  - name: Plain
  - {name: Proximal, algorithm: {name: fedprox, rho: 0.5}, training.lr: 0.2}
baselines:
  - {name: No DP, mechanism: none}
"""


def written(text=STUDY):
    Path("elsewhere").mkdir(exist_ok=True)
    people().to_csv("elsewhere/people.csv", index=False)
    Path("elsewhere/my study.yaml").write_text(text, encoding="utf-8")
    return "elsewhere/my study.yaml"


def planned(*settings, **more):
    return fl_dp.sweep(*settings, dry_run=True, **more)


def test_methods_are_a_list_and_each_runs_on_the_shared_axes():
    jobs = planned(written())
    assert jobs["method"].value_counts().to_dict() == {"Plain": 8, "Proximal": 8, "No DP": 4}
    own = jobs.groupby("method")[["algorithm", "training.lr", "mechanism"]].agg(set)
    assert own.loc["Proximal"].tolist() == [{"fedprox"}, {0.2}, {"dpsgd"}]
    assert own.loc["No DP"].tolist() == [{"fedavg"}, {"auto"}, {"none"}]
    assert set(jobs["dataset.path"]) == {"elsewhere/people.csv"}
    assert set(jobs["dataset.positive"]) == {"yes"} and 1e-6 in set(jobs["privacy.delta"])
    assert jobs.query("partition == 'dirichlet'")["partition.alpha"].tolist() == [0.5] * 10


def test_python_gives_the_same_jobs_as_the_file():
    from_file = planned(written())
    from_python = planned(
        [
            {"name": "Plain"},
            {"name": "Proximal", "algorithm": {"name": "fedprox", "rho": 0.5}, "training.lr": 0.2},
        ],
        "dataset=table",
        "privacy.delta=1e-6",
        dataset={"path": "elsewhere/people.csv", "target": "hired", "protected": "sex"}
        | {"positive": "yes"},
        model="logistic",
        rounds=2,
        epsilon=[1, 3],
        seed=range(2),
        partition=["iid", {"name": "dirichlet", "alpha": 0.5}],
        baselines=[{"name": "No DP", "mechanism": "none"}],
    )
    pd.testing.assert_frame_equal(from_python, from_file)


@pytest.mark.slow
def test_overrides_replace_the_files_settings_in_its_methods_too():
    jobs = planned(written(), "training.lr=0.7", "partition=iid", "seed=4", "method=Proximal")
    assert jobs[["method", "epsilon"]].to_numpy().tolist() == [
        *(["Proximal", 1], ["Proximal", 3], ["No DP", math.inf])
    ]
    assert set(jobs["training.lr"]) == {0.7} and set(jobs["seed"]) == {4}
    assert set(planned(written(), "dataset=census")["dataset.target"]) == {"income"}


def test_baselines_true_varies_the_shared_settings_and_no_methods():
    jobs = planned(written(), "baselines=true", "seed=0", "partition=iid", "epsilon=1")
    assert jobs["method"].tolist() == [
        *("Plain", "Proximal", "no DP", "centralised", "centralised, no DP"),
        *("each client alone", "each client alone, no DP", "boosted trees, no DP"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epsilon: [1", "line 1"),
        ("- epsilon", "is no study"),
        ("rounds: 2\nrounds: 3", "rounds is given twice"),
        ("epsilom: 1", "Did you mean 'epsilon'"),
        ("methods: {A: {rounds: 2}}", "give a list"),
        ("methods: [fedprox]", "list of dicts"),
        ("methods: [{name: A}, {name: A, rounds: 2}]", "a name of its own"),
        ("methods: [{name: A}, {name: B, algorithm: fedavg}]", "'A' and 'B' make the same jobs"),
        ("methods: [{name: A, training.lrr: 1}]", "Did you mean 'training.lr'"),
        ("methods: [{name: Plain}]\nmethod: Plan", "Did you mean 'Plain'"),
        ("report: {bets: f1}", "Did you mean 'best'"),
        ("report: {best: acuracy}", "Did you mean 'accuracy'"),
        ("report: {by: epsilom}", "Did you mean 'epsilon'"),
        ("report: {limits: [epsilon=3]}", "write it as"),
        ("report: {figures: [frontiers, pie]}", "no such figure"),
        ("report: {frontier: [f1]}", "two different metrics"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(text, message):
    with pytest.raises(FlDpError, match=message):
        fl_dp.sweep(written(text))
    assert not Path("mlflow.db").exists()


@pytest.mark.slow
def test_the_command_runs_a_study_and_writes_its_report():
    file = written(
        STUDY + "forecast: false\nreport: {best: accuracy, out: paper, figures: [frontier]}"
    )
    done = command(file, "seed=0", "nodes=3", "hydra.launcher.n_jobs=1")
    assert done.returncode == 0 and "10 finished" in done.stdout, done.stderr
    winners = pd.read_csv("elsewhere/paper/winners.csv")
    assert len(winners) == 4 and set(winners["winner"]) <= {"Plain", "Proximal"}
    assert "ε=3 α=0.5 Proximal" in set(fl_dp.load_results("my study")["name"])
    assert command_here("report", file, "--columns", "auc", "--rows", "epsilon=3").returncode == 0
    shown = Path("elsewhere/paper/by_epsilon.tex").read_text()
    assert "AUC" in shown and "accuracy" not in shown and "= 1" not in shown and "No DP" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        "dataset.protected=[sex,site] dataset.bounds.age=[18,70] model=mlp model.hidden=[4]",
        "mechanism=none partition=column partition.column=site",
        "privacy.noise_multiplier=2 constraint=parity",
        "model=custom model._target_=torch.nn.Linear training.loss=torch.nn.CrossEntropyLoss",
    ],
)
def test_a_runs_stored_settings_are_a_study_of_that_job(small, more):
    (first,) = fl_dp.run(*small, *more.split())["run_id"]
    assert fl_dp.run(artifact(first, "config.yaml"))["run_id"].item() == first
    assert fl_dp.run(artifact(first, "config.yaml"), seed=1)["seed"].item() == 1


@pytest.mark.slow
def test_a_tuned_runs_settings_give_its_numbers_without_tuning(small):
    tuned = fl_dp.run(*small, "tune=grid", "tune.space.training.lr=[0.01,0.3]").iloc[0]
    stored = artifact(tuned["run_id"], "config.yaml")
    again = fl_dp.run(stored).iloc[0]
    assert yaml.safe_load(stored.read_text())["tune"]["name"] == "grid" != again["tune"]
    assert again["loss"] == tuned["loss"]


@pytest.mark.slow
def test_finished_runs_take_their_methods_names_and_a_shared_job_takes_both(small):
    (first,) = fl_dp.run(*small, epsilon=math.inf)["run_id"]
    methods = [{"name": f"clip {c}", "privacy.clip_norm": c} for c in (1, 2)]
    runs = fl_dp.sweep(*small, methods, epsilon=[1, math.inf], n_jobs=1).set_index("run_id")
    assert len(runs) == 3 and runs["study.method"][first] == "clip 1\nclip 2"
    results = fl_dp.report(figures="frontier").tables["results"]
    assert results["method"].tolist() == ["clip 1"] * 2 + ["clip 2"] * 2


@pytest.mark.slow
def test_a_copy_of_the_table_is_the_same_data(small):
    (first,) = fl_dp.run(*small)["run_id"]
    shutil.copy("people.csv", "copy.csv")
    people(seed=1).to_csv("other.csv", index=False)
    runs = fl_dp.sweep(*small, "dataset.path=copy.csv,other.csv", "seed=0,1", n_jobs=1)
    assert runs["run_id"].tolist().index(first) == 0 and len(runs) == 4
    results = fl_dp.report(figures="frontier").tables["results"]
    assert dict(results[["dataset.path", "seeds"]].to_numpy()) == {"people.csv": 2, "other.csv": 2}
