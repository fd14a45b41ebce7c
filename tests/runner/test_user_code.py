"""A change in any of the user's code that a job can reach makes it another job."""

import importlib
import json
import linecache
import sys
import types
from pathlib import Path

import pytest

import fl_dp
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.build import build
from fl_dp.config.jobs.user_code import UserCode
from fl_dp.errors import FlDpError
from fl_dp.runner.stored import user_files

PLUG_IN = """
from dataclasses import dataclass
import numpy as np
from fl_dp.extend import Partition
{first}

@dataclass(frozen=True)
class Dealt(Partition):
    def count(self, data, nodes):
        {inside}
        return clients()

    def owners(self, data, nodes, generator):
        return np.arange(len(data.train)) % nodes
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write files that can be imported, and forget their modules afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_files(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        importlib.invalidate_caches()

    yield write_files
    forget()


def forget():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def files_of(**assignment):
    return list(user_files(build(Composer.standalone(), assignment)))


def test_a_changed_helper_reruns_the_job_and_an_unrelated_file_does_not(small, write):
    def run():
        row = fl_dp.run(*small, "partition._target_=my_part.Dealt").iloc[0]
        return row["run_id"], row["nodes"]

    part = PLUG_IN.format(first="from my_helper import clients", inside="")
    write({"my_part.py": part, "my_helper.py": "def clients(): return 2", "my_other.py": "x = 1"})
    first = run()
    write({"my_other.py": "x = 2"})
    assert run() == first and first[1] == 2
    write({"my_helper.py": "def clients(): return 4"})
    with pytest.raises(FlDpError, match=r"my_helper.py has changed since this session imported it"):
        run()
    forget()
    assert run()[1] == 4


@pytest.mark.parametrize(
    ("first", "inside"),
    [
        ("from my_tools.deep.count import clients", ""),
        ("", "from my_tools.deep import count"),
        ("", "import my_tools.deep.count"),
        ("import importlib", "importlib.import_module('my_tools.deep.count')"),
    ],
)
def test_imports_are_followed_through_packages_and_cycles(write, first, inside):
    write(
        {
            "my_part.py": PLUG_IN.format(first=first, inside=inside),
            "my_tools/__init__.py": "",
            "my_tools/deep/count.py": "from .. import last\nclients = 2",
            "my_tools/last.py": "def never():\n import my_part, my_missing, pandas",
            "my_tools/unused.py": "",
        }
    )
    reached = ["my_part.py", "my_tools/__init__.py", "my_tools/deep/count.py", "my_tools/last.py"]
    assert files_of(**{"partition._target_": "my_part.Dealt"}) == reached
    assert ("my_tools" in sys.modules) == first.startswith("from")


def test_a_models_and_a_losss_files_count_and_built_in_parts_have_none(write):
    net = "import my_sizes\nfrom torch import nn\nclass Net(nn.Linear): pass"
    write({"my_net.py": net, "my_sizes.py": "", "my_loss.py": "def loss(scores, labels): ..."})
    by_name = {"model": "custom", "model._target_": "my_net.Net", "training.loss": "my_loss.loss"}
    assert files_of(**by_name) == ["my_loss.py", "my_net.py", "my_sizes.py"]
    assert files_of() == files_of(model="cnn") == []


def test_an_installed_package_is_the_users_only_if_it_came_from_a_folder(write, monkeypatch):
    origin = json.dumps({"url": Path.cwd().as_uri(), "dir_info": {}})
    write(
        {
            "my_part.py": "import my_local, my_library\nclass Part: pass",
            "site-packages/my_local.py": "",
            "site-packages/my_library.py": "",
            "site-packages/my_local-1.dist-info/RECORD": "my_local.py,,\n",
            "site-packages/my_local-1.dist-info/direct_url.json": origin,
        }
    )
    monkeypatch.syspath_prepend(Path.cwd() / "site-packages")
    code = UserCode.reached_by([importlib.import_module("my_part").Part])
    assert list(code.files) == ["my_local.py", "my_part.py"]


CELL = """
import my_helper
SIGN = 1
OPTIONS = {"power": 2}
epsilons = [1]
def scaled(x):
    return [SIGN * v ** OPTIONS["power"] for v in x]
class Part:
    def value(self, x):
        import my_late
        return my_helper.shift + scaled(x)
"""


def test_in_a_notebook_only_what_the_part_uses_counts(write, monkeypatch):
    def texts(cell):
        main = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        name = f"<cell {hash(cell)}>"
        monkeypatch.setitem(linecache.cache, name, (0, None, cell.splitlines(True), name))
        forget()
        exec(compile(cell, name, "exec"), vars(main))
        return UserCode.reached_by([main.Part]).texts([main.Part])

    write({"my_helper.py": "shift = 1", "my_late.py": "x = 1"})
    first = texts(CELL)
    assert texts(CELL.replace("epsilons = [1]", "epsilons = [1, 10]")) == first
    for change in [("SIGN = 1", "SIGN = -1"), ('"power": 2', '"power": 3'), ("* v", "/ v")]:
        assert texts(CELL.replace(*change)) != first
    write({"my_helper.py": "shift = 2"})
    second = texts(CELL)
    write({"my_late.py": "x = 2"})
    assert first != second != texts(CELL)
