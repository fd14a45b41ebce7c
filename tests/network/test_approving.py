"""A site's operator checks the table against a study, and the site joins only what was approved."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from fl_dp.errors import FlDpError
from fl_dp.network.command_line import COMMANDS
from fl_dp.network.settings import settings_to_approve
from fl_dp.network.site_commands import approve_study, check_study
from tests.network.sites import (
    DECLARED,
    STUDY,
    Direct,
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
    approve_study(path_of("a"), settings_of())
    rewrite(ill="?", x="n/a", id=1, sex=None)
    assert coordinator(names="a", approved=False).agree(Direct("a"))
    edit("a", "table", map={"x": {"add": 1}})
    with pytest.raises(FlDpError, match="`table` has changed"):
        coordinator(names="a", approved=False).agree(Direct("a"))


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


def test_a_trial_approves_for_the_sites_that_fit_and_names_the_others():
    table(300, 0).to_csv("a.csv", index=False)
    table(300, 1).assign(ward="north").to_csv("b.csv", index=False)
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    line = "a.csv b.csv --out trial --epsilon 5 --unit row --approve study.yaml"
    with pytest.raises(FlDpError, match=r"but b \(.*\) did not approve"):
        COMMANDS["trial"](line.split())
    with pytest.raises(FlDpError, match=r"^b refused\. Its operator has not approved"):
        coordinator(names="ab", approved=False).agree(Direct("ab"))
