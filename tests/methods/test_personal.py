import math
from dataclasses import replace

import dp_accounting
import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.partitions import Dirichlet
from fl_dp.errors import FlDpError
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.methods.personal import Finetune, MrMtl
from fl_dp.methods.shared_noise import SecureSum
from tests.builders import budget, job, started, synthetic, trained
from tests.federated.secure_sum import clipped_sum

DATA = synthetic(rows=90, features=3)
BY_SITE = "partition=column", "partition.column=site"


def gradient(weights, rows):
    return clipped_sum(weights.reshape(2, 4), DATA.train[rows], math.inf).ravel() / len(rows)


def test_mr_mtl_pulls_each_model_towards_the_clients_mean():
    settings = job(
        mechanism=PrivacyMechanism(), batch_size=90, l2=0, rounds=3, partition=Dirichlet(1)
    )
    twice = replace(settings.training, local_epochs=2)
    run = trained(DATA, replace(settings, training=twice, algorithm=MrMtl("size", 0.7)))
    models, sizes = np.zeros((3, 8)), list(map(len, run.dealt))
    for _ in range(3):
        mean = np.average(models, axis=0, weights=sizes)
        for model, rows in zip(models, run.dealt, strict=True):
            for _ in range(2):
                model -= 0.3 * (gradient(model, rows) + 0.7 * (model - mean))
    np.testing.assert_allclose(run.state.weights, models, atol=1e-5)
    shared = run.models(run.state, 3).shared
    np.testing.assert_allclose(shared, np.average(models, axis=0, weights=sizes), atol=1e-5)


def test_an_automatic_strength_holds_noisy_models_together_and_is_logged():
    def run_with(strength, epsilon):
        settings = job(epsilon, 0.1, nodes=30, rounds=20, algorithm=MrMtl("size", strength))
        return trained(synthetic(rows=900, features=20), settings)

    def scatter(run):
        return np.std(np.asarray(run.state.weights), axis=0).mean()

    noisy, quiet = run_with("auto", 1), run_with("auto", math.inf)
    strength = noisy.state.history[-1]["training/strength"]
    assert strength > 2 and quiet.state.history[-1]["training/strength"] == 1
    np.testing.assert_array_equal(noisy.state.weights, run_with(strength, 1).state.weights)
    assert scatter(noisy) < 0.75 * scatter(run_with(1, 1))


@pytest.mark.parametrize("changes", [{}, {"trust": SecureSum(colluders=1, dropouts=0, steps=2)}])
def test_fine_tuning_without_noise_leaves_the_shared_model_and_its_ledger_as_they_were(changes):
    settings = job(batch_size=90, l2=0, **changes)
    plain, run = trained(
        DATA, settings, replace(settings, algorithm=Finetune("size", 2, 0.1, False))
    )
    shared, _, own, _ = run.models(run.state, 2)
    np.testing.assert_array_equal(shared, plain.state.weights)
    assert run.plan.ledger == plain.plan.ledger
    for model, rows in zip(own, run.dealt, strict=True):
        once = shared - 0.1 * gradient(shared, rows)
        np.testing.assert_allclose(model, once - 0.1 * gradient(once, rows), atol=1e-5)


def test_the_noisy_steps_of_fine_tuning_are_all_in_the_ledger(monkeypatch):
    settings = job(algorithm=Finetune("size", 3, 0.1, True), privacy=budget(2.0, accountant="pld"))
    (run,) = started(DATA, settings)
    honest, taken = run.engine.train, []
    monkeypatch.setattr(run.engine, "train", lambda lanes: taken.append(lanes[0]) or honest(lanes))
    monkeypatch.setattr("tests.builders.started", lambda *_, **__: [run])
    trained(DATA, settings)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for schedule in (lane.schedule for lane in taken):
        once = dp_accounting.GaussianDpEvent(schedule.noise_multiplier)
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(schedule.sample_rate, once), schedule.steps
        )
    assert len({lane.streams for lane in taken}) == 2 + 3
    assert 1.9 < accountant.get_epsilon(1e-5) <= run.state.history[-1]["privacy/epsilon"] <= 2


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("algorithm=finetune trust=server", "own message"),
        ("algorithm=finetune mechanism=client_level", "gradient clipped"),
        ("algorithm=finetune algorithm.noise=false decision=f1", "models that ε covers"),
        ("algorithm=mr_mtl trust=secure_sum", "local steps between"),
        ("algorithm=mr_mtl constraint=parity", "global model"),
    ],
)
def test_what_would_break_the_guarantee_is_refused(line, reason):
    with pytest.raises(FlDpError, match=reason):
        fl_dp.run(*line.split(), "dry_run=true")


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "algorithm=mr_mtl model=mlp model.hidden=[4]",
        "algorithm=finetune",
        "algorithm=finetune algorithm.noise=false model=custom model._target_=torch.nn.Linear",
    ],
)
def test_each_clients_stored_model_gives_that_clients_predictions(small, line):
    run = fl_dp.run(*small, *BY_SITE, *line.split()).iloc[0]
    stored = pd.read_parquet(f"mlartifacts/{run['run_id']}/artifacts/predictions.parquet")
    table, shared = pd.read_csv("people.csv"), fl_dp.load_model(run)
    for client, rows in stored.groupby("client"):
        model, cells = fl_dp.load_model(run, client=client), table.iloc[rows["row"]]
        np.testing.assert_allclose(model.predict_proba(cells)[:, 1], rows["score"], atol=1e-5)
        assert not np.allclose(shared.predict_proba(cells)[:, 1], rows["score"], atol=1e-4)
        assert model.epsilon == (math.inf if "noise=false" in line else shared.epsilon)
        assert run[f"clients/brier/{client}"] == pytest.approx(
            np.mean((rows["score"] - rows["label"]) ** 2)
        )
    with pytest.raises(FlDpError, match="north"):
        fl_dp.load_model(run, client="nord")


@pytest.mark.slow
def test_a_model_that_was_trained_on_without_noise_is_never_exported_as_private(small, tmp_path):
    declared = "dataset.features=[age]", "dataset.bounds.age=[18,70]", "dataset.protected=null"
    declared += "dataset.categories.hired=[no,yes]", "algorithm=finetune", "algorithm.noise=false"
    simulated, proved = (fl_dp.run(*small, *BY_SITE, *declared, seed=seed) for seed in (0, None))
    for run in (simulated, proved):
        with pytest.raises(FlDpError, match="without noise"):
            fl_dp.export(run, tmp_path / "own", client="north")
    forced = fl_dp.export(proved, tmp_path / "own", client="north", force=True) / "privacy.md"
    assert "no finite ε" in forced.read_text() and "ε = " not in forced.read_text()
    shared = fl_dp.export(proved, tmp_path / "shared")
    assert "ε = 10" in (shared / "privacy.md").read_text()
    slope = pd.read_csv(shared / "coefficients.csv").iloc[1, 3]
    risks = fl_dp.load_model(proved).predict_proba(pd.DataFrame({"age": [40, 41]}))
    assert slope == pytest.approx(np.diff(np.log(risks[:, 1] / risks[:, 0]))[0], abs=1e-5)
