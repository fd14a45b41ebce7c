"""The estimator of a release's schema, and what it costs."""

import math
from collections import defaultdict

import dp_accounting as events
import numpy as np
import pandas as pd
import pytest
from dp_accounting.pld import PLDAccountant
from scipy.stats import norm

import fl_dp
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import TrainingCells
from fl_dp.federated.trust import Trust
from fl_dp.gate.query import Public
from fl_dp.gate.rows import FixedRows
from fl_dp.gate.sums import bounded_sums, key_counts
from fl_dp.methods.release_schema import ReleaseSchema
from fl_dp.methods.schema_queries import Cells, LeftoverCounts, Leftovers, Vocabulary
from fl_dp.methods.shared_noise import SecureSum, TrustedServer
from fl_dp.streams import Streams
from fl_dp.tracking.store import Store
from tests.builders import people
from tests.stored import privacy_of

UNDECLARED = Declarations({}, {}, {})
SECURE_SUM = SecureSum(steps=None, colluders=1, dropouts=0)


def patients(rows, seed=0):
    generator = np.random.default_rng(seed)
    answers = {f"q{n}": generator.choice(["No", "Yes"], rows, p=[0.7, 0.3]) for n in range(15)}
    return pd.DataFrame(
        {
            **answers,
            "state": generator.choice(["awake", "drowsy", "coma"], rows, p=[0.75, 0.22, 0.03]),
            "temperature": generator.normal(37, 0.6, rows).round(1),
            "cost": generator.lognormal(8, 0.7, rows).round(),
            "smokes": 1 * (generator.random(rows) < 0.1),
            "name": [f"patient {row}" for row in range(rows)],
            "died": 1 * (generator.random(rows) < 0.1),
        }
    )


def estimate(table, declarations=UNDECLARED, seed=0, clients=None, **settings):
    settings = {"neighbours": "add_remove", "nodes": 4} | settings
    estimator = ReleaseSchema(1.0, 1e-5, streams=Streams(seed), **settings)
    held_out, training = table[: len(table) // 5], table[len(table) // 5 :]
    others = TrainingCells(training.drop(columns="died"), training[["died"]], clients)
    inputs, labels = held_out.drop(columns="died"), held_out[["died"]]
    return estimator(inputs, labels, declarations, "", others), estimator


@pytest.mark.parametrize("seed", range(4))
def test_three_thousand_rows_keep_their_columns_and_classes(seed):
    table = patients(3000, seed)
    found, _ = estimate(table, seed=seed, trust=SECURE_SUM)
    assert [name for name, features in found.features.items() if not features] == ["name"]
    assert sorted(found.names["died"]) == ["0", "1"]
    assert found.features["q0"][0].values == ("no", "yes")
    assert found.level_shares["q0"]["no"] == pytest.approx(0.7, abs=0.12)
    assert (found.features["smokes"][0].low, found.features["smokes"][0].high) == (0, 1)
    for name in ("temperature", "cost"):
        (number,), column = found.features[name], table[name]
        assert column.between(number.low, number.high).mean() > 0.93
        assert abs(number.centre - column.mean()) < column.std()
        assert 0.5 < number.scale / column.std() < 4


def test_a_rare_level_survives_in_a_larger_table_and_nothing_of_a_few_rows_does():
    table = patients(15_000)
    table.loc[:4, ["state", "cost"]] = "Atlantis", 1e9
    found, _ = estimate(table)
    assert found.features["state"][0].values == ("awake", "coma", "drowsy")
    assert found.features["cost"][0].high < 1e5


def test_declared_bounds_hold_and_get_a_centre_and_declared_categories_their_shares():
    declared = Declarations({"temperature": (0, 45)}, {"state": ["awake", "coma"]}, {})
    table = patients(8000)[["temperature", "state", "died"]]
    found, _ = estimate(table, declared)
    (number,) = found.features["temperature"]
    assert (number.low, number.high) == (0, 45) and number.centre == pytest.approx(37, abs=0.5)
    assert found.level_shares["state"] == pytest.approx({"awake": 0.75, "coma": 0.03}, abs=0.03)
    (number,) = estimate(table, declared, centres_declared=False)[0].features["temperature"]
    assert number.centre == 22.5


def test_the_training_rows_pay_only_where_their_counts_help():
    table = patients(3000)
    assert estimate(table)[0].training_share == 0.15
    many = np.arange(2400) % 60
    assert estimate(table, clients=many)[0].training_share == 0
    assert estimate(table, clients=many, trust=SECURE_SUM)[0].training_share == 0.15
    assert estimate(patients(150_000)[["q0", "died"]])[0].training_share == 0


@pytest.mark.parametrize("neighbours", ["add_remove", "replace"])
@pytest.mark.parametrize("trust", [Trust(), SECURE_SUM, TrustedServer(steps=None)], ids=str)
def test_the_noise_that_each_party_draws_adds_up_to_its_entry(monkeypatch, trust, neighbours):
    drawn, generator = defaultdict(list), Streams.generator

    class Watched:
        def __init__(self, streams, purpose):
            self.client, self.real = streams.client, generator(streams, purpose)
            self.integers = self.real.integers

        def normal(self, mean, std, size):
            drawn[self.client].append(std)
            return self.real.normal(mean, std, size)

    monkeypatch.setattr(Streams, "generator", lambda *named: Watched(*named))
    declared = Declarations({}, {"q0": ["no", "yes"]}, {})
    found, estimator = estimate(patients(6000), declared, trust=trust, neighbours=neighbours)
    # A replaced row moves a count by √2. The one plain sum gets more noise than that needs.
    precision = {
        party: (2 if neighbours == "replace" else 1) * sum(std**-2 for std in stds)
        for party, stds in drawn.items()
    }
    # Of the noise in a sum over 4 clients, an insider knows 3 parts under local trust, or 1.
    of_sums = precision.pop(0) * {"local": 4, "secure_sum": 4 / 3, "server": 1}[trust.name]
    of_held_out = precision.pop(-1)
    assert len(precision) == (0 if trust.trusts_server else 4)
    of_a_client = of_sums + max(precision.values(), default=0)
    entries = estimator.entry, estimator.training_entry(found.training_share)
    for spent, entry in zip((of_held_out, of_a_client), entries, strict=True):
        least = 0.999 if neighbours == "add_remove" else 0.85
        assert least < spent * entry.noise_multiplier**2 < 1 + 1e-9
        accountant = PLDAccountant().compose(events.GaussianDpEvent(spent**-0.5))
        assert accountant.get_epsilon(0.9 * entry.delta) < entry.epsilon * 1.001


def test_the_thresholds_expose_a_lone_row_with_no_more_than_their_delta(monkeypatch):
    """From the least count of a class that passes when no noise is given."""
    asked = []

    class Silent:
        def normal(self, mean, std, size):
            asked.append(std)
            return np.zeros(size)

    monkeypatch.setattr(Streams, "generator", lambda *_: Silent())
    rows = pd.DataFrame({"a": np.repeat([f"text {n}" for n in range(200)], range(200)), "b": 1})
    estimator = ReleaseSchema(1.0, 1e-5, "add_remove", Streams(0))
    fewest = min(int(t[5:]) for t in estimator(rows, rows[["a"]], UNDECLARED, "").names["a"])
    keys_of_a_row_and_its_replacement = 2 * (1 + 2 * 2)
    chance = keys_of_a_row_and_its_replacement * norm.sf((fewest - 1) / asked[0])
    assert 0.05 < chance / estimator.entry.delta <= 0.1


def test_one_row_moves_the_counts_of_its_many_words_by_1():
    words = pd.DataFrame(np.random.default_rng(0).choice(list("abcd"), (30, 5)), dtype=object)
    words = words.add_prefix("c")
    rows, found = Cells(words, words, words), {name: ["a"] for name in words}
    within = LeftoverCounts(found=found, vocabulary=list("abc"))

    def counts(query, some):
        if query is within:
            return pd.Series(
                bounded_sums(query, FixedRows(0, some).select(query, Public(0)), {})[0]
            )
        return key_counts(query, some)

    beyond = Leftovers(exposure=0, found=found)
    for query in (Vocabulary(exposure=0, columns=list(words)), beyond, within):
        moved = [
            math.hypot(*counts(query, rows).sub(counts(query, rows[others]), fill_value=0))
            for others in ~np.eye(30, dtype=bool)
        ]
        assert max(moved) < 1 + 1e-6 and np.median(moved) == pytest.approx(1, abs=1e-3)


AS_A_RELEASE = "dataset.split=coins", "dataset.schema=private", "epsilon=2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", ["calibration=none", "constraint=parity", "trust=secure_sum", "algorithm=newton"]
)
def test_training_rows_pay_for_the_schema_and_the_training_within_their_budget(small, more):
    people(3000).to_csv("people.csv", index=False)
    settings = [each for each in small if more != "algorithm=newton" or each != "rounds=3"]
    privacy = privacy_of(fl_dp.run(*settings, *AS_A_RELEASE, more)["run_id"].item())
    client = privacy.get("together") or privacy["clients"][0]
    accountant, schema = PLDAccountant(value_discretization_interval=1e-3), client["schema"]
    for entry in (client, *(each for each in client.values() if isinstance(each, dict))):
        once = events.GaussianDpEvent(entry["noise_multiplier"])
        if entry["sample_rate"] < 1:
            once = events.PoissonSampledDpEvent(entry["sample_rate"], once)
        accountant.compose(once, entry["steps"])
    assert 1.96 < accountant.get_epsilon(1e-5 - schema["threshold_delta"]) <= 2.001
    assert 1.98 < privacy["epsilon"] <= 2 and privacy["delta"] == pytest.approx(1e-5)
    assert privacy["schema"]["epsilon"] == pytest.approx(1.6)


@pytest.mark.slow
def test_validation_rows_pay_for_the_schema_and_the_first_round_has_its_cost(small):
    people(3000).to_csv("people.csv", index=False)
    decided = "decision=f1", "decision.private=true"
    run = fl_dp.run(*small, "rounds=40", *AS_A_RELEASE, *decided)["run_id"].item()
    privacy = privacy_of(run)
    by_rows = {entry["rows"]: entry for entry in privacy["ledger"]}
    assert sorted(by_rows["validation"]["purposes"]) == ["schema", "thresholds"]
    assert by_rows["validation"]["epsilon"] <= 2
    first = Store.at(None).curve(run, "privacy/epsilon")[1]
    assert first > privacy["clients"][0]["schema"]["epsilon"]


@pytest.mark.slow
def test_a_mechanism_that_cannot_compose_jointly_keeps_its_whole_budget(small):
    people(3000).to_csv("people.csv", index=False)
    run = fl_dp.run(*small, *AS_A_RELEASE, "privacy.accountant=rdp")["run_id"].item()
    assert "schema" not in privacy_of(run)["clients"][0]
