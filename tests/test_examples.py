import re
import runpy
import shutil
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from sklearn.datasets import load_breast_cancer

import fl_dp
from tests.processes import command, command_here

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.slow


def test_the_study_of_ones_own(small, capsys):
    runpy.run_path(str(EXAMPLES / "own_study.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("['no' 'yes']\n")
    results = fl_dp.load_results("synthetic_patients")
    assert (
        len(results) == 5 and set(results["engine"]) == {"lanes"} and set(results["nodes"]) == {3}
    )


def test_parts_from_outside_the_package_run_and_a_change_to_them_reruns(small, monkeypatch, capsys):
    shutil.copytree(EXAMPLES / "plugins", ".", dirs_exist_ok=True)
    line = "-m", "--config-dir", "conf", "experiment=my_study", "hydra.launcher.n_jobs=1"
    assert command(*line).returncode == 0
    results = fl_dp.load_results("my_study")
    assert sorted(results["mechanism"]) == ["none", "rounded", "rounded"]
    assert results["accuracy"].max() > 0.9
    rows = load_breast_cancer(as_frame=True).frame
    tumours = runpy.run_path("my_parts.py")["Tumours"]
    data = tumours(target="target", positive=results["dataset.positive"][0]).load()
    found = fl_dp.load_model(results.iloc[0]).predict_proba(rows.drop(data.cells.index))
    assert results["misses"][0] == np.sum((data.test.labels == 1) & (found[:, 1] <= 0.5))

    Path("my_parts.py").write_text(Path("my_parts.py").read_text().replace("np.sqrt", "np.cbrt"))
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        fl_dp.sweep("experiment=my_study", "nodes=3", config_dir="conf", n_jobs=1)
    finally:
        sys.modules.pop("my_parts", None)
    assert "3 finished" in capsys.readouterr().out
    assert len(np.unique(fl_dp.load_results("my_study")["job.code"])) == 4


def test_published_methods_are_swept_against_dp_sgd_and_pass_their_audits():
    shutil.copytree(EXAMPLES / "plugins", ".", dirs_exist_ok=True)
    for name in ("global_adapt", "low_pass", "top_k"):
        text = Path(f"{name}.py").read_text()
        assert len(text.splitlines()) < 40 and re.findall(r"fl_dp\.\w+", text) == ["fl_dp.extend"]
    line = "-m", "--config-dir", "conf", "experiment=against_dpsgd", "hydra.launcher.n_jobs=1"
    smaller = "dataset.train_rows=9000", "model.hidden=[8]", "audit.canaries=400"
    done = command_here(*line, "rounds=4", "epsilon=4", *smaller)
    assert done.returncode == 0, done.stderr
    assert "the fused kernels run no clip rule" in done.stdout + done.stderr
    results = fl_dp.load_results("against_dpsgd").set_index(["mechanism", "algorithm"])
    assert len(results) == 9 and set(results["audit.verdict"]) == {"passed"}
    assert results["privacy/epsilon"].between(3.96, 4).all() and results["roc_auc"].nunique() == 9
    assert results["privacy/epsilon"].drop("dp_ftrl", level=0).nunique() == 1
    assert results["roc_auc"].min() > 0.75
    on_tensor = results.index[results["engine"] == "tensor"]
    assert set(results.index) - set(on_tensor) == {("dpsgd", "fedavg"), ("dpsgd", "top_k")}
    sent = results["communication/bytes"]["dpsgd"]
    # A model goes down in each of the 4 rounds, and once more to be recalibrated.
    assert sent["top_k"] / sent["fedavg"] == pytest.approx((5 + 4 * 2 * 0.05) / 9, abs=0.01)


def test_the_notebook_goes_from_a_dataframe_to_a_report(tmp_path, monkeypatch):
    for folder in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(folder, str(tmp_path / folder))
    notebook = nbformat.read(Path(__file__).parents[1] / "examples" / "from_a_table.ipynb", 4)
    NotebookClient(notebook, timeout=600).execute()
    assert "image/png" in notebook.cells[-1].outputs[-1].data
    costs = pd.read_csv("reports/census_by_sex/cost_of_privacy.csv").set_index("epsilon")
    assert costs["roc_auc"][0.5] < costs["roc_auc"][5] and (costs["seeds"] == 3).all()
