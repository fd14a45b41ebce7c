"""What 625961c stored opens whole, and its jobs keep their ids and their numbers.

The archive holds a store and two real sites on synthetic tables, with throw-away keys. Its
expected.json has what the release found:

- `seeded` and `secret`: finished runs, by name.
- `interrupted`: jobs that were stopped after two of four rounds, as the release then finished them
  in a copy of the store.
- `ledgers`: each site's charges. One study finished, and the sites were killed during a second.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.tracking.formats import has_unfinished_earlier_job
from fl_dp.tracking.runs import ATTEMPT_TAG, REVISION_TAG
from fl_dp.tracking.store import Store
from tests.processes import command
from tests.release.archives import assert_same_record, checkpoints, unpacked
from tests.stored import artifact, privacy_of

pytestmark = pytest.mark.slow

SEEDED = [
    "additive",
    "survival",
    "regression",
    "text",
    "text with a private schema",
    "personal",
    "trees",
    "folds",
    "private thresholds",
    "constraint",
    "secure sum",
    "private schema",
    "output",
    "input",
    "client level",
]


@pytest.fixture
def stored():
    return unpacked("625961c")


def run(job, *more):
    """Run a job's command, with that release's values of the defaults that have changed since."""
    settings, params = job["settings"].split(), Store.at(None).run(job["run_id"]).params
    if params["model"] == "additive":
        settings = ["model.smoothing=0.03", "training.local_epochs=1", *settings]
    if params["algorithm"] == "mr_mtl":
        settings = ["algorithm.strength=1", *settings]
    return fl_dp.run(*settings, *more)["run_id"].item()


def assert_close(found, expected, where=""):
    """Compare nested JSON, numbers to 1e-4. A later version may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where}/{key}"
            assert_close(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for place, value in enumerate(expected):
            assert_close(found[place], value, f"{where}/{place}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-7), where
    else:
        assert found == expected, where


def assert_same_predictions(run_id, expected):
    rows = pd.read_csv("synthetic.csv").head(8)
    for method, values in expected.get("predictions", {}).items():
        predict = getattr(fl_dp.load_model(run_id), method)
        predicted = predict(rows, seed=0) if method == "predict" else predict(rows)
        if isinstance(values[0], str):
            assert predicted.tolist() == values
        else:
            np.testing.assert_allclose(predicted, values, 1e-4, 1e-5, err_msg=method)
    for client, values in expected.get("predictions_by_client", {}).items():
        predicted = fl_dp.load_model(run_id, client=client).predict_proba(rows)
        np.testing.assert_allclose(predicted, values, 1e-4, 1e-5, err_msg=client)


def assert_as_released(run_id, expected):
    assert_same_record(run_id, expected, atol=1e-5)
    assert_close(privacy_of(run_id)["ledger"], expected["privacy"]["ledger"], "ledger")
    model = json.loads(artifact(run_id, "model/model.json").read_bytes())
    assert_close(model["encoding"], expected["encoding"], "encoding")
    assert_same_predictions(run_id, expected)


def test_every_run_and_model_opens(stored):
    assert list(stored["seeded"]) == SEEDED
    experiments = "fl_dp", "fl_dp releases", "real sites"
    results = pd.concat(map(fl_dp.load_results, experiments)).set_index("run_id")
    by_round = pd.concat(fl_dp.load_results(name, by_round=True) for name in experiments)
    for name, expected in (stored["seeded"] | stored["secret"]).items():
        run_id, curves = expected["run_id"], expected["curves"]
        last = {key: curve[-1] for key, curve in curves.items() if curve[-1] < 1e308}
        assert results.loc[run_id, list(last)].to_dict() == pytest.approx(last), name
        rounds = by_round["round"][by_round["run_id"] == run_id]
        assert len(rounds) == len(curves["privacy/epsilon"]), name
        assert_same_predictions(run_id, expected)
        if name != "trees":
            folder = artifact(run_id, "model")
            assert fl_dp.load_model(folder).epsilon == expected["privacy"]["epsilon"], name
    with pytest.raises(fl_dp.FlDpError, match="only a reference"):
        fl_dp.load_model(stored["seeded"]["trees"]["run_id"])


def test_each_experiment_has_a_report(stored, unrendered):
    for name in ("fl_dp", "fl_dp releases", "real sites"):
        assert fl_dp.report(name, figures="frontier").page.exists()


def test_the_finished_jobs_are_recognised(stored):
    shutil.copy("synthetic.csv", "copy.csv")
    for name, expected in stored["seeded"].items():
        assert run(expected) == run(expected, "dataset.path=copy.csv") == expected["run_id"], name
        settings = artifact(expected["run_id"], "config.yaml")
        assert fl_dp.run(settings)["run_id"].item() == expected["run_id"], name


@pytest.mark.parametrize("name", SEEDED)
def test_a_seeded_job_gives_the_same_numbers_again(stored, name):
    expected = stored["seeded"][name]
    again = run(expected, "tracking.experiment=again")
    assert again != expected["run_id"]
    assert_as_released(again, expected)
    held_out, released = (
        pd.read_parquet(artifact(run_id, "predictions.parquet"))
        for run_id in (again, expected["run_id"])
    )
    pd.testing.assert_frame_equal(
        held_out[list(released)], released, check_dtype=False, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("name", ["seeded", "seeded with folds", "secret"])
def test_an_interrupted_job_goes_on_in_its_run(stored, name):
    expected, before = stored["interrupted"][name], checkpoints()
    stopped = fl_dp.load_results(by_round=True).query("status == 'KILLED'")
    assert stopped["round"][stopped["run_id"] == expected["run_id"]].tolist() == [1, 2]
    assert run(expected) == expected["run_id"]
    assert_as_released(expected["run_id"], expected)
    others = {file: content for file, content in before.items() if file.stem != expected["job_id"]}
    assert len(others) == len(before) - 1 and checkpoints() == others
    assert guarantees_of(expected["run_id"]) == {expected["privacy"]["guarantee"]}
    # Were the run marked as a new one, a second interruption would change its schema's noise.
    assert REVISION_TAG not in Store.at(None).run(expected["run_id"]).tags


def test_a_finished_release_is_exported_again_without_training(stored):
    release, on_sites = stored["secret"]["release"], stored["secret"]["real sites"]
    simulation = stored["seeded"][release["of"]]
    for place, exported in enumerate([simulation, release, on_sites]):
        folder = fl_dp.export(exported["run_id"], f"model-{place}")
        statement = (folder / "privacy.md").read_text("utf-8")
        assert "forced" not in statement and (folder / "model.pt2").exists()
    assert Path("model-0/curves.csv").read_bytes() == Path("model-1/curves.csv").read_bytes()
    assert fl_dp.load_results("fl_dp releases")["run_id"].tolist() == [release["run_id"]]


def guarantees_of(run_id, experiment="fl_dp"):
    """Return the guarantee of a run's row, of its model, and of its downloaded artifacts."""
    row = fl_dp.load_results(experiment).set_index("run_id").loc[run_id]
    models = fl_dp.load_model(run_id), fl_dp.load_model(artifact(run_id, ""))
    return {row["privacy.guarantee"], *(model.privacy["guarantee"] for model in models)}


@pytest.mark.parametrize(
    ("name", "fault"),
    [("secret text", "share the noise"), ("secret input", "which rows are blank")],
)
def test_a_run_that_leaked_is_not_proved_and_is_trained_anew_for_an_export(stored, name, fault):
    leaked = stored["secret"][name]["run_id"]
    assert privacy_of(leaked)["guarantee"] == "proved"
    assert guarantees_of(leaked) == {"simulated"}
    forced = (fl_dp.export(leaked, "forced", force=True) / "privacy.md").read_text("utf-8")
    assert "export was forced" in forced and fault in forced

    assert "forced" not in (fl_dp.export(leaked, "anew") / "privacy.md").read_text("utf-8")
    earlier, anew = fl_dp.load_results("fl_dp releases")["run_id"]
    assert guarantees_of(anew, "fl_dp releases") == {"proved"}
    assert guarantees_of(earlier, "fl_dp releases") == {"proved"}
    lone = shutil.copytree(artifact(anew, "model"), "lone")
    assert fl_dp.load_model(Path(lone)).privacy["guarantee"] == "proved"


@pytest.mark.parametrize("name", ["secret text", "secret input"])
def test_a_job_that_leaked_is_not_skipped_for_its_earlier_run(stored, name):
    leaked = stored["secret"][name]
    # Beside a seeded job with the same parts, whose id has no need to change.
    both = fl_dp.sweep(*leaked["settings"].split(), "seed=0,null", "dataset.schema=private")
    _, anew = both["run_id"]
    assert anew == run(leaked) != leaked["run_id"]
    assert guarantees_of(anew) == {"proved"} and guarantees_of(leaked["run_id"]) == {"simulated"}


def test_an_interrupted_job_that_leaked_starts_again_and_its_checkpoint_stays(stored):
    leaked, before = stored["interrupted"]["secret text"], checkpoints()
    anew = run(leaked)
    assert anew != leaked["run_id"] and checkpoints() == before
    assert Store.at(None).run(leaked["run_id"]).status == "KILLED"
    (column,) = json.loads(artifact(anew, "model/model.json").read_bytes())["encoding"][
        "embeddings"
    ]
    assert not np.isclose(column["centre"], leaked["encoding"]["embeddings"][0]["centre"]).any()


def test_the_folder_of_a_model_alone_shows_whether_its_centre_leaked(stored):
    for name, guarantee in (("secret text", "simulated"), ("release", "proved")):
        lone = shutil.copytree(artifact(stored["secret"][name]["run_id"], "model"), name)
        assert fl_dp.load_model(Path(lone)).privacy["guarantee"] == guarantee


def test_a_finished_job_whose_run_is_not_proved_is_never_exported_unforced(stored):
    settings = stored["secret"]["secret input"]["settings"].split()
    fl_dp.export(None, "first", *settings)
    _, run_id = fl_dp.load_results("fl_dp releases")["run_id"]
    Store.at(None).client.delete_tag(run_id, REVISION_TAG)
    with pytest.raises(fl_dp.FlDpError, match=r"(?s)which rows are blank.*rerun=true"):
        fl_dp.export(None, "second", *settings)
    assert fl_dp.export(None, "second", *settings, "rerun=true").exists()


@pytest.mark.parametrize("change", ["finished", "marked", "other attempt", "damaged", "deleted"])
def test_an_earlier_job_counts_as_unfinished_only_while_it_can_go_on(stored, change):
    job, leaked = stored["interrupted"]["secret"], stored["interrupted"]["secret text"]
    store, params = Store.at(None).open(), job["params"]
    assert has_unfinished_earlier_job(store, params)
    assert has_unfinished_earlier_job(store, {"seed": "null", "dataset.schema": "private"})
    assert not has_unfinished_earlier_job(store, params | {"epsilon": "7"})
    assert not has_unfinished_earlier_job(store, leaked["params"])
    assert not has_unfinished_earlier_job(Store.at(None, "fl_dp releases"), params)

    checkpoint = store.state / f"{job['job_id']}.npz"
    if change == "finished":
        store.client.set_terminated(job["run_id"])
    elif change == "marked":
        store.set_tags(job["run_id"], {REVISION_TAG: "2"})
    elif change == "other attempt":
        store.set_tags(job["run_id"], {ATTEMPT_TAG: "another"})
    elif change == "damaged":
        checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    else:
        checkpoint.unlink()
    assert not has_unfinished_earlier_job(store, params)


def test_a_killed_sites_ledger_shows_all_that_it_spent(stored):
    expected, folder = stored["ledgers"]["north"], Path("trial/sites/north")
    assert (folder / "ledger.db-wal").stat().st_size  # which alone holds the unfinished study
    shown = command("site", str(folder / "site.yaml"), "--spent").stdout
    assert len(expected["charges"]) == 3
    for charge in expected["charges"]:
        words = charge["study"][:8], charge["part"], charge["rows"], f"{charge['epsilon']:.3g}"
        assert re.search(r"\s+".join(map(re.escape, words)), shown)
    total = expected["total"]
    assert f"north has spent ε = {total['epsilon']:.3g} of 6, and δ = {total['delta']:.3g}" in shown
    with closing(sqlite3.connect(folder / "ledger.db")) as ledger:
        assert ledger.execute("SELECT COUNT(*) FROM messages").fetchone() == (expected["messages"],)
