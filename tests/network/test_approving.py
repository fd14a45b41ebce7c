"""A site's operator checks the table against a study, and the site joins only what was approved."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from fl_dp.errors import FlDpError
from fl_dp.network.command_line import COMMANDS
from fl_dp.network.commands import study_axes
from fl_dp.network.coordinator import Coordinator
from fl_dp.network.settings import settings_to_approve
from fl_dp.network.site_commands import approve_study, check_study
from tests.network.sites import (
    DECLARED,
    STUDY,
    Direct,
    approve,
    coordinator,
    edit,
    path_of,
    settings_of,
    table,
    trial,
)

SURVIVAL = {"dataset.target": "days", "dataset.event": "died", "dataset.horizons": 365}
SIZE = {"dataset.features": ["x", "size"]}


def rewrite(**columns):
    table(300, 0).assign(**columns).to_csv("a.csv", index=False)


def joined_rows(changes):
    coordinator(changes).agree(link := Direct())
    return link.sites["a"].joined.data.train


@pytest.mark.parametrize(
    ("changes", "column", "miscoded", "cause", "mapping"),
    [
        (SURVIVAL, "days", lambda t: t.days / 32, "longest follow-up is 12.5", {"multiply": 32}),
        (SURVIVAL, "died", lambda t: t.died + 1, "left out", {"values": {1: 0, 2: 1}}),
        ({}, "ill", lambda t: t.ill + 1, "undeclared: '2'", {"values": {1: 0, 2: 1}}),
        (SIZE, "size", lambda t: t["size"] * 64, "outside the bounds", {"divide": 64}),
        (SIZE, "size", lambda t: t["size"] / 64, "span only", {"multiply": 64}),
        (
            {},
            "sex",
            lambda t: t.sex.map({"F": "w", "M": "m1"}),
            "100.0% undeclared",
            {"values": {"w": "F", "m1": "M"}},
        ),
    ],
)
def test_a_miscoded_table_fails_the_check_and_once_mapped_gives_the_clean_rows(
    changes, column, miscoded, cause, mapping
):
    trial()
    clean = joined_rows(changes)
    rewrite(**{column: miscoded})
    with pytest.raises(FlDpError, match=rf"(?s){column}: .*{cause}.*table\.map\.{column}"):
        approve_study(path_of("a"), settings_of(changes | {"rounds": 2}))
    with pytest.raises(FlDpError, match="Its operator has not approved"):
        coordinator(changes | {"rounds": 2}, approved=False).agree(link := Direct())
    assert link.spent() == [0, 0, 0]

    pd.read_csv("a.csv").rename(columns={column: "ours"}).to_csv("a.csv", index=False)
    edit("a", "table", map={column: mapping | {"column": "ours"}})
    check_study(path_of("a"), settings_of(changes))
    mapped = joined_rows(changes)
    np.testing.assert_allclose(mapped.features, clean.features, atol=1e-6)
    np.testing.assert_array_equal(mapped.targets(2), clean.targets(2))


def test_the_check_shows_what_the_study_would_read_and_cost(capsys):
    trial()
    rewrite(x=lambda t: t.x.where(t.index >= 30).where(t.index < 297, 9))
    check_study(path_of("a"), settings_of(SURVIVAL))
    shown = capsys.readouterr().out
    line_of_x = next(line for line in shown.splitlines() if line.startswith("x "))
    assert "10%" in line_of_x and "outside -3 to 3" in line_of_x
    assert "event" in shown and "at most ε = 2 " in shown and "has spent ε = 0 of 5" in shown
    with pytest.raises(FlDpError, match="Its limits are ε = 5"):
        check_study(path_of("a"), settings_of({"epsilon": 6}))


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"died": np.arange(300) % 3}, "competing event"), ({"tstart": 1}, "start after time 0")],
)
def test_the_check_shows_follow_up_that_real_sites_would_misread(columns, message):
    trial()
    settings = settings_of(SURVIVAL | {"dataset.positive": 1})
    check_study(path_of("a"), settings)
    rewrite(**columns)
    with pytest.raises(FlDpError, match=message):
        check_study(path_of("a"), settings)


def test_a_simulations_map_of_its_sites_is_not_sent():
    mapped = {"dataset.map": {"a": {"x": {"divide": 10}}}, "dataset.differs": ["b"]}
    assert settings_of(mapped) == settings_of()


def test_a_real_difference_can_be_confirmed():
    trial()
    rewrite(size=lambda t: t["size"] / 64)
    approve_study(path_of("a"), settings_of(SIZE), despite=["size"])
    assert coordinator(SIZE, names="a", approved=False).agree(Direct("a"))


@pytest.mark.parametrize("name", ["id", "pid", "record_id", "USUBJID", "Patient ID"])
def test_a_repeated_identifier_is_noticed(name):
    trial()
    rewrite(**{name: np.arange(300)})
    check_study(path_of("a"), settings_of())
    rewrite(**{name: np.arange(300) // 20})
    with pytest.raises(FlDpError, match=f"20ε.*person: {name}"):
        check_study(path_of("a"), settings_of())


def test_whether_a_site_joins_follows_from_its_approval_and_not_from_its_rows():
    trial()
    rewrite(ill="?", x="n/a", id=1, sex=None)
    approve(settings_of(), "a")
    assert coordinator(names="a", approved=False).agree(Direct("a"))


@pytest.mark.parametrize(
    "change",
    [
        lambda: rewrite(id=1),
        lambda: Path("a.csv").write_bytes(b"\xe9,,"),
        lambda: edit("a", "table", map={"x": {"add": 1}}),
    ],
)
def test_a_table_that_has_changed_since_its_check_is_not_even_read(change):
    trial()
    approve_study(path_of("a"), settings_of())
    change()
    with pytest.raises(FlDpError, match=r"^a refused\. Its table, or how it is read, has changed"):
        coordinator(names="a", approved=False).agree(Direct("a"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: edit("a", "limits", epsilon=0.1), "Its limits are ε = 0.1"),
        (lambda: edit("a", "limits", columns=[]), "offers no column"),
        (lambda: approve_study(path_of("a"), settings_of()), "has been replaced"),
        (lambda: COMMANDS["site"]([str(path_of("a")), "--withdraw"]), "approval .* has ended"),
    ],
)
def test_a_site_that_has_joined_still_heeds_its_operator(change, cause):
    trial()
    own = coordinator(names="a")
    study = own.agree(link := Direct("a"))
    change()
    with pytest.raises(FlDpError, match=cause):
        own.train(study, link)
    assert link.spent() == [0]


def test_a_study_that_was_written_for_the_sites_is_approved_among_those_sites_alone():
    trial()
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    line = "study.yaml --network trial/coordinator/coordinator.yaml --write sent.yaml"
    COMMANDS["coordinate"](line.split())
    COMMANDS["site"]([str(path_of("a")), "--approve", "sent.yaml"])
    with pytest.raises(FlDpError, match=r"last approval differs in sites\."):
        coordinator(names="a", approved=False).agree(Direct("a"))
    approve(settings_of(), "bc")
    assert Coordinator(study_axes("sent.yaml", []), ["c", "b", "a"]).agree(Direct())


@pytest.mark.parametrize(
    ("columns", "reading", "changes", "cause"),
    [
        (
            {"visit": np.arange(300), "patient_id": np.arange(300) // 20},
            {"person": "visit", "unit": None},
            {"dataset.person": "visit"},
            "patient_id: .*20 values of visit",
        ),
        (
            {"who": np.where(np.arange(300) % 2, "", "p")},
            {"person": "who", "unit": None},
            {"dataset.person": "who"},
            "who: 150 rows name nobody",
        ),
        (
            {"x": lambda t: (10 * t.x).where(t.index >= 30, -99)},
            {"map": {"x": {"divide": 10}}},
            {"dataset.missing": {"x": [-99]}},
            "x: its map converts -99",
        ),
        (
            {"size": "03/04/2021"},
            {},
            SIZE | {"dataset.bounds": {"x": [-3, 3]}},
            "size: .*table.date_order",
        ),
    ],
)
def test_the_check_fails_for_other_mistakes_too(columns, reading, changes, cause):
    trial()
    rewrite(**columns)
    edit("a", "table", **reading)
    with pytest.raises(FlDpError, match=cause):
        check_study(path_of("a"), settings_of(changes))


def test_the_check_fails_where_stray_quotes_have_swallowed_rows():
    trial()
    rewrite(remark=["x"] * 9 + ["Q"] + ["x"] * 190 + ["xQ"] + ["x"] * 99)
    Path("a.csv").write_text(Path("a.csv").read_text().replace("Q", '"'))
    with pytest.raises(FlDpError, match=r"remark: .*stray quote"):
        check_study(path_of("a"), settings_of())


@pytest.mark.parametrize(
    "other",
    [
        {"epsilon": 2.1},
        {"privacy.delta": 2e-5},
        {"dataset.features": ["x"]},
        {"dataset.bounds": DECLARED["dataset.bounds"] | {"x": [0, 1]}},
    ],
)
def test_an_approval_covers_no_other_settings(other):
    trial()
    approve_study(path_of("a"), settings_of())
    with pytest.raises(FlDpError, match="has not approved"):
        coordinator(other, names="a", approved=False).agree(Direct("a"))


@pytest.mark.parametrize(
    "setting", [{"model._target_": "mine.Net"}, {"dataset.target": "${oc.env:HOME}"}]
)
def test_a_studys_file_from_outside_runs_nothing(setting):
    Path("mine.py").write_text("open('ran', 'w')")
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | setting))
    with pytest.raises(FlDpError, match="real sites do not take this"):
        settings_to_approve(Path("study.yaml"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("setting", ["decision=f1", "privacy.noise_multiplier=2"])
def test_a_refusal_names_the_setting_that_was_given_and_none_that_follows_from_it(setting):
    key, value = setting.split("=")
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | {key: yaml.safe_load(value)}))
    with pytest.raises(FlDpError, match=f"^{setting}: real sites do not take this"):
        settings_to_approve(Path("study.yaml"))


def test_a_trial_approves_for_the_sites_that_fit_and_names_the_others():
    table(300, 0).to_csv("a.csv", index=False)
    table(300, 1).assign(ward="north").to_csv("b.csv", index=False)
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    line = "a.csv b.csv --out trial --epsilon 5 --unit row --approve study.yaml"
    with pytest.raises(FlDpError, match=r"but b \(.*\) did not approve"):
        COMMANDS["trial"](line.split())
    with pytest.raises(FlDpError, match=r"^b refused\. Its operator has not approved"):
        coordinator(names="ab", approved=False).agree(Direct("ab"))
