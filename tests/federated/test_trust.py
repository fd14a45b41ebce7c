import json
import math
from dataclasses import dataclass, replace

import dp_accounting
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

import fl_dp
from benchmarks.canary import audited
from fl_dp.accounting.entry import Sharing
from fl_dp.audits.canary import Canary
from fl_dp.data.partitions import Dirichlet
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.errors import FlDpError
from fl_dp.federated.run import Run
from fl_dp.federated.trust import Trust
from fl_dp.gate.query import Public
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.output import Output
from fl_dp.methods.rate_constraint import Parity
from fl_dp.methods.shared_noise import SecureSum, TrustedServer
from fl_dp.models.dense import Mlp
from fl_dp.tracking.store import Store
from tests import figures
from tests.builders import EQUAL, budget, job, started, synthetic, trained, unequal
from tests.federated import secure_sum
from tests.gate.stand_ins import Zeros

DATA = synthetic(rows=240, features=4)
SERVER = TrustedServer(steps=4)


def secure(colluders=1, dropouts=0, steps=4):
    return SecureSum(colluders=colluders, dropouts=dropouts, steps=steps)


def with_blank_inputs(data, count):
    """Weights that no row touches move by the noise alone."""
    train, test = (
        replace(each, features=np.pad(each.features, ((0, 0), (0, count))))
        for each in (data.train, data.test)
    )
    return replace(data, train=train, test=test)


def test_the_one_lane_is_the_masked_sum_of_each_clients_steps():
    (run,) = started(DATA, job(2.0, l2=0, nodes=5, partition=Dirichlet(1), trust=secure(2)))
    (lane,) = run.clients.lanes(run.broadcast())
    generator, weights, count = np.random.default_rng(0), np.zeros((2, 5)), len(run.dealt)
    std = run.plan.ledger.training.noise_multiplier / math.sqrt(5 - 2)
    for step in range(4):
        batch = batch_of(lane, step)
        batches = [DATA.train[np.intersect1d(batch, own)] for own in run.dealt]
        # Independent shares, turned so that their sum lies along the lane's own draw.
        shares = generator.normal(size=(count, 10))
        shares += noise_of(lane, step, 10) / math.sqrt(count) - shares.mean(axis=0)
        shares = std * shares.reshape(count, 2, 5)
        weights = secure_sum.step(weights, batches, shares, 1.0, 0.3, 240 / 4, generator)
    assert run.engine.train([lane])[0] == pytest.approx(weights.ravel(), abs=2e-5)


def test_clients_with_their_own_coins_and_shares_give_the_same_distribution_of_models():
    settings = job(0.7, l2=0, nodes=4, rounds=1, trust=secure(1, 1))
    runs = trained(DATA, *(replace(settings, seed=seed) for seed in range(150)))
    generator, slow = np.random.default_rng(0), []
    std = runs[0].plan.ledger.training.noise_multiplier / math.sqrt(4 - 1 - 1)
    for run in runs:
        weights = np.zeros((2, 5))
        for _ in range(4):
            batches = [DATA.train[own[generator.random(len(own)) < 0.25]] for own in run.dealt]
            shares = generator.normal(0, std, (4, 2, 5))
            weights = secure_sum.step(weights, batches, shares, 1.0, 0.3, 60, generator)
        slow.append(weights.ravel())
    fast, slow = np.array([run.state.weights for run in runs]), np.array(slow)
    assert (fast - fast.mean(0)).std() == pytest.approx((slow - slow.mean(0)).std(), rel=0.07)
    assert ks_2samp(fast, slow).pvalue.min() > 0.002


@given(st.integers(1, 40), st.integers(1, 5), st.integers(0, 5))
def test_what_no_insider_knows_is_the_noise_that_was_accounted(nodes, colluders, dropouts):
    run = Run(job(nodes=nodes, trust=secure(colluders, dropouts)), DATA)
    sigma, lanes = run.plan.ledger.training.noise_multiplier, list(run.clients)
    if (unknown := nodes - colluders - dropouts) > 1:
        assert lanes[0].schedule.noise_multiplier ** 2 / nodes * unknown == pytest.approx(sigma**2)
    else:
        assert len(lanes) == nodes and lanes[0].schedule.noise_multiplier == sigma


def test_empty_clients_add_no_share():
    run = Run(job(nodes=30, partition=Dirichlet(0.05), trust=secure()), DATA)
    count = np.count_nonzero(run.plan.sizes)
    assert 2 < count < 30 and run.plan.ledger.training.sharing[:2] == (count, count - 1)


def test_the_ledger_answers_for_each_observer():
    def by_observer(trust):
        settings = job(trust=trust, nodes=4, constraint=Parity(0.02, 0.1))
        ledger = Run(replace(settings, privacy=budget(1.0, accountant="pld")), DATA).plan.ledger
        return ledger, [ledger.epsilon(each) for each in ("outsider", "server", "clients")]

    assert by_observer(Trust())[1] == pytest.approx([1, 1, 1], abs=0.01)
    assert by_observer(SERVER)[1] == pytest.approx([1, math.inf, 1], abs=0.01)
    ledger, found = by_observer(secure(1, 1))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for entry in ledger.entries:  # three shares at the least, of which two make up σ
        more = entry.noise_multiplier * math.sqrt(3 / 2)
        accountant.compose(replace(entry, noise_multiplier=more).event())
    outside = accountant.get_epsilon(1e-5)
    assert found == pytest.approx([outside, outside, 1], rel=0.015) and outside < 0.85
    assert ledger.epsilon() == found[2]


@pytest.mark.parametrize(("trust", "shares"), [(Trust(), 6), (secure(2), 6 / 4), (SERVER, 1)])
class TestTheNoiseThatReachesTheModel:
    """`shares` is its variance, over that of one release of the accounted noise."""

    data = with_blank_inputs(DATA, 3000)

    def noise(self, **changes):
        run = trained(self.data, job(nodes=6, rounds=1, **changes))
        return run.state.weights.reshape(2, -1)[:, 4:-1].std(), run.plan.ledger.training

    def test_of_whole_clients(self, trust, shares):
        found, entry = self.noise(trust=trust, mechanism=ClientLevel(0.5), algorithm=EQUAL)
        assert found == pytest.approx(entry.noise_multiplier * math.sqrt(shares) / 3, rel=0.03)

    def test_of_output_perturbation(self, trust, shares):
        found, entry = self.noise(trust=trust, mechanism=Output(1, 0.5, 0))
        one_row = entry.details["sensitivity"] / 6
        assert found == pytest.approx(entry.noise_multiplier * one_row * shares**0.5, rel=0.03)

    def test_of_statistics_and_recalibration(self, trust, shares):
        settings = job(nodes=6, trust=trust, constraint=Parity(0.02, 0.1))
        (run,) = started(unequal(600), settings)
        (answers,) = run.ask_controllers(run.state)
        sigma = run.plan.ledger.find("statistics").noise_multiplier
        assert answers.pooled_noise == pytest.approx(sigma * math.sqrt(shares))
        for changes in ({}, {"mechanism": Output(1, 0.5, 0)}):
            (run,) = started(DATA, job(nodes=6, trust=trust, calibration="auto", **changes))
            answers = run.clients.ask(Zeros(4000, "calibration"), Public(2))
            noise, told = answers.total, answers.pooled_noise
            sigma = run.plan.ledger.find("calibration").noise_multiplier
            assert told == pytest.approx(sigma * math.sqrt(shares))
            assert noise.std() == pytest.approx(told, rel=0.04)


def test_the_automatic_rate_follows_the_noise_of_all_the_shares():
    def rate(trust):
        settings = job(0.1, nodes=3, trust=trust, automatic=frozenset({"training.lr"}))
        return Run(settings, DATA).job.training.lr

    assert rate(SERVER) / rate(secure()) == pytest.approx(math.sqrt(3 / 2))


@dataclass(frozen=True, kw_only=True)
class UsualRecipe(SecureSum):
    """Shares of σ²/K."""

    def sharing(self, clients):
        return Sharing(clients, clients, clients)


@pytest.mark.parametrize(
    ("trust", "nodes", "fault", "ratio"),
    [
        (UsualRecipe(colluders=1, dropouts=0, steps=10), 2, "honest", math.sqrt(1 / 2)),
        (UsualRecipe(colluders=1, dropouts=0, steps=10), 10, "honest", math.sqrt(9 / 10)),
        (secure(steps=10), 2, "honest", 1),
        (secure(steps=10), 3, "honest", 1),
        (secure(2, 1, steps=10), 6, "honest", 1),
        (SERVER, 3, "honest", 1),
        (secure(2, steps=10), 4, "half the noise", 0.5),
        (secure(2, steps=10), 4, "no noise", 0),
    ],
)
def test_an_insider_who_subtracts_their_share_finds_the_accounted_noise(trust, nodes, fault, ratio):
    settings = {"audit": Canary(4000), "model": Mlp((32,)), "rounds": 5, "batch_size": 256}
    found = audited(job(1.0, nodes=nodes, trust=trust, **settings), synthetic(3000), fault)
    assert found["noise_ratio"] == pytest.approx(ratio, abs=0.02)
    assert found["verdict"] == ("passed" if ratio == 1 else "failed")


@pytest.mark.parametrize("trust", ["secure_sum", "server"])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("algorithm=fedprox", "local steps between two sums"),
        ("algorithm=scaffold", "local steps between two sums"),
        ("algorithm=fairfed", "own message"),
        ("algorithm=local", "own message"),
        ("algorithm.weighting=equal", "own message"),
        ("mechanism=output algorithm.weighting=equal", "own message"),
        ("algorithm.participation=0.5", "own message"),
        ("privacy.budgets.0=1", "own message"),
        ("local_metrics=true", "own message"),
        ("mechanism=objective", "not one Gaussian"),
        ("mechanism=input", "not one Gaussian"),
        ("mechanism=output_paper", "not one Gaussian"),
        ("trust.steps=0", "most steps"),
    ],
)
def test_what_cannot_share_its_noise_is_refused_with_the_reason(trust, line, reason):
    with pytest.raises(FlDpError, match=reason):
        fl_dp.run("model=logistic", f"trust={trust}", *line.split(), "dry_run=true")


def test_trust_is_local_unless_it_is_stated_or_the_mechanism_noises_at_the_server():
    def trusts(*line):
        return fl_dp.sweep("model=logistic", *line, "dry_run=true")["trust"].tolist()

    assert trusts("mechanism=dpsgd,output,client_level") == ["local", "local", "server"]
    assert trusts("mechanism=client_level", "trust=local") == ["local"]
    assert trusts("trust=server", "baselines=true") == ["server"] * 2 + ["local"] * 5


def test_a_client_always_counts_as_a_colluder():
    with pytest.raises(FlDpError, match="knows its own share"):
        fl_dp.run("trust=secure_sum", "trust.colluders=0", "dry_run=true")


def test_traffic_is_what_the_messages_hold():
    def traffic(**changes):
        history = trained(DATA, job(nodes=3, rounds=2, **changes)).state.history
        return [(h["communication/exchanges"], h["communication/bytes"]) for h in history]

    model = 4 * 10  # bytes
    assert traffic() == [(1, 3 * 2 * model), (2, 2 * 3 * 2 * model)]
    assert traffic(trust=secure())[1] == (8, 8 * 3 * 2 * model)
    assert traffic(trust=secure(steps=None))[0][0] == 240 / 16
    counts = 4 * 3 * 2  # of three groups, by prediction
    assert traffic(constraint=Parity(0.02, 0.1))[0] == (2, 3 * (3 * model + counts))
    whole = {"mechanism": ClientLevel(0.5), "algorithm": EQUAL}
    assert traffic(**whole)[0] == traffic()[0]  # a client outside the sample sends its noise
    assert traffic(trust=SERVER, **whole)[0] == (1, 1.5 * 2 * model)


def test_with_too_few_clients_a_secure_sum_is_local_noise_and_says_so(small, capsys):
    runs = fl_dp.sweep(*small, "nodes=2", "trust=local,secure_sum", n_jobs=1)
    assert runs["loss"].nunique() == 1 and "the same as trust=local" in capsys.readouterr().err


@pytest.mark.slow
def test_a_weaker_assumption_is_named_everywhere_and_never_wins(small):
    methods = [{"name": "theirs"}, {"name": "mine", "trust": "server"}]
    runs = fl_dp.sweep(*small, "epsilon=1,3", "nodes=8", methods=methods, n_jobs=1)
    report = fl_dp.report(runs)
    assert set(report.tables["winners"]["lead"]) == {"no rival"}
    for figure in report.figures.values():
        assert "local noise" in figure.get_suptitle() or "trusted server" in figure.get_suptitle()
    assert figures.spoilt(report) == {}
    (legend,) = report.figures["utility_by_epsilon"].subfigs[0].legends
    assert [text.get_text() for text in legend.texts] == ["mine, trusted server", "theirs"]


@pytest.mark.slow
def test_a_release_under_a_secure_sum_states_it(small, tmp_path):
    declared = "dataset.features=[age]", "dataset.bounds.age=[18,70]", "dataset.protected=null"
    declared += "dataset.categories.hired=[no,yes]", "trust=secure_sum", "trust.colluders=2"
    run = fl_dp.run(*small, *declared, "nodes=6", "seed=null", "dataset.schema_share=0.1")
    assert run["privacy.guarantee"].item() == "proved"
    statement = (fl_dp.export(run, tmp_path / "out") / "privacy.md").read_text()
    assert "secure sum" in statement and "2 colluding" in statement

    def privacy_of(run):
        with Store.at(None).open().artifact(run["run_id"].item(), "privacy.json") as file:
            return json.loads(file.read_bytes())

    # A release's card spends the held-out rows' whole budget, against everyone alike.
    assert set(privacy_of(run)["epsilon_against"].values()) == {10}
    privacy = privacy_of(fl_dp.run(*small, *declared, "nodes=6"))
    against = privacy["epsilon_against"]
    assert against["outsider"] == against["server"] < against["clients"] == privacy["epsilon"]
    assert len(privacy["clients"]) == 6 and privacy["sharing"]["honest"] == 4
