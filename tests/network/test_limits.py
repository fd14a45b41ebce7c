"""No accident with files, folders or processes lets a site spend more than its limit."""

import shutil
import sqlite3
from contextlib import chdir, closing
from pathlib import Path

import pytest

import fl_dp
from fl_dp.errors import FlDpError, StoppedError
from fl_dp.network.files import SiteFile
from fl_dp.network.ledger_file import LedgerFile, start_ledger
from fl_dp.network.site import Site
from fl_dp.network.site_commands import accept_restored, approve_study, new_ledger, show_log
from fl_dp.network.spending import Charge, Spending
from fl_dp.network.trial import make_trial
from fl_dp.network.wire import RefusalError
from tests.network.sites import (
    Direct,
    Killed,
    Stopping,
    coordinator,
    edit,
    path_of,
    run,
    settings_of,
    table,
    trial,
)

LEDGER = Path("trial/sites/a/ledger.db")
SUMMED = {"trust": "secure_sum", "trust.steps": 4}


def stopped_after(requests, changes=()):
    with pytest.raises(Killed):
        run(link := Stopping(requests), changes)
    return link


def test_a_plain_copy_of_a_running_sites_ledger_has_every_charge():
    trial()
    link = stopped_after(1)
    shutil.copy(LEDGER, "backup.db")
    with closing(LedgerFile(Path("backup.db"))) as backup:
        assert Spending(backup, 5, 1).total()[0] == link.spent()[0] == pytest.approx(2, rel=0.01)


def test_an_older_ledger_is_noticed_and_can_go_on_only_with_what_it_lacks_charged():
    trial()
    shutil.copy(LEDGER, "backup.db")
    run(Direct())
    shutil.copy("backup.db", LEDGER)
    with pytest.raises(FlDpError, match=r"older copy.*spent 2"):
        Direct()
    accept_restored(path_of("a"))
    assert Direct().spent() == pytest.approx([2] * 3, rel=0.01)


def test_where_the_machine_cannot_tell_what_a_copy_lacks_the_operator_must():
    trial()
    with pytest.raises(FlDpError, match="--lost EPSILON DELTA"):
        accept_restored(path_of("a"))
    accept_restored(path_of("a"), lost=[4, 1e-5])
    assert Direct().spent() == [4, 0, 0]


def test_a_ledger_restored_on_a_new_machine_is_named_before_any_mask_is_used_twice(monkeypatch):
    trial()
    stopped_after(2, SUMMED)
    shutil.copy(LEDGER, "backup.db")
    stopped_after(7, SUMMED)
    shutil.copy("backup.db", LEDGER)
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("new machine").resolve()))
    with pytest.raises(FlDpError, match=r"a's ledger has 2 .* has 7\. .* restored"):
        run(link := Direct(), SUMMED)
    assert not any(reply.arrays for _, _, reply in link.sent)


@pytest.mark.parametrize("other", [{"epsilon": 2.0}, {"delta": 1e-5}, {"terms": "f" * 63 + "0"}])
def test_a_charge_stands_only_for_the_very_same_terms_and_cost(other):
    start_ledger(Path("ledger.db"))
    with closing(LedgerFile(Path("ledger.db"))) as ledger:
        spending, charge = Spending(ledger, 5, 1), Charge("s", "p", "r", 1.0, 0.0, "", "f" * 64)
        spending.charge(charge)
        with pytest.raises(RefusalError, match="other terms"):
            spending.charge(charge._replace(**other))


def test_terms_go_by_all_of_sha_256():
    trial()
    (terms,) = stopped_after(1).sites["a"].spending.charges()["terms"]
    assert len(bytes.fromhex(terms)) == 32


@pytest.mark.parametrize("table", ["a.csv", "moved.csv"])
def test_a_new_trial_keeps_the_ledger_of_a_table_that_has_one(table):
    trial()
    run(Direct())
    shutil.copy("a.csv", "moved.csv")
    limits = {"epsilon": 5, "delta": 1e-4}
    paths = make_trial(Path("new"), {"x": Path(table)}, "127.0.0.1:1", limits, {"unit": "row"})
    assert Site(SiteFile.read(paths["x"])).spending.total()[0] == pytest.approx(2, rel=0.01)
    shutil.rmtree("trial")
    with pytest.raises(FlDpError, match="which is gone"):
        make_trial(Path("newer"), {"x": Path(table)}, "127.0.0.1:1", limits, {"unit": "row"})


def test_a_site_does_not_start_on_an_empty_ledger_beside_one_that_was_charged():
    trial()
    run(Direct())
    edit("a", None, ledger="empty.db")
    with pytest.raises(FlDpError, match="Name that one as `ledger`"):
        new_ledger(path_of("a"))
    start_ledger(Path("trial/sites/a/empty.db"))
    with pytest.raises(FlDpError, match="would start again from nothing"):
        Direct()


def test_a_coordinator_in_another_folder_cannot_make_the_sites_pay_twice():
    trial()
    stopped_after(2)
    link = Direct()
    Path("elsewhere").mkdir()
    with chdir("elsewhere"), pytest.raises(FlDpError, match="the folder that it began in"):
        coordinator(approved=False).agree(link)
    assert run(link).finished and link.spent() == pytest.approx([2] * 3, rel=0.01)
    with pytest.raises(FlDpError, match="add --again"):
        approve_study(path_of("a"), settings_of())


def test_a_site_must_state_its_unit_and_offers_no_column_by_default():
    trial()
    edit("a", "table", unit=None)
    with pytest.raises(FlDpError, match="must say what ε protects"):
        Direct()
    edit("a", "table", unit="row")
    edit("a", None, limits={"epsilon": 5, "delta": 1e-4})
    with pytest.raises(FlDpError, match="It offers no column 'ill', 'x'"):
        run(Direct())


def test_a_ledger_that_cannot_grow_stops_the_site_with_a_sentence_and_nothing_is_sent():
    trial()
    own = coordinator({"model": "mlp"})
    study = own.agree(link := Direct())
    base = link.sites["a"].ledger.base
    base.execute(f"PRAGMA max_page_count = {base.execute('PRAGMA page_count').fetchone()[0]}")
    with pytest.raises(StoppedError, match=r"disk is full.*Free some space"):
        own.train(study, link)
    assert not any(reply.arrays for _, _, reply in link.sent)


def test_a_ledger_keeps_that_an_answer_left_but_not_the_answer_once_it_is_saved(capsys):
    trial()
    run(Direct())
    with closing(sqlite3.connect(LEDGER)) as base:
        counts = base.execute("SELECT count(*), count(answer) FROM messages").fetchone()
    assert counts[0] > 3 and counts[1] == 0
    capsys.readouterr()
    show_log(path_of("a"))
    log = capsys.readouterr().out
    lines = "approved the study", "127.0.0.1:1 proposed", "Charged ε = 2", '"gradients" 3 time(s)'
    assert all(line in log for line in (*lines, "sizes, 240 and 60", "has finished"))


@pytest.mark.slow
def test_a_study_can_be_finished_without_a_site_that_never_returns(tmp_path):
    trial(2000)
    with pytest.raises(FlDpError, match="no saved round"):
        coordinator().finish_early()
    stopped_after(2)
    stored = coordinator().finish_early()
    assert stored.finished and stored.tags["sites.rounds_done"] == "2 of 3"
    rows = table(500, 9)
    assert (fl_dp.load_model(stored.id).predict(rows) == rows["ill"].astype(str)).mean() > 0.7
    said = (fl_dp.export(stored.id, tmp_path / "out") / "privacy.md").read_text()
    assert "ε = 2 and" in said and "after 2 of 3 rounds" in said
    assert "after 2 of 3 rounds" in fl_dp.report("fl_dp").page.read_text()
