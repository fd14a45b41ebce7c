import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from fl_dp.engines.select import placements
from tests.builders import people

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = str(Path(__file__).parent.parent)  # workers import tests.*
    monkeypatch.setenv("PYTHONPATH", root, prepend=os.pathsep if os.getenv("PYTHONPATH") else None)
    placements.cache_clear()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("FL_DP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FL_DP_DATA"):
        pytest.skip("FL_DP_DATA does not name a folder of the public datasets")
    return Path(os.environ["FL_DP_DATA"])


@pytest.fixture(scope="session")
def _empty_store(tmp_path_factory):
    from fl_dp.tracking.store import _create_sqlite

    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FL_DP_CACHE", str(file.parent))
        _create_sqlite(file)
    return file


@pytest.fixture
def small(tmp_path, _empty_store):
    """The settings of a quick job on a synthetic table, with a new store in the working folder."""
    shutil.copy(_empty_store, tmp_path)
    people().to_csv("people.csv", index=False)
    table = ["dataset=table", "dataset.path=people.csv", "dataset.target=hired"]
    return [*table, "dataset.protected=sex", "model=logistic", "nodes=3", "rounds=3", "device=cpu"]
