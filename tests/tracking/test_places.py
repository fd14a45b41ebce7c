"""Stores wherever people keep them."""

import os
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from urllib.request import urlopen
from zipfile import ZipFile

import numpy as np
import pytest

import fl_dp
from fl_dp.tracking.store import Store
from tests.builders import people
from tests.processes import free_port, listening, started
from tests.stored import artifact

pytestmark = pytest.mark.slow


def assert_the_ui_has_their_models(runs):
    with started("fl_dp", "ui", "--port", port := free_port()):
        listening(port)
        for run in runs:
            address = f"http://127.0.0.1:{port}/get-artifact?run_uuid={run}&path=model/model.json"
            with urlopen(address) as answer:
                assert b"classes" in answer.read()


def within(folder):
    Path(folder).mkdir()
    shutil.copy("people.csv", folder)
    return chdir(folder)


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_store_is_whole_where_it_now_is(small, how):
    with within("study"):
        (first,) = fl_dp.run(*small)["run_id"]
    how("study", "else%20where?")
    before = set(Path("study").rglob("*"))
    with chdir("else%20where?"):
        runs = fl_dp.sweep(*small, seed=[0, 1], n_jobs=1)["run_id"].tolist()
        assert runs[0] == first and all(artifact(run, "model").is_dir() for run in runs)
        assert set(Path("../study").rglob("*")) == {".." / path for path in before}
        shutil.rmtree("../study", ignore_errors=True)
        assert_the_ui_has_their_models(runs)


def test_a_store_of_the_first_release_works_in_the_ui_where_it_is_unpacked():
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    assert_the_ui_has_their_models(folder.name for folder in Path("mlartifacts").iterdir())


def test_a_store_that_a_server_made_works_without_it(small):
    with within("cluster"):
        shutil.copy("../mlflow.db", "mlflow.db")
        line = "--backend-store-uri", "sqlite:///mlflow.db", "--workers", 1
        quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with started("mlflow", "server", *line, "--port", port := free_port(), **quiet):
            listening(port)
            fl_dp.run(*small, f"tracking.uri=http://127.0.0.1:{port}")
    with chdir(shutil.move("cluster", "home")):
        runs = fl_dp.sweep(*small, seed=[0, 1], n_jobs=1)["run_id"].tolist()
        assert [len(fl_dp.load_model(run).predict(people(3))) for run in runs] == [3, 3]
        assert_the_ui_has_their_models(runs)


@pytest.mark.parametrize("name", ["my%20study", "why?", "a#b c+é", "100%"])
def test_a_folders_name_is_no_part_of_an_address(small, name):
    with within(name):
        before = set(Path("..").iterdir())
        run = fl_dp.run(*small)
        assert artifact(run["run_id"].item(), "model").is_dir()
        assert set(Path("..").iterdir()) == before
        typed = f"sqlite:///{Path.cwd()}/mlflow.db"
    assert len(fl_dp.load_model(run).predict(people(3))) == 3
    assert len(fl_dp.load_results({"tracking.uri": typed})) == 1


@pytest.mark.parametrize("name", ["my%20study", "why?"])
def test_a_studys_store_may_be_in_a_new_folder_below_one_of_any_name(small, name):
    Path(name).mkdir()
    Path(name, "s.yaml").write_text("tracking: {uri: 'sqlite:///out/mlflow.db'}\nreport: false")
    run = fl_dp.run(Path(name, "s.yaml"), *small)
    assert Path(name, "out", "mlartifacts", run["run_id"].item()).is_dir()
    assert Path(name, "out", "mlflow.db").is_file()


def test_the_options_of_an_address_are_no_part_of_the_files_name(small):
    fl_dp.run(*small, {"tracking.uri": "sqlite:///mlflow.db?timeout=60"})
    assert [file.name for file in Path().glob("mlflow.db*")] == ["mlflow.db"]
    assert len(fl_dp.load_results()) == 1
    assert Store.at("sqlite:///mlflow.db?timeout=60").uri.endswith("/mlflow.db?timeout=60")


def test_a_model_that_numpy_2_0_stored_opens(small):
    (run,) = fl_dp.run(*small)["run_id"]
    expected, file = (
        fl_dp.load_model(run).predict_proba(people(3)),
        artifact(run, "model/weights.npz"),
    )
    with ZipFile(file, "a") as archive, archive.open("allow_pickle.npy", "w") as member:
        np.save(member, False)
    np.testing.assert_array_equal(fl_dp.load_model(run).predict_proba(people(3)), expected)


@contextmanager
def postgres():
    """Its server refuses to run as root."""
    programs = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    if not programs[0]:
        pytest.skip("PostgreSQL is not installed")
    user, port = {"user": "nobody"} if os.geteuid() == 0 else {}, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "nobody")

        def run(program, *arguments):
            line = [Path(programs[0]).with_name(program), "-D", "data", *arguments]
            subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL, **user)

        run("initdb", "-U", "fl_dp", "-E", "UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "-l", "log", "start")
        try:
            yield f"postgresql+psycopg://fl_dp@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


def test_a_store_on_postgresql_takes_long_names_resumes_and_reports(small, capsys):
    methods = [{"name": "m" * 100}, {"name": "n", "mechanism": "none"}]
    widths = {"model": "mlp", "model.hidden": [[2] * 120, [3]]}
    with postgres() as uri:
        for _ in range(2):
            runs = fl_dp.sweep(*small, methods, widths, {"tracking.uri": uri}, n_jobs=1)
        assert "4 skipped" in capsys.readouterr().out and runs["name"].str.len().max() == 250
        assert runs["privacy/epsilon"].max() == np.inf
        assert len(fl_dp.load_model(runs.iloc[1]).predict(people(3))) == 3
        assert len(fl_dp.report(runs, figures="convergence").tables["results"]) == 4
