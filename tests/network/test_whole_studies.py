"""Over TLS on 127.0.0.1."""

import os
import pickle
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
import yaml

from fl_dp.network.endpoint import CoordinatorFile
from fl_dp.network.files import SiteFile
from fl_dp.network.site import Site
from fl_dp.network.transport import GrpcLink, serve
from fl_dp.network.wire import Message
from tests.network.sites import STUDY, approve, coordinator, path_of, settings_of, trial
from tests.processes import command_here, free_port, started, wait_until

NETWORK = Path("trial/coordinator/coordinator.yaml")


@contextmanager
def calling(file, answer):
    stop = threading.Event()
    link = GrpcLink(CoordinatorFile.read(NETWORK))
    thread = threading.Thread(target=serve, args=(file, answer, stop.is_set))
    thread.start()
    try:
        yield link
    finally:
        stop.set()
        link.close()
        thread.join()


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_site_runs_no_code_that_a_coordinator_sends():
    trial(port=free_port(), names="a")
    site, terms = Site(SiteFile.read(path_of("a"))), coordinator(names="a").terms.model_dump()
    Path("app.py").write_text(code := "open('ran', 'w')")
    named = terms | {"settings": terms["settings"] | {"model._target_": "app.Model"}}
    with calling(site.file, site.answer) as link:
        for sent in (pickle.dumps(Touch()), code.encode(), Message(named).packed()):
            assert "refusal" in Message.of(link.exchange({"a": sent})["a"]).head
        assert Message.of(link.exchange({"a": Message(terms).packed()})["a"]).head["sizes"] == [
            240,
            60,
        ]
    assert not Path("ran").exists()


def messages(name):
    with closing(sqlite3.connect(f"trial/sites/{name}/ledger.db")) as base:
        return base.execute("SELECT COUNT(*) FROM messages").fetchone()[0]


@pytest.mark.slow
def test_killed_processes_go_on_when_they_are_back():
    trial(port=free_port(), names="ab")
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | {"rounds": 150}))
    approve(settings_of({"rounds": 150}), "ab")
    lead = "fl_dp", "coordinate", "study.yaml", "--network", NETWORK
    with ExitStack() as stack:
        a, b, first = (
            stack.enter_context(started(*line))
            for line in (*(("fl_dp", "site", path_of(name), "--once") for name in "ab"), lead)
        )
        wait_until(lambda: messages("b"))
        b.kill()
        reached = messages("b")
        b = stack.enter_context(started("fl_dp", "site", path_of("b"), "--once"))
        wait_until(lambda: messages("b") > reached + 1)
        first.kill()
        first.wait()  # until its port is free
        assert messages("b") < 150
        assert "has finished" in command_here(*lead[1:]).stdout
        assert a.wait(60) == b.wait(60) == 0
    assert messages("a") == messages("b") > 150
    assert "b has spent ε = 2 of 5" in command_here("site", path_of("b"), "--spent").stdout


@pytest.mark.slow
def test_the_four_hospitals_train_to_a_proved_export(real_data):
    script = Path(__file__).parents[2] / "examples" / "real_sites" / "run.sh"
    given = os.environ | {"PORT": str(free_port()), "PYTHON": sys.executable}
    subprocess.run([script, real_data / "heart"], env=given, check=True, timeout=400)
    said = Path("model/privacy.md").read_text()
    assert "ε = 3 and" in said and "secure sum" in said and "forced" not in said
