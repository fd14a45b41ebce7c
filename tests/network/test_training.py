from dataclasses import dataclass, replace
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import fl_dp
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.partitions import Partition
from fl_dp.engines.select import Placement, make_engine
from fl_dp.errors import FlDpError
from fl_dp.evaluation.histograms import bins_for, metrics_from_counts
from fl_dp.federated import rounds
from fl_dp.federated.noisy_scores import NoisyScorer, score_queries, unchanged_outputs
from fl_dp.federated.run import Run
from fl_dp.federated.server import State
from fl_dp.gate.query import Public
from fl_dp.network import commands
from fl_dp.network.coordinator import Coordinator
from fl_dp.network.masks import Masks, unmasked
from fl_dp.network.remote import RealSites
from fl_dp.network.settings import settings_to_approve
from fl_dp.network.site_commands import check_study
from fl_dp.tasks.classification import Classification
from tests.gate.stand_ins import scored
from tests.network.sites import (
    DECLARED,
    NAMES,
    STUDY,
    Direct,
    approve,
    coordinator,
    edit,
    path_of,
    run,
    settings_of,
    table,
    trial,
)

SEED = 7
SURVIVAL = {"dataset.target": "days", "dataset.event": "died"}


@dataclass(frozen=True)
class InOrder(Partition):
    sizes: tuple

    def deal(self, data, nodes, generator):
        return np.split(np.arange(sum(self.sizes)), np.cumsum(self.sizes)[:-1])


def on_sites(study, link):
    return Run(study.job, study.data, State(SEED, None), sites=RealSites(study, link, study.data))


def both(changes):
    """The same study over a link, and simulated on the sites' rows in one process."""
    link = Direct(seed=SEED)
    study = coordinator(changes).agree(link)
    remote = on_sites(study, link)
    list(rounds.train([remote], None, NoisyScorer(study.score_queries)))
    own = [site.joined.data for site in link.sites.values()]
    train, test = (Split.joined(*(getattr(d, side) for d in own)) for side in ("train", "test"))
    job = replace(study.job, seed=SEED, partition=InOrder(tuple(study.terms.sizes)))
    local = Run(job, replace(study.data, train=train, test=test))
    list(
        rounds.train(
            [local], make_engine(Placement("lanes", "cpu"), local.data, local.architecture)
        )
    )
    assert not remote.failure and not local.failure
    return remote, local, link


def numbers(run):
    model = run.models(run.state, run.rounds_done)
    return np.concatenate([model.shared, *(model.fit or {}).values()])


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "additive"},
        {"algorithm": "fedprox", "algorithm.rho": 0.5, "model": "mlp"},
        {"algorithm": "scaffold"},
        {"constraint": "odds", "dataset.protected": "sex"},
        {"algorithm": "fairfed", "dataset.protected": "sex"},
        {"algorithm": "reweigh", "constraint": "parity", "dataset.protected": "sex"},
        {"dataset.target": "size"},
        SURVIVAL,
    ],
)
def test_the_networked_model_is_the_simulated_one(changes):
    trial()
    remote, local, link = both(changes)
    np.testing.assert_allclose(numbers(remote), numbers(local), atol=2e-5)
    assert remote.models(remote.state, 3).fit or "constraint" in changes
    on_wire, simulated = remote.state.history[-1], local.state.history[-1]
    assert on_wire["privacy/epsilon"] == simulated["privacy/epsilon"]
    queries = [pair for _, *pair in link.sent if "query" in pair[0].head]
    assert on_wire["communication/bytes"] == sum(len(m.packed()) for pair in queries for m in pair)
    assert on_wire["communication/exchanges"] == len(queries) / 3
    assert link.spent() == pytest.approx([2] * 3, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "within"),
    [
        (
            {"dataset.protected": "sex"},
            {"roc_auc": 0.02, "accuracy": 0.01, "brier": 0.01, "f1": 0.01, "fairness/tpr/F": 0.02},
        ),
        ({"dataset.target": "size"}, {"r2": 0.02, "mae": 0.15}),
        (SURVIVAL, {"c_index": 0.05}),
    ],
)
def test_metrics_from_noisy_histograms_are_near_the_exact_ones(changes, within):
    trial(8000, epsilon=10.0)
    remote, local, _ = both(changes | {"epsilon": 8})
    for name, most in within.items():
        assert 0 < abs(remote.state.history[-1][name] - local.state.history[-1][name]) < most


def test_bins_hide_little_of_the_auc_of_a_model_that_is_mostly_sure():
    draw, task = np.random.default_rng(0), Classification()
    odds = draw.normal(5, 4, 5000)
    labels = 1 * (odds + draw.logistic(size=5000) > 0)
    rows = Split(np.zeros((5000, 1)), labels, labels)
    data = Dataset(rows, rows, ("no", "yes"))
    (query,) = score_queries(task, data, bins_for(5000, 3))
    counts = query.answer(scored(on_host=rows, scores=np.outer(odds, [0, 1])), {})
    found = metrics_from_counts(task, data, {query.name: counts}, 3)["roc_auc"]
    assert found == pytest.approx(roc_auc_score(labels, odds), abs=0.002)


def test_a_secure_sum_takes_the_pooled_steps():
    trial(epsilon=1e4)
    whole = {"trust": "secure_sum", "training.batch_size": 10_000, "training.local_epochs": 4}
    fair = {"constraint": "parity", "dataset.protected": "sex", "training.l2": 0.1}
    remote, local, link = both(whole | fair | {"epsilon": 300, "training.lr": 0.5})
    np.testing.assert_allclose(numbers(remote), numbers(local), atol=0.02)
    assert abs(numbers(local)).max() > 0.2
    sent = np.concatenate(
        [r.arrays["values"].ravel() for name, _, r in link.sent if name == "a" and r.arrays]
    )
    assert sent.dtype == np.uint32 and np.histogram(sent, 4, (0, 2**32))[0].min() > len(sent) / 6


@pytest.mark.parametrize("trust", ["local", "secure_sum"])
def test_what_reaches_the_coordinator_has_the_noise_that_the_ledger_counts(trust):
    """With no usable row, all that a site sends is noise."""
    trial()
    for name in NAMES:
        pd.read_csv(f"{name}.csv").assign(ill=7).to_csv(f"{name}.csv", index=False)
    link = Direct(seed=SEED)
    changes = {"trust": trust, "model": "mlp", "training.local_steps": 1, "training.lr": 0.1}
    study = coordinator(changes | {"privacy.clip_norm": 2}).agree(link)
    remote = on_sites(study, link)
    start, clients = remote.state.weights, study.plan.clients
    models = remote.clients.send(remote.broadcast(), None)
    for model, client in zip(models, clients, strict=True):
        sigma = client.ledger.training.noise_multiplier * (1.5**0.5 if study.together else 1)
        assert (model - start).std() == pytest.approx(
            0.2 * sigma / client.schedule.batch_size, rel=0.05
        )


@pytest.mark.parametrize(("trust", "variances"), [("local", 3), ("secure_sum", 3 / 2)])
def test_the_score_histograms_have_the_noise_that_an_independent_accountant_asks_for(
    trust, variances
):
    """Shares of σ²/K would give a sum with 1 variance, where one colluder of three needs 3/2."""
    trial()
    for name in NAMES:
        pd.read_csv(f"{name}.csv").assign(ill=7).to_csv(f"{name}.csv", index=False)
    link = Direct(seed=SEED)
    study = coordinator({"trust": trust, "rounds": 1}).agree(link)
    sites, (query,), asks = RealSites(study, link, study.data), study.score_queries, 100
    public = Public(1, np.zeros(study.plan.weights), unchanged_outputs(2))
    answers = [sites.ask(query, public, 1 / asks) for _ in range(asks)]
    sigma = dp_accounting.get_sigma_gaussian(STUDY["epsilon"], 1e-5)
    expected = sigma * (variances * asks) ** 0.5
    assert np.std([each.total for each in answers]) == pytest.approx(expected, rel=0.05)
    assert answers[0].pooled_noise == pytest.approx(expected, rel=1e-3)

    link.sites["a"] = link.started("a")
    link.sites["a"].answer(link.greeting)
    with pytest.raises(FlDpError, match=r"a refused\. .* scores is used up"):
        sites.ask(query, public, 1 / asks)


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=5), st.binary(max_size=8))
def test_masks_cancel_in_the_sum_of_answers_to_one_request(shares, request):
    keys = {
        str(n): X25519PrivateKey.from_private_bytes(bytes([n + 1] * 32)) for n in range(len(shares))
    }
    public = {name: key.public_key().public_bytes_raw().hex() for name, key in keys.items()}
    masks = [Masks(n, key, {k: v for k, v in public.items() if k != n}) for n, key in keys.items()]
    sent = [
        own.masked(np.full(9, share), 5, request) for own, share in zip(masks, shares, strict=True)
    ]
    np.testing.assert_allclose(unmasked(sent, 5), sum(shares), atol=1e-7)
    sent[0] = masks[0].masked(np.full(9, shares[0]), 5, request + b"!")
    assert abs(unmasked(sent, 5) - sum(shares)).max() > 1


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_an_estimated_schema_gives_a_proved_run_that_reports_and_exports(tmp_path):
    trial(6000)
    stored = run(
        link := Direct(seed=SEED), {key: {} for key in DECLARED} | {"dataset.protected": "sex"}
    )
    assert stored.tags["privacy.guarantee"] == "proved" and stored.metrics["roc_auc"] > 0.8
    charges = link.sites["a"].spending.charges().set_index("part")["epsilon"]
    assert charges.to_dict() == pytest.approx({"schema": 1, "training": 2, "scores": 1}, rel=0.01)
    assert "noisy histograms" in fl_dp.report("fl_dp").page.read_text()
    said = (fl_dp.export(stored.id, tmp_path / "out") / "privacy.md").read_text()
    assert "ε = 2 and" in said and "own rows" in said and "simulated" not in said
    rows = table(500, 9)
    assert (fl_dp.load_model(stored.id).predict(rows) == rows["ill"].astype(str)).mean() > 0.72


def test_sites_too_small_to_estimate_say_what_to_declare():
    trial(30)
    with pytest.raises(FlDpError, match="estimate x under DP"):
        run(link := Direct(seed=SEED), {"dataset.bounds": {}})
    assert link.spent() == [1, 1, 1]


@pytest.mark.slow
def test_a_simulated_runs_settings_train_on_real_sites():
    trial()
    chosen = fl_dp.run(
        STUDY | {"dataset": "table", "dataset.path": "?.csv", "algorithm": "fedprox"}
    )
    axes = commands.study_axes(chosen.run_id.item(), [])
    commands.write_study(axes, Path("study.yaml"))
    approve(settings_to_approve(Path("study.yaml")))
    own = Coordinator(axes, list(NAMES))
    stored = own.train(own.agree(link := Direct()), link)
    assert (stored.params["algorithm"], stored.params["seed"]) == ("fedprox", "null")


def test_a_site_counts_and_protects_people():
    trial()
    for name in NAMES:
        rows = pd.read_csv(f"{name}.csv")
        rows.assign(patient_id=np.arange(len(rows)) // 4).to_csv(f"{name}.csv", index=False)
        edit(name, "table", person="patient_id", unit=None)
    with pytest.raises(FlDpError, match=r"dataset\.person must be set"):
        run(Direct())
    stored = run(link := Direct(), {"dataset.person": "patient_id"})
    sizes = next(reply.head["sizes"] for name, _, reply in link.sent if name == "a")
    assert sizes == [60, 15] and stored.tags["privacy.unit"] == "person"


def test_a_file_in_another_notation_gives_the_same_rows_or_an_error():
    trial()
    coordinator().agree(clean := Direct())
    table(300, 0).rename(columns=str.upper).to_csv("a.csv", index=False, sep=";", decimal=",")
    with pytest.raises(FlDpError, match=r"table\.decimal=point"):
        check_study(path_of("a"), settings_of())
    edit("a", "table", decimal="comma")
    coordinator().agree(other := Direct())
    np.testing.assert_array_equal(
        *(each.sites["a"].joined.data.train.features for each in (clean, other))
    )
