"""Each test has a folder and a store of its own. All share one cache, unless they ask for another.

The libraries are imported late: under pytest-xdist this file is also read by the process that only
hands out the tests, and the workers wait for it.
"""

import gc
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

_ROOT = Path(__file__).parent.parent

# Read when a library is loaded, here and in every process that a test starts.
os.environ.update({f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")})
# Hypothesis takes seconds to make its tables of Unicode, and keeps them in the working folder.
os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(_ROOT / ".hypothesis"))
gc.set_threshold(100_000)

# These files hold the longest tests. One that started last would leave the other workers idle.
_FIRST = (
    "tests/evaluation/test_intervals.py",
    "tests/exporting/test_neighbours.py",
    "tests/engines/test_check.py",
    "tests/engines/test_compiling.py",
    "tests/network/test_whole_studies.py",
    "tests/network/test_across_a_network.py",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection():
    import absl.logging
    import torch

    # Hydra's logging closes every handler, and absl's would then close pytest's capture.
    absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(_FIRST))


@pytest.fixture(scope="session", autouse=True)
def _libraries_are_not_garbage():
    """Spare each collection the million objects that the imports made."""
    gc.freeze()
    yield
    gc.unfreeze()  # Triton would list its uncollected objects as leaks


@pytest.fixture(scope="session", autouse=True)
def _one_cache(tmp_path_factory):
    """The accountant's answers and the empty store are worked out once, for all the workers."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FL_DP_CACHE", str(folder / "cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _commits_do_not_wait_for_the_disk():
    from sqlalchemy import Engine, event

    @event.listens_for(Engine, "connect")
    def unsynced(link, _):
        if isinstance(link, sqlite3.Connection):
            link.execute("PRAGMA synchronous=OFF")


@pytest.fixture(scope="session", autouse=True)
def _packaged_settings_are_composed_once():
    """Hydra takes longer to compose them than a small job takes to train. A user's folder of
    settings is still read anew each time."""
    from fl_dp import launch
    from fl_dp.config.composing.composer import Composer

    new = Composer.standalone
    packaged = new()

    def folders(loader):
        return [source.full_path() for source in loader.get_sources()]

    def standalone(config_dir=None):
        return packaged if config_dir is None else new(config_dir)

    def for_the_command_line(loader, overrides):
        if overrides or folders(loader) != folders(packaged.loader):
            return Composer(loader, overrides)
        return packaged

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Composer, "standalone", staticmethod(standalone))
        patch.setattr(launch, "Composer", for_the_command_line)
        yield


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, tmp_path_factory, monkeypatch):
    from fl_dp.engines.select import placements

    monkeypatch.chdir(tmp_path)
    separator = os.pathsep if os.getenv("PYTHONPATH") else None
    monkeypatch.setenv("PYTHONPATH", str(_ROOT), prepend=separator)  # workers import tests.*
    placements.cache_clear()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))  # a site's memory
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """For a test that looks into the cache, or would leave something untrue there."""
    monkeypatch.setenv("FL_DP_CACHE", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FL_DP_DATA"):
        pytest.skip("FL_DP_DATA does not name a folder of the public datasets")
    return Path(os.environ["FL_DP_DATA"])


@pytest.fixture(scope="session")
def _empty_store(tmp_path_factory, _one_cache):
    from fl_dp.tracking.store import _create_sqlite

    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    _create_sqlite(file)
    return file


@pytest.fixture
def small(tmp_path, _empty_store):
    """The settings of a quick job on a synthetic table, with a new store in the working folder."""
    from tests.builders import people

    shutil.copy(_empty_store, tmp_path)
    people().to_csv("people.csv", index=False)
    table = ["dataset=table", "dataset.path=people.csv", "dataset.target=hired"]
    quick = ["model=logistic", "nodes=3", "rounds=3", "device=cpu", "forecast=false"]
    return [*table, "dataset.protected=sex", *quick]


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but their files stay empty, since rendering one takes a second."""
    from matplotlib.figure import Figure

    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: Path(file).touch())
