from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import fl_dp
from fl_dp.arrays import fetch
from fl_dp.data.partitions import Dirichlet, Iid
from fl_dp.data.splitting.folds import MOST_FOLDS, folds_of
from fl_dp.errors import FlDpError
from fl_dp.federated import rounds
from fl_dp.federated.run import Run
from fl_dp.federated.scoring import Scorer
from fl_dp.methods.input import Input
from fl_dp.methods.local import Local
from fl_dp.methods.rate_constraint import Parity
from fl_dp.methods.shared_noise import TrustedServer
from tests.builders import job, people, started, synthetic, trained

PLAIN = synthetic(rows=240)
DATA = replace(PLAIN, test=PLAIN.train, folds=np.arange(240) % 3)
BY_SITE = "partition=column", "partition.column=site"


def scores(run):
    return Scorer(run, run.engine).predictions(run)[1]["score"]


def stored(run):
    return pd.read_parquet(f"mlartifacts/{run['run_id'].item()}/artifacts/predictions.parquet")


@given(st.lists(st.integers(0, 80), min_size=6, max_size=300), st.sampled_from([2, 5, "clients"]))
def test_a_unit_stays_in_one_fold_and_no_fold_is_empty(units, setting):
    units = np.array([*units, *range(100, 105)])
    folds, count = folds_of(setting, units % 2, units, 0), len(set(units))
    assert pd.Series(folds).groupby(units).nunique().max() == 1
    assert set(folds) == set(range(min(count, MOST_FOLDS) if setting == "clients" else setting))


def test_every_fold_gets_each_stratums_share():
    strata = np.random.default_rng(0).integers(7, size=500)
    counts = pd.crosstab(strata, folds_of(5, strata, np.arange(500), 0))
    assert (counts.max(axis=1) - counts.min(axis=1)).max() == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"calibration": "auto", "constraint": Parity(0.02, 0.1)},
        {"calibration": "auto"},
        {"algorithm": Local("size")},
        {"trust": TrustedServer(steps=3)},
        {"mechanism": Input(1, 0.2)},
    ],
)
def test_no_rows_label_reaches_the_model_that_scores_it(changes):
    flipped = replace(DATA.train, labels=DATA.train.labels ^ (DATA.folds == 1))
    before, after = (
        scores(trained(replace(DATA, train=rows), job(50.0, **changes)))
        for rows in (DATA.train, flipped)
    )
    np.testing.assert_array_equal(before[DATA.folds == 1], after[DATA.folds == 1])
    assert (before != after)[DATA.folds != 1].mean() > 0.9


def test_a_fold_is_the_job_on_the_other_folds_rows():
    run = trained(DATA, settings := job(calibration="auto"))

    class Outside(Iid):
        def deal(self, data, nodes, generator):
            return [rows[DATA.folds[rows] != 2] for rows in run.dealt]

    alone = trained(replace(DATA, folds=None), replace(settings, partition=Outside()))
    np.testing.assert_allclose(scores(run)[DATA.folds == 2], scores(alone)[DATA.folds == 2], 1e-4)
    assert run.state.history[-1]["roc_auc"] == pytest.approx(
        roc_auc_score(DATA.test.labels, scores(run))
    )


def test_folds_share_one_engine_call_and_go_on_from_a_checkpoint(monkeypatch):
    settings = job(rounds=3, constraint=Parity(0.02, 0.1))
    (run,) = started(DATA, settings)
    honest, calls = run.engine.train, []
    monkeypatch.setattr(
        run.engine, "train", lambda lanes: calls.append(len(lanes)) or honest(lanes)
    )
    next(rounds.train([run], run.engine))
    assert calls == [3 * (3 + 1)]
    again = Run(settings, DATA, replace(run.state, memory=fetch(run.whole_memory)))
    list(rounds.train([again], run.engine))
    np.testing.assert_array_equal(scores(again), scores(trained(DATA, settings)))


def test_simulated_clients_get_held_out_rows_of_their_own_mix():
    data = replace(PLAIN, test=synthetic(rows=5000).train)
    run = Run(job(nodes=4, partition=Dirichlet(0.3)), data)
    for label in (0, 1):
        trained_on = [np.sum(data.train.labels[rows] == label) for rows in run.dealt]
        scored_on = np.bincount(run.owners[data.test.labels == label], minlength=4)
        np.testing.assert_allclose(
            scored_on / scored_on.sum(), trained_on / np.sum(trained_on), atol=0.04
        )


@pytest.mark.slow
def test_each_row_is_scored_once_unless_something_was_chosen_on_it(small):
    rows = stored(fl_dp.run(*small, "dataset.folds=4"))
    assert sorted(rows["row"]) == list(range(400)) and set(rows["fold"].value_counts()) == {100}
    run = fl_dp.run(*small, "dataset.folds=4", "dataset.validation_fraction=0.25", "decision=f1")
    assert len(stored(run)) == stored(run)["row"].nunique() == 300
    rows = stored(fl_dp.run(*small, *BY_SITE, "dataset.folds=clients"))
    assert rows["site"].tolist() == people()["site"][rows["row"]].tolist()
    assert pd.crosstab(rows["site"], rows["fold"]).astype(bool).sum().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("dataset.folds=1", "from 2 to"),
        ("dataset.folds=clients", "name the clients' column"),
        ("dataset.folds=3 seed=null", "for a study"),
        ("dataset.folds=3 audit=membership", "no model trains on"),
        ("dataset.folds=3 local_metrics=true", "no model trains on"),
    ],
)
def test_what_folds_cannot_do_is_refused(small, line, reason):
    with pytest.raises(FlDpError, match=reason):
        fl_dp.run(*small, *line.split())


@pytest.mark.slow
def test_the_terminal_tells_of_lost_sites_and_lost_categories(small, capsys):
    table = people(1200).assign(site=lambda t: "s" + (t.index % 30).astype(str), state="alert")
    table.loc[table.index % 2 == 0, "state"] = "drowsy"
    table.loc[table["site"].isin(["s1", "s2", "s3"]), "state"] = "unconscious"
    table.loc[table["site"] == "s0", "hired"] = None
    table.to_csv("people.csv", index=False)
    run = fl_dp.run(*small, *BY_SITE, "dataset.hold_out=clients", "dataset.log_counts=true")
    told, held_out = capsys.readouterr(), sorted(set(stored(run)["site"]))
    assert f"held out whole: {', '.join(held_out)}" in told.out
    assert "30 sites. 1 has no usable row and 6 have been set aside whole, so 23 train" in told.out
    assert "state: many training rows have" in told.err and "'unconscious' (8.7%)" in told.err
