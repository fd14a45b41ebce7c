from dataclasses import replace

import numpy as np
import pytest

import fl_dp
from fl_dp.data.partitions import Dirichlet
from fl_dp.data.sources.table import Table
from fl_dp.methods.local import Local
from tests.builders import job, people, started, synthetic, trained

DATA = synthetic()


def test_each_client_goes_on_from_its_own_model_and_is_scored_on_its_own_rows():
    settings = job(rounds=3, partition=Dirichlet(1))
    (plain,) = started(DATA, settings)
    models = [plain.state.weights] * 3
    for number in (1, 2, 3):
        lanes = plain.clients.lanes(plain.broadcast()._replace(number=number))
        models = plain.engine.train(
            [replace(x, start=w) for x, w in zip(lanes, models, strict=True)]
        )
    done = trained(DATA, replace(settings, algorithm=Local("size")))
    np.testing.assert_allclose(done.state.weights, models, atol=1e-6)
    rows = zip(done.owners, DATA.test.features, strict=True)
    guesses = [done.architecture.scores(models[client], row[None]).argmax() for client, row in rows]
    assert done.state.history[-1]["accuracy"] == pytest.approx(np.mean(guesses == DATA.test.labels))
    largest = np.argmax([len(lane.rows) for lane in lanes])
    np.testing.assert_allclose(done.models(done.state, 3).shared, models[largest], atol=1e-6)


@pytest.mark.slow
def test_the_worst_clients_accuracy_is_on_its_own_held_out_rows(small):
    rows = people()
    rows.loc[rows["site"] == "south", "hired"] = np.where(rows["score"] > 2300, "no", "yes")[
        rows["site"] == "south"
    ]
    rows.to_csv("people.csv", index=False)
    by_site = *small, "partition=column", "partition.column=site", "rounds=30", "training.lr=0.5"
    runs = fl_dp.sweep(*by_site, "mechanism=none", "algorithm=fedavg,local", n_jobs=1)
    held_out = rows.drop(Table(path="people.csv", target="hired").load().cells.index)
    right = held_out["hired"] == fl_dp.load_model(runs.iloc[0]).predict(held_out)
    shared, alone = runs["clients/accuracy_min"]
    assert shared == pytest.approx(right.groupby(held_out["site"]).mean().min())
    assert shared < 0.6 and alone > 0.75
