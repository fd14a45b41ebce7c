"""What a site does with a coordinator that fails, or that does not follow the protocol."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_dp.errors import FlDpError
from fl_dp.gate.training import TrainingGate
from fl_dp.network.ledger_file import FINISHED, LedgerFile, start_ledger
from fl_dp.network.spending import Charge, Spending
from fl_dp.network.wire import Message, RefusalError
from tests.network.sites import Direct, Killed, approve, coordinator, edit, run, settings_of, trial


@pytest.fixture
def joined():
    trial()
    study = coordinator().agree(link := Direct())
    return link, study


def told(site, head, **arrays):
    return Message.of(site.answer(Message(head, arrays).packed()))


def training(study, round=1, value=0.0, step=0):
    head = {"query": "gradients", "round": round, "step": step}
    return Message(head, {"weights": np.full(study.plan.weights, value)}).packed()


@pytest.mark.parametrize(
    "settings",
    [
        {"model._target_": "pathlib.Path"},
        {"model": "custom"},
        {"dataset.path": "b.csv"},
        {"dataset.target": "${oc.env:HOME}"},
        {"dataset.categories": {"_target_": ["os.getcwd"]}},
        {"seed": 0},
        {"algorithm._target_": "pathlib"},
        {"algorithm": "../mechanism/none"},
        {"algorithm.weighting": "${oc.env:HOME}"},
        {"algorithm.unknown": 1},
        {"mechanism": "none"},
        {"epsilon": float("inf")},
        {"epsilon": 6},
        {"privacy.noise_multiplier": 0.01},
        {"privacy.delta": 0.1},
        {"trust": "server"},
        {"dataset.features": ["x", "secret"]},
    ],
)
def test_a_site_refuses_other_settings_and_then_releases_nothing(joined, settings):
    (link, study), terms = joined, joined[1].terms.model_dump()
    site, proposed = link.sites["a"], terms["settings"] | settings
    approve(proposed, "a")  # which must not be enough
    assert "refusal" in told(site, terms | {"settings": proposed}).head
    assert b"refusal" in site.answer(training(study)) and link.spent() == [0, 0, 0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mechanism": "output"}, "mechanism=output"),
        ({"algorithm": "mr_mtl"}, "algorithm=mr_mtl"),
        ({"algorithm": "finetune"}, "algorithm=finetune"),
        ({"algorithm.participation": 0.5}, "algorithm.participation=0.5"),
        ({"privacy.clipping": "adaptive"}, "privacy.clipping=adaptive"),
        ({"trust": "secure_sum", "trust.dropouts": 1}, "trust.dropouts=1"),
        ({"epsilon": float("inf")}, "only with DP"),
        ({"constraint": "parity"}, "dataset.protected"),
        (
            {"dataset.target": "days", "dataset.event": "gone"},
            "a refused. It offers no column 'gone'",
        ),
        ({"trust": "secure_sum"}, "c refused. It does not accept trust=secure_sum"),
        ({"epsilon": 4}, "b refused. With this study it would have spent ε = 4"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_spent(changes, cause):
    trial()
    edit("b", "limits", epsilon=3)
    edit("c", "limits", trust=["local"])
    with pytest.raises(FlDpError, match=cause):
        run(link := Direct(), changes)
    assert link.spent() == [0, 0, 0]


def test_a_site_is_told_of_another_version_and_of_strangers_in_a_sum(joined, capsys):
    site, terms = joined[0].sites["a"], joined[1].terms.model_dump()
    assert "the coordinator 0.0" in told(site, terms | {"version": "0.0"}).head["refusal"]
    assert "the coordinator 0.0" in capsys.readouterr().err
    terms |= {"sites": ["a", "y", "z"], "settings": terms["settings"] | {"trust": "secure_sum"}}
    assert "no key of 'y'" in told(site, terms).head["refusal"]


def test_a_repeated_request_gets_the_same_answer_even_after_a_restart(joined):
    link, study = joined
    first = link.sites["a"].answer(training(study))
    again = link.started("a")
    again.answer(link.greeting)
    assert b"refusal" not in first and again.answer(training(study)) == first
    for other in (
        {"value": 1.0},
        {"round": 4},
        {"round": 0},
        {"step": 1},
        {"round": True},
        {"round": 2, "value": np.nan},
    ):
        assert b"refusal" in again.answer(training(study, **other))
    assert again.spending.total()[0] == pytest.approx(2, rel=0.01)


def test_a_study_cannot_go_on_with_other_terms_or_another_table(joined):
    link, study = joined
    link.sites["a"].answer(training(study))
    terms = study.terms.model_dump()
    longer = terms | {"settings": terms["settings"] | {"rounds": 9}}
    approve(longer["settings"], "a")
    assert "other terms" in told(link.sites["a"], longer).head["refusal"]
    pd.read_csv("a.csv").assign(x=0).to_csv("a.csv", index=False)
    assert "has changed" in told(link.started("a"), terms).head["refusal"]
    approve(settings_of(), "a")
    assert "another table" in told(link.started("a"), terms).head["refusal"]


def test_studies_add_up_to_the_limit_and_a_lost_ledger_is_not_an_empty_one():
    trial()
    run(Direct())
    run(link := Direct(), {"rounds": 2})
    assert link.spent() == pytest.approx([4] * 3, rel=0.01)
    with pytest.raises(FlDpError, match="limits are ε = 5"):
        run(Direct(), {"rounds": 4})
    with pytest.raises(FlDpError, match="No new ledger"):
        start_ledger(ledger := Path("trial/sites/a/ledger.db"))
    ledger.unlink()
    with pytest.raises(FlDpError, match="spent is unknown"):
        Direct()


@given(st.lists(st.tuples(st.sampled_from("st"), st.sampled_from("abc"), st.floats(0.1, 2))))
def test_no_order_of_requests_exceeds_the_limit(tmp_path_factory, requests):
    start_ledger(path := tmp_path_factory.mktemp("ledger") / "ledger.db")
    spending, answered = Spending(LedgerFile(path), 3, 1), {}
    for study, part, epsilon in requests:
        charge = Charge(study, part, "held-out" if part == "c" else "training", epsilon, 0, "", "")
        try:
            spending.charge(charge)
        except RefusalError:
            continue
        answered.setdefault((study, part), epsilon)
    cost = [[answered.get((study, part), 0) for part in "abc"] for study in "st"]
    assert spending.total()[0] == pytest.approx(sum(max(a + b, c) for a, b, c in cost))
    assert spending.total()[0] <= 3 + 1e-6
    spending.ledger.close()


def test_an_error_that_rows_may_have_caused_is_never_sent_and_is_charged(joined, monkeypatch):
    def fail(*_):
        raise FlDpError("Ms Example's cell is odd")

    monkeypatch.setattr(TrainingGate, "lane", fail)
    with pytest.raises(FlDpError, match="cell is odd"):
        joined[0].sites["a"].answer(training(joined[1]))
    assert joined[0].started("a").spending.total()[0] == pytest.approx(2, rel=0.01)


@given(
    st.binary(max_size=60) | st.just(pickle.dumps(Path)) | st.just(b'[{}, [["w", "O", [1]]]]\n1234')
)
def test_bytes_that_are_no_message_are_refused(content):
    with pytest.raises(RefusalError):
        Message.of(content)


class Failing(Direct):
    """At every fifth exchange the coordinator dies as it waits, and one site starts afresh."""

    count = 0

    def exchange(self, requests):
        self.count += 1
        if self.count % 5 == 0 and b"query" in requests["a"] and requests["a"] not in self.seen:
            self.seen.add(requests["a"])
            super().exchange({name: requests[name] for name in "ab"})
            self.sites["b"] = self.started("b")
            raise Killed
        return super().exchange(requests)


@pytest.mark.slow
def test_a_run_goes_on_after_any_failure_and_no_release_is_made_twice():
    trial()
    link, stored = Failing(), None
    link.seen = set()
    while not stored:
        try:
            stored = run(link, {"trust": "secure_sum", "trust.steps": 4})
        except Killed:
            continue
    answers = {}
    for name, request, reply in (each for each in link.sent if each[2].arrays):
        key = name, *request.head.values()
        assert answers.setdefault(key, reply.packed()) == reply.packed()
    assert len(link.seen) > 2 and len(answers) == 3 * (3 * 4 + 8 + 3)
    assert link.spent() == pytest.approx([2] * 3, rel=0.01)
    assert len(coordinator().store.runs_so_far()) == 1


def test_the_log_ends_a_study_after_the_charges_of_the_same_second(tmp_path):
    start_ledger(tmp_path / "ledger.db")
    ledger = LedgerFile(tmp_path / "ledger.db")
    ledger.note("study", "Proposed.")
    ledger.base.execute("INSERT INTO charges (study, part) VALUES ('study', 'training')")
    ledger.note("study", FINISHED)
    for table in ("events", "charges"):
        ledger.base.execute(f"UPDATE {table} SET time = '2027-01-01 12:00:00'")
    assert [text.split()[0] for *_, text in ledger.log()] == ["Proposed.", "Charged", "The"]
