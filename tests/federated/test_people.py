"""Where ε protects people, and where blank rows keep their places."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fl_dp
from fl_dp.accounting.budget import automatic_delta
from fl_dp.audits.canary import Canary
from fl_dp.federated.audit import verdict_in
from fl_dp.gate.client import People
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.input import Input
from fl_dp.methods.output import Output
from fl_dp.models.dense import Mlp
from fl_dp.streams import Streams
from tests.builders import budget, job, people, started, synthetic, trained
from tests.gate.stand_ins import next_lanes
from tests.stored import privacy_of

WHO = np.minimum(np.arange(600) // 3, 150)  # the last person has 150 rows
DATA = replace(synthetic(600), person="who", cells=pd.DataFrame({"who": WHO}))
BY_PERSON = replace(budget(), unit="person")


def test_each_round_trains_on_one_row_of_each_person_and_in_time_on_all():
    (run,) = started(DATA, job(privacy=BY_PERSON, nodes=2, rounds=40))
    seen = set()
    for number in range(1, 41):
        lanes = run.clients.lanes(run.broadcast()._replace(number=number))
        rows = np.concatenate([lane.rows for lane in lanes])
        assert sorted(WHO[rows]) == list(range(151))
        seen |= set(rows)
    assert seen >= set(range(450)) and {entry.unit for entry in run.plan.ledger.entries} == {
        "person"
    }
    assert lanes[0].schedule.sample_rate == 16 / len(lanes[0].rows)


@pytest.mark.parametrize("mechanism", [Output(1, 0.5, 0.1), Input(1, 0.2)])
def test_other_mechanisms_and_statistics_read_one_fixed_row_of_each_person(mechanism):
    settings = job(
        privacy=BY_PERSON, mechanism=mechanism, algorithm=FairFed("size", 1, 0.1), nodes=1
    )
    (run,) = started(DATA, settings)
    features = np.full_like(DATA.train.features, np.nan)
    features[run.clients[0].rows] = DATA.train.features[run.clients[0].rows]
    poisoned = replace(DATA, train=replace(DATA.train, features=features))
    assert sorted(WHO[run.clients[0].rows]) == list(range(151))
    np.testing.assert_array_equal(*(trained(d, settings).state.weights for d in (DATA, poisoned)))


@pytest.mark.slow
def test_canaries_that_are_people_pass_and_catch_a_client_that_trains_on_all_their_rows(
    monkeypatch,
):
    settings = job(
        privacy=replace(BY_PERSON, epsilon=20),
        audit=Canary(2000),
        model=Mlp((32,)),
        rounds=6,
        batch_size=256,
    )
    found = trained(DATA, settings).state.history[-1]
    assert verdict_in(found) == "passed" and found["audit/pull_ratio"] == pytest.approx(1, abs=0.15)
    (run,) = started(DATA, settings)
    lanes_of = type(run.clients).lanes

    def with_all_rows(self, broadcast):
        return [
            replace(
                lane,
                rows=rows,
                schedule=replace(lane.schedule, rows=len(rows)),
                # A step is then still divided by the planned size of a batch.
                step=replace(
                    lane.step,
                    lr=lane.step.lr * len(rows) / len(lane.rows),
                    l2=lane.step.l2 * len(lane.rows) / len(rows),
                ),
            )
            for lane in lanes_of(self, broadcast)
            for rows in [self[lane.streams.client].people.rows]
        ]

    monkeypatch.setattr(type(run.clients), "lanes", with_all_rows)
    found = trained(DATA, settings).state.history[-1]
    assert verdict_in(found) == "failed" and found["audit/pull_ratio"] == pytest.approx(4, rel=0.15)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1), st.integers(0, 9))
def test_a_person_gives_a_blank_row_only_if_they_have_no_other(rows, seed):
    who, blank = map(np.array, zip(*rows, strict=True))
    own = People.of(np.arange(len(who)), who, replace(DATA.train, blank=blank))
    taken = own.one_row_each(Streams(seed))
    assert who[taken].tolist() == sorted(set(who))
    assert blank[taken].tolist() == [blank[who == each].all() for each in sorted(set(who))]


@pytest.mark.parametrize(
    "blanks", [np.arange(300) % 3 == 0, np.ones(300, bool)], ids=["some", "all"]
)
@pytest.mark.parametrize(
    "changes", [{}, {"mechanism": Output(1, 0.5, 0.1)}], ids=["dpsgd", "output"]
)
def test_blank_rows_change_no_plan_and_train_nothing(blanks, changes):
    data, settings = synthetic(), job(algorithm=FairFed("size", 1, 0.1), **changes)
    blanked = replace(data, train=replace(data.train, blank=blanks))
    flipped = replace(
        blanked.train, labels=np.where(blanks, 1 - data.train.labels, data.train.labels)
    )
    whole, first, second = (
        trained(d, settings) for d in (data, blanked, replace(data, train=flipped))
    )
    assert not first.failure and first.plan.ledger == whole.plan.ledger
    np.testing.assert_array_equal(first.state.weights, second.state.weights)
    for lane in next_lanes(first):
        assert lane.schedule.batch_size == pytest.approx(16)


@pytest.mark.parametrize(
    ("rows", "delta"), [(1, 1e-5), (99_999, 1e-5), (100_000, 1e-6), (10**6, 1e-7)]
)
def test_the_automatic_delta_is_below_one_over_the_rows(rows, delta):
    assert automatic_delta(rows) == delta


@pytest.mark.slow
def test_every_job_on_a_table_gets_the_same_delta(small):
    runs = fl_dp.sweep("model=logistic", "rounds=1", "nodes=1,3", "decision=argmax,f1", n_jobs=1)
    assert set(runs["privacy.delta"]) == {1e-6}


@pytest.mark.parametrize("column", ["patient_id", "Patient Name"])
def test_a_repeated_identifier_stops_the_run_and_both_ways_on_work(small, column):
    people().assign(**{column: [f"p{row // 5}" for row in range(400)]}).to_csv(
        "people.csv", index=False
    )
    with pytest.raises(fl_dp.FlDpError, match=f"dataset.person={column}.*privacy.unit=row"):
        fl_dp.run(*small)
    by_person, by_row = (
        privacy_of(fl_dp.run(*small, setting)["run_id"].item())
        for setting in ({"dataset.person": column}, "privacy.unit=row")
    )
    assert (by_person["unit"], by_row["unit"]) == ("person", "record")
    assert [sum(c["rows"] for c in each["clients"]) for each in (by_person, by_row)] == [64, 320]
