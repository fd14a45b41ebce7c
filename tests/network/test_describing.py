from contextlib import ExitStack
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import yaml

from benchmarks.describe import against, exact_curves, exact_table
from fl_dp.cohort.estimates import Description
from fl_dp.config.parsing.python import axes_from
from fl_dp.errors import FlDpError
from fl_dp.network import commands
from fl_dp.network.describer import Describer
from fl_dp.network.masks import unmasked
from fl_dp.network.site_description import limit_of, plan_of
from fl_dp.network.wire import Message
from fl_dp.tracking.descriptions import read_description
from tests.cohort.cohorts import groups_of
from tests.network.sites import (
    NAMES,
    STUDY,
    Direct,
    Killed,
    Stopping,
    approve,
    coordinator,
    edit,
    path_of,
    settings_of,
    trial,
)
from tests.processes import command_here, free_port, started

DESCRIBED = {"describe": "exposure", "dataset.exposure": "sex"}
SURVIVAL = {"dataset.target": "days", "dataset.event": "died", "dataset.horizons": 120}


def describer(changes=(), approved=True):
    changes = DESCRIBED | SURVIVAL | dict(changes)
    if approved:
        approve(settings_of(changes))
    return Describer(axes_from([STUDY | changes], {}, sweeps=False), list(NAMES))


def described(link, changes=()):
    lead = describer(changes)
    return Description.from_json(read_description(lead.store, lead.describe(link).id))


def all_rows():
    rows = pd.concat([pd.read_csv(f"{name}.csv").assign(site=name) for name in NAMES])
    return rows.assign(died=rows["died"].map({0: "censored", 1: "event"}))


@pytest.mark.parametrize(
    ("changes", "by"),
    [
        ({}, "sex"),
        ({"trust": "secure_sum"}, "sex"),
        ({"trust": "secure_sum", "describe": "site"}, "site"),
    ],
)
def test_sites_describe_all_their_rows_and_are_charged_once(changes, by):
    trial(1500, epsilon=30.0)
    link = Direct(seed=3)
    made, groups = described(link, changes | {"epsilon": 30}), groups_of(all_rows(), by)
    lines = against(made.table, exact_table(made, groups))
    assert len(lines) == len(made.table) and lines["covers"].mean() > 0.85
    assert 0 < lines.query("statistic == 'count'")["error"].max() < 6
    points = against(made.curves, exact_curves(made, groups, "died"))
    assert points.query("statistic == 'survival'")["error"].max() < 0.01
    assert link.spent() == pytest.approx([30] * 3, rel=0.01)
    for site in link.sites.values():
        assert site.finished and site.spending.charges()["part"].tolist() == ["description"]
        assert "table 0" in " ".join(event for *_, event in site.ledger.log())


@pytest.mark.parametrize(("trust", "variances"), [("local", 3), ("secure_sum", 3 / 2)])
def test_what_the_sites_send_has_the_noise_that_is_charged(trust, variances):
    trial()
    link, lead = Direct(seed=5), describer({"trust": trust})
    lead.describe(link)
    plan, sigma = plan_of(lead.terms), dp_accounting.get_sigma_gaussian(2, 1e-5)
    scaled = []
    for query, share in zip(plan.layout.queries, plan.layout.shares, strict=True):
        sent = [r.arrays["values"] for _, m, r in link.sent if m.head.get("query") == query.key]
        total = sum(sent) if trust == "local" else unmasked(sent, limit_of(plan, 1.0, share))
        scaled.append(total[-1].ravel() * share**0.5)  # the rows without a sex, which are none
    noise = np.concatenate(scaled)
    assert len(noise) > 180 and sum(plan.layout.shares) == pytest.approx(1)
    assert noise.std() == pytest.approx(sigma * variances**0.5, rel=0.12)


def test_a_description_and_a_training_each_need_their_own_approval():
    trial()
    approve(settings_of(SURVIVAL | {"dataset.exposure": "sex"}))
    with pytest.raises(FlDpError, match="has not approved"):
        describer(approved=False).describe(Direct())
    approve(settings_of(DESCRIBED | SURVIVAL | {"epsilon": 1}))
    with pytest.raises(FlDpError, match="has not approved"):
        describer({"epsilon": 1, "describe": "site"}, approved=False).describe(Direct())
    with pytest.raises(FlDpError, match="has not approved"):
        training = SURVIVAL | {"dataset.exposure": "sex", "epsilon": 1}
        coordinator(training, approved=False).agree(Direct())
    with pytest.raises(FlDpError, match="this study trains nothing"):
        commands.coordinate({"describe": ["site"]}, Path("trial/coordinator/coordinator.yaml"))


def test_a_site_answers_no_more_than_the_description():
    trial()
    link = Direct()
    describer().settle_terms(link)

    def refusal(**head):
        return Message.of(link.sites["a"].answer(Message(head).packed())).head.get("refusal", "")

    assert "no query 'gradients'" in refusal(query="gradients", round=1)
    assert "does not cover" in refusal(query="table 1", round=2)
    assert not refusal(query="table 1", round=1, share=0.9)
    assert "used up" in refusal(query="table 2", round=1, share=0.2)


def test_a_coordinator_that_starts_again_gets_the_same_answers_at_no_cost():
    trial()
    first = Stopping(3)
    with pytest.raises(Killed):
        describer().describe(first)
    second = Direct()
    describer().describe(second)
    earlier, later = (
        [reply.packed() for _, message, reply in link.sent if "query" in message.head]
        for link in (first, second)
    )
    assert len(earlier) == 9 and later[:9] == earlier
    assert second.spent() == pytest.approx([2] * 3, rel=0.01)


def test_an_estimated_schema_and_the_description_add_up_to_the_budget():
    trial(3000)
    link = Direct()
    made = described(link, {"dataset.categories": {"sex": ["F", "M"]}, "epsilon": 4})
    assert {"east", "west", "(other)"} < set(made.table["level"])
    charges = link.sites["a"].spending.charges()
    assert charges["epsilon"].tolist() == pytest.approx([0.8, 3.2], rel=0.01)
    assert link.spent() == pytest.approx([4] * 3, rel=0.01)


def test_a_site_counts_each_person_once():
    trial(epsilon=50.0)
    for name in NAMES:
        rows = pd.read_csv(f"{name}.csv")
        rows.assign(who=np.arange(len(rows)) // 4).to_csv(f"{name}.csv", index=False)
        edit(name, "table", person="who", unit=None)
    made = described(Direct(seed=5), {"dataset.person": "who", "epsilon": 50})
    assert made.table["value"][0] == pytest.approx(1200 / 4, abs=6)


def said_by(*arguments):
    done = command_here(*arguments)
    assert not done.returncode, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_commands_describe_sites_over_a_network():
    trial(port=free_port(), names="ab")
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | SURVIVAL | {"dataset.exposure": "sex"}))
    network = "--network", "trial/coordinator/coordinator.yaml"
    said_by("describe", "study.yaml", *network, "--by", "site", "--write", "for_sites.yaml")
    with ExitStack() as stack:
        sites = []
        for name in "ab":
            said = said_by("site", str(path_of(name)), "--approve", "for_sites.yaml")
            assert "It trains no model" in said
            sites.append(stack.enter_context(started("fl_dp", "site", path_of(name), "--once")))
        said_by("describe", "for_sites.yaml", *network, "--out", "cohort")
        assert [site.wait(60) for site in sites] == [0, 0]
    assert set(pd.read_csv("cohort/table_1.csv")["group"]) == {"(all)", "a", "b"}
    said = Path("cohort/privacy.md").read_text()
    assert "ε = 2 and" in said and "Each site counted its own rows" in said
