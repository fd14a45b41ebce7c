from dataclasses import dataclass, replace
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import fl_dp
from fl_dp.data.dataset import Split
from fl_dp.data.partitions import Partition
from fl_dp.engines.select import Placement, make_engine
from fl_dp.errors import FlDpError
from fl_dp.evaluation.validation import MOST_CELLS, curve_in
from fl_dp.federated import rounds
from fl_dp.federated.noisy_scores import RisksInBins, unchanged_outputs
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
    list(rounds.train([remote], None, study.scorer))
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
        {"training.schedule": "cosine", "training.warmup": 0.2},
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
            {"roc_auc": 0.02, "accuracy": 0.01, "brier": 0.01, "f1": 0.01, "fairness/tpr/F": 0.02}
            | {"calibration/slope": 0.05, "calibration/mean_error": 0.01},
        ),
        ({"dataset.target": "size"}, {"r2": 0.02, "mae": 0.15}),
        (SURVIVAL, {"c_index": 0.02}),
    ],
)
def test_metrics_from_noisy_histograms_are_near_the_exact_ones(changes, within):
    trial(8000, epsilon=10.0)
    remote, local, _ = both(changes | {"epsilon": 8})
    for name, most in within.items():
        assert 0 < abs(remote.state.history[-1][name] - local.state.history[-1][name]) < most


def test_a_rows_bin_depends_on_no_other_row_whatever_edges_the_coordinator_sends():
    draw, query = np.random.default_rng(0), RisksInBins(Classification(), by_outcome=True)
    scores, labels = draw.normal(0, 2, (200, 3)), draw.integers(3, size=200)
    scores[:3, 0] = np.nan, np.inf, -np.inf
    rows = scored(on_host=Split(np.zeros((200, 1)), labels, labels), scores=scores)
    public = unchanged_outputs(3) | {"edges": draw.normal(0, 2, MOST_CELLS - 1)}
    with np.errstate(all="ignore"):
        counts = query.answer(rows, public)
    risks, expected = softmax(scores[3:], axis=1)[:, 1], np.zeros((2, MOST_CELLS))
    bins = (np.log(risks / (1 - risks))[:, None] > public["edges"]).sum(axis=1)
    np.add.at(expected, (1 * (labels[3:] == 1), bins), 1)
    np.testing.assert_array_equal(counts, expected)


@pytest.mark.parametrize("trust", ["local", "secure_sum"])
@pytest.mark.parametrize("changes", [{}, {"dataset.protected": "sex"}])
def test_the_scores_take_one_release_and_their_intervals_count_its_noise(trust, changes):
    trial(3000)
    remote, local, link = both(changes | {"trust": trust, "epsilon": 1})
    asked = [request.head for name, request, _ in link.sent if name == "a"]
    shares = [head["share"] for head in asked if head.get("query", "").startswith("scores")]
    assert sum(shares) == pytest.approx(1) and link.sites["a"].joined.is_complete
    metrics = remote.state.history[-1]
    sigma = dp_accounting.get_sigma_gaussian(1, 1e-5) * (3 if trust == "local" else 1.5) ** 0.5
    in_a_count, right = sigma / shares[-1] ** 0.5, metrics["accuracy"]
    # The accuracy is a ratio of counts, of which half are of right predictions.
    expected = in_a_count * len(curve_in(metrics)) ** 0.5 * np.hypot(right, 1 - right)
    assert metrics["metric_noise/accuracy"] == pytest.approx(
        expected / len(local.data.test), rel=0.05
    )


@pytest.mark.slow
def test_the_auc_and_the_calibration_are_stored_printed_and_drawn_with_intervals():
    trial(3000)
    stored = run(Direct(seed=SEED), {"trust": "secure_sum", "epsilon": 1})
    auc, half = stored.metrics["roc_auc"], 1.96 * stored.metrics["metric_error/roc_auc"]
    assert half > 1.96 * stored.metrics["metric_noise/roc_auc"]
    lines, curve = list(commands.scores_in_words(stored.metrics)), curve_in(stored.metrics)
    assert f"AUC: {auc:.3f} (95% interval {auc - half:.3f} to {auc + half:.3f})" in lines
    assert any(line.startswith("calibration slope: ") for line in lines) and len(curve) > 3
    for point in curve:
        assert any(f"({point.low:.3f} to {point.high:.3f})" in line for line in lines)
    report = fl_dp.report("fl_dp")
    page = report.page.read_text()
    assert f"AUC is {auc:.3f} (95% interval {auc - half:.3f} to {auc + half:.3f})" in page
    assert "Calibration on real sites" in page
    assert "cover that noise and the chance in the rows" in page
    assert list(report.page.parent.rglob("calibration.*"))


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
    sites, asks = RealSites(study, link, study.data), 100
    query, arrays = study.scorer.queries()[-1]
    public = Public(1, np.zeros(study.plan.weights), arrays)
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
    commands.write_study(axes, list(NAMES), Path("study.yaml"))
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
