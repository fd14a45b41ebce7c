import json
import math
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient
from opacus.accountants import RDPAccountant

import fl_dp
from fl_dp.accounting.rdp import CURVE_ORDERS
from fl_dp.config.composing.composer import Composer
from fl_dp.config.parsing.overrides import parse
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.config.sweeps.trials import searches
from fl_dp.federated.run import Run
from fl_dp.reporting.runs.study import Study
from fl_dp.runner.recorder import Recorder
from fl_dp.tracking.store import Store
from tests.builders import synthetic

RATES = "tune=grid", "tune.metric=loss", "tune.space.training.lr=[1e-4,0.5,1e3]"


def sweep(*settings):
    return fl_dp.sweep(*settings, n_jobs=1)


def planned(line):
    return list(searches(plan_sweep(Composer.standalone(), parse(line.split()))).values())


@pytest.mark.slow
def test_baselines_get_as_many_trials_and_seeds_share_them():
    found = planned("tune=grid model=logistic mechanism=dpsgd,none,output seed=0,1")
    assert [(list(search.axes), len(search.trials)) for search in found[::2]] == [
        (["training.lr", "privacy.clip_norm"], 18),
        (["training.lr"], 18),
        (["training.l2"], 18),
    ]
    assert found[0] is found[1]
    assert list(planned("tune=grid training.lr=0.1")[0].axes) == ["privacy.clip_norm"]
    ignoring = "tune=grid mechanism=none tune.space.privacy.clip_norm=[1,2] tune.space.nodes=[1,2]"
    assert [values for values, _ in planned(ignoring)[0].trials] == [{"nodes": 1}, {"nodes": 2}]


@pytest.mark.parametrize(
    ("line", "streams"),
    [
        ("tune.noise=shared", 1),
        ("tune.noise=independent", 3),
        ("seed=null dataset.schema=held_out", 3),
    ],
)
def test_trials_have_the_same_clients_and_share_draws_only_if_they_say_so(line, streams):
    (search,) = planned(f"{' '.join(RATES)} partition=dirichlet {line}")
    runs = [Run(trial.job, synthetic()) for _, trial in search.trials]
    lanes = [run.clients.lanes(run.broadcast())[0] for run in runs]
    assert len({lane.draws for lane in lanes}) == streams and search.shares_noise == (streams == 1)
    assert len({(lane.rows.tobytes(), lane.start.tobytes()) for lane in lanes}) == 1


@pytest.mark.slow
def test_the_winner_on_the_validation_rows_is_run_for_each_seed(small, capsys):
    runs = sweep(*small, *RATES, "epsilon=0.01,100", "seed=0,1")
    trials = fl_dp.load_results(trials=True)
    best = trials.loc[trials.groupby("epsilon")["validation/loss"].idxmin(), "training.lr"].tolist()
    assert runs["training.lr"].tolist() == [1e-4, 1e-4, 0.5, 0.5] and best == [1e-4, 0.5]
    assert len(trials) == 6 and set(trials["seed"]) == {1000} and len(fl_dp.load_results()) == 4
    assert set(runs["tune.trial_noise"]) == {"shared"}
    assert set(runs["privacy/epsilon_with_tuning"]) == {math.inf}
    assert capsys.readouterr().err.count("on the edge") == 1
    store = Store.at(None).open()
    parents = {run.tags["mlflow.parentRunId"] for run in store.runs() if run.is_trial}
    assert parents == set(runs["run_id"][runs["seed"] == 0])

    study = Study.load(store)
    assert (study.axes, study.never_started) == (["epsilon"], [])
    assert (
        "chosen on validation rows"
        in fl_dp.report(store.experiment, out="out", figures="frontier").page.read_text()
    )
    assert pd.read_csv("out/results.csv")["other settings"].str.extract(r"lr=(\S+)")[
        0
    ].tolist() == ["0.0001", "0.5"]

    sweep(*small, *RATES, "epsilon=100", "tune.space.training.lr=[1e-4,0.5,1e3,2]")
    assert set(trials["run_id"]) < set(wider := fl_dp.load_results(trials=True)["run_id"])
    assert len(wider) == 7


@pytest.mark.slow
def test_the_bound_is_what_opacus_finds_for_all_the_runs_together(small):
    space = "tune.space.training.batch_size=[8,32]", "tune.noise=independent"
    run = sweep(*small, *RATES, *space, "epsilon=2", "nodes=1").iloc[0]
    accountant = RDPAccountant()
    for run_id in [*fl_dp.load_results(trials=True)["run_id"], run["run_id"]]:
        report = Path("mlartifacts", run_id, "artifacts", "privacy.json").read_text()
        (client,) = json.loads(report)["clients"]
        for own in (client, client["calibration"]):
            accountant.history += [(own["noise_multiplier"], own["sample_rate"], own["steps"])]
    expected = accountant.get_epsilon(1e-5, alphas=list(CURVE_ORDERS[CURVE_ORDERS < 64]))
    assert len(accountant.history) == 14 and run["privacy/delta_with_tuning"] == 1e-5
    assert 4 < run["privacy/epsilon_with_tuning"] == pytest.approx(expected)


@pytest.mark.slow
def test_without_a_renyi_curve_budgets_add_up_and_a_nominal_one_has_no_bound(small):
    secret = "seed=null", "dataset.schema=held_out"
    runs = sweep(*small, *RATES, "mechanism=input,output_paper", "epsilon=2", *secret)
    assert runs["privacy/epsilon_with_tuning"].tolist() == [8, math.inf]
    assert runs["privacy/delta_with_tuning"][0] == pytest.approx(4e-5)


@pytest.mark.slow
def test_a_search_that_cannot_choose_says_why(small):
    with pytest.raises(fl_dp.FlDpError, match="Did you mean 'accuracy'"):
        sweep(*small, "tune=grid", "tune.metric=acuracy")
    assert not Path("mlartifacts").exists()
    with pytest.raises(fl_dp.FlDpError, match="no trial gave"):
        sweep(*small, "tune=grid", "tune.space.training.lr=[1e30]", "training.l2=1")


@pytest.mark.slow
def test_a_baseline_stays_one_whatever_is_tuned():
    spaces = "tune.space.mechanism=[dpsgd,input] tune.space.algorithm=[fedavg,fedprox]"
    found = [set(search.axes) for search in planned(f"tune=grid baselines=true {spaces}")]
    both = {"mechanism", "algorithm"}
    assert found == [both, {"algorithm"}, both, {"algorithm"}, {"mechanism"}, set()]
    counts = [len(s.trials) for s in planned("tune=grid baselines=true training.lr=auto")]
    assert counts == [18, 1] * 3


@pytest.mark.slow
def test_a_client_has_a_bound_only_if_it_is_the_same_client_in_every_run(small):
    line = "mechanism=client_level", "partition=iid,column", "partition.column=site"
    runs = sweep(*small, *RATES, *line, "tune.noise=independent")
    dealt, named = runs["privacy/epsilon_with_tuning"]
    assert dealt == math.inf and 10 < named < 40


@pytest.mark.slow
def test_trials_get_their_parent_after_a_kill_between_the_final_runs(small, monkeypatch):
    finish = Recorder.finish

    def killed_at_the_second(self, run, final):
        if run.job.seed == 1:
            raise KeyboardInterrupt
        finish(self, run, final)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "finish", killed_at_the_second)
        sweep(*small, *RATES, "seed=0,1")
    first = sweep(*small, *RATES, "seed=0,1")["run_id"][0]
    trials = [run for run in Store.at(None).open().runs() if run.is_trial]
    assert [run.tags.get("mlflow.parentRunId") for run in trials] == [first] * 3
    monkeypatch.setattr(MlflowClient, "set_tag", None)  # a finished sweep writes nothing
    sweep(*small, *RATES, "seed=0,1")
