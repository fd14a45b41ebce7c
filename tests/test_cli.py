import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fl_dp
from tests.processes import command, in_process


@pytest.mark.slow
def test_the_main_job_on_the_real_census():
    done = command("-m", "epsilon=1,10,100", "device=cpu")
    assert done.returncode == 0 and "python -m fl_dp ui" in done.stdout
    assert "\x1b" not in done.stdout and all(
        line.startswith("Warning: privacy.delta") for line in done.stderr.splitlines()
    )
    results = fl_dp.load_results().sort_values("epsilon")
    assert list(results["name"]) == ["ε=1", "ε=10", "ε=100"]
    assert results["f1"].min() >= 0.35
    assert (results["privacy/epsilon"] / results["epsilon"]).between(0.99, 1).all()
    assert all(f"{f1:.3f}" in done.stdout for f1 in results["f1"])
    assert fl_dp.run(nodes=1, mechanism="none", device="cpu")["f1"].item() >= 0.45


@pytest.mark.slow
def test_help_shows_the_groups_and_loads_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "fl_dp", "--help"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (
        "partition: auto, column, dirichlet" in done.stdout and "-m epsilon=1,10,100" in done.stdout
    )
    assert not {"numpy", "torch", "mlflow"} & set(done.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_command_with_nothing_to_run_loads_nothing_slow(small, flags):
    fl_dp.run(*small)
    code = "import sys, fl_dp.cli; fl_dp.cli.main(); print(*sys.modules, file=sys.stderr)"
    line = [sys.executable, "-c", code, *small, *flags]
    done = subprocess.run(line, capture_output=True, text=True)
    assert ("nothing was run" if flags else "1 skipped") in done.stdout
    assert "fl_dp.cli" in done.stderr.split()
    assert not {"torch", "mlflow", "numba", "scipy.optimize"} & set(done.stderr.split())


@pytest.mark.slow
def test_a_command_that_has_loaded_triton_ends_quietly():
    pytest.importorskip("triton")
    code = "import triton, fl_dp.cli; fl_dp.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


SLOW = pytest.mark.slow
NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("epsilon=1,0", "epsilon=0"),
        pytest.param("nodes=2,321", "only 320 training rows", marks=SLOW),
        ("partition=idd", "iid"),
        pytest.param("training.class_weights=[1,2,3]", "in this order: no, yes", marks=SLOW),
        pytest.param("hydra.launcher.n_jobs=0", "n_jobs", marks=SLOW),
        pytest.param("tracking.uri=sqlite:///people.csv", "cannot be used", marks=SLOW),
        pytest.param("device=cpu,cuda", "no GPU", marks=[NO_GPU, SLOW]),
    ],
)
def test_a_bad_setting_stops_the_sweep_before_any_job(small, monkeypatch, capsys, setting, message):
    assert in_process(monkeypatch, "-m", *small, setting) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) <= 8
    assert not Path("mlartifacts").exists()


@pytest.mark.slow
def test_a_failed_job_is_listed_and_makes_the_exit_status_one(small, monkeypatch, capsys):
    settings = "training.lr=0.1,1e30", "training.l2=1", "hydra.launcher.n_jobs=1"
    assert in_process(monkeypatch, *small, *settings) == 1
    assert "Failed: lr=1e+30: round 1: the weights diverged" in capsys.readouterr().out


@pytest.mark.slow
def test_a_dry_run_lists_the_jobs_and_touches_nothing(monkeypatch, capsys):
    assert in_process(monkeypatch, "experiment=amiri2022", "--dry-run", "-m", "seed=7") == 0
    assert len(capsys.readouterr().out.splitlines()) == 21
    assert in_process(monkeypatch, "--cfg", "job", "mechanism=none") == 0
    assert "lr: auto" in capsys.readouterr().out and not list(Path().iterdir())


@pytest.mark.slow
def test_a_preset_skips_a_dataset_that_cannot_be_had(small, real_data, monkeypatch, capsys):
    narrow = "seed=0", "nodes=2", "rounds=1", "epsilon=1", "training.local_epochs=1"
    preset = "-m", "experiment=pustozerova2023", "hydra.launcher.n_jobs=1", *narrow
    assert in_process(monkeypatch, *preset, "dataset.path=absent") == 3
    loans = real_data / "loan" / "accepted_sample_2000.csv.gz"
    assert in_process(monkeypatch, *preset, f"dataset.path={loans}") == 0
    assert "Skipping 4 jobs. dataset=purchase" in capsys.readouterr().err
    assert list(fl_dp.load_results("pustozerova2023")["dataset"]) == ["loan"] * 4
