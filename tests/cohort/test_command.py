import re
from pathlib import Path

import pandas as pd
import pytest
import yaml

import fl_dp
from fl_dp.errors import FlDpError
from fl_dp.federated.trust import Trust
from fl_dp.tracking.descriptions import EXPERIMENT
from fl_dp.tracking.models import read_privacy
from fl_dp.tracking.store import Store
from tests.cohort.cohorts import DECLARED, patients
from tests.processes import command

SETTINGS = DECLARED | {"nodes": 3, "epsilon": 2}
BY_CLINIC = {"by": "site", "partition": "column", "partition.column": "clinic", "nodes": None}
MANY_CLINICS = DECLARED["dataset.categories"] | {"clinic": [*"abcd", *range(56)]}


def test_the_folder_has_the_table_the_curves_and_a_statement():
    patients(3000).to_csv("trial.csv", index=False)
    study = SETTINGS | {"dataset": "table", "dataset.path": "trial.csv"}
    Path("study.yaml").write_text(yaml.safe_dump(study))
    assert not command("describe", "study.yaml", "trust=secure_sum", "--out", "first").returncode
    tables = {f"{name}.{suffix}" for name in ("table_1", "curves") for suffix in ("csv", "tex")}
    files = {file.name for file in Path("first").iterdir()}
    assert files == {
        "index.html",
        "privacy.md",
        "survival.pdf",
        "survival.png",
        "tables.docx",
        *tables,
    }
    table = pd.read_csv("first/table_1.csv")
    assert ",".join(table) == "column,level,group,statistic,value,ci_low,ci_high"
    assert 0 < abs(table["value"][0] - 3000) < 100
    said = Path("first/privacy.md").read_text()
    assert "ε = 2 and δ = 1e-05** for any one row" in said and "secure sum" in said
    assert "0 other runs" in said and "trained" not in said and "own code" not in said
    assert "was not declared counts as (missing)" in Path("first/index.html").read_text()

    store = Store.at(None, EXPERIMENT)
    (run,) = store.runs_so_far()
    assert read_privacy(store, run.id)["description"]["epsilon"] == pytest.approx(2, rel=0.01)
    with pytest.raises(FlDpError, match="describes a cohort, and has no model"):
        fl_dp.export(run.id, "model")

    fl_dp.describe("again", "study.yaml", trust="secure_sum", rounds=7)
    assert Path("again/table_1.csv").read_bytes() == Path("first/table_1.csv").read_bytes()
    assert len(store.runs_so_far()) == 1
    fl_dp.describe("anew", "study.yaml", trust="secure_sum", rerun=True)
    assert pd.read_csv("anew/table_1.csv")["value"][0] != table["value"][0]
    assert "1 other run " in Path("anew/privacy.md").read_text()


class OwnTrust(Trust):
    pass


def test_the_statement_says_that_a_users_code_took_part():
    own = {"trust._target_": f"{__name__}.OwnTrust"}
    out = fl_dp.describe("out", SETTINGS | own, data=patients(2000))
    assert "The author's own code" in (out / "privacy.md").read_text()


def test_users_text_stays_text():
    names = {"Drug": "=1+1", "Placebo": r"<b>$\input{x}_"}
    table = patients(2000).replace({"arm": names, "ward": {"East": "@SUM(A1)"}})
    categories = {"arm": list(names.values()), "ward": ["@SUM(A1)", "West"]}
    out = fl_dp.describe("out", SETTINGS | {"dataset.categories": categories}, data=table)
    lines = pd.read_csv(out / "table_1.csv")
    assert "'=1+1" in set(lines["group"]) and "'@SUM(A1)" in set(lines["level"])
    assert "'=1+1" in set(pd.read_csv(out / "curves.csv")["group"])
    page = (out / "index.html").read_text()
    assert "<b>" not in page and r"&lt;b&gt;$\input{x}_" in page
    assert not any(r"\input" in (out / name).read_text() for name in ("table_1.tex", "curves.tex"))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"epsilon": None}, "state one, as in epsilon=0.5"),
        ({"epsilon": float("inf")}, "needs a finite one"),
        ({"seed": 0}, "It was seeded"),
        ({"dataset.schema": "held_out"}, "without noise"),
        ({"partition": "dirichlet"}, "reads labels"),
        ({"mechanism": "client_level"}, "Gaussian noise of its own"),
        ({"privacy.budgets": {"0": 0.1}}, "one epsilon for all"),
        ({"privacy.noise_multiplier": 1.0}, "in place of privacy.noise_multiplier"),
        ({"dataset.train_rows": 50}, "of all the rows"),
        ({"dataset.exposure": "age"}, "set its dataset.categories"),
        ({"by": "ward"}, "give exposure or site"),
        ({"by": "site"}, "set partition=column"),
        (BY_CLINIC, "dataset.categories.clinic"),
        (BY_CLINIC | {"dataset.categories": MANY_CLINICS}, "room for 50"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused(changes, said):
    settings = {key: value for key, value in (SETTINGS | changes).items() if value is not None}
    by = settings.pop("by", None)
    with pytest.raises(FlDpError, match=re.escape(said)):
        fl_dp.describe("out", settings, by=by, data=patients(600))
    assert not Path("out").exists() and not Store.at(None, EXPERIMENT).runs_so_far()


def test_a_table_whose_people_have_several_rows_must_name_them():
    table = patients(600).assign(patient_id=[*range(300)] * 2)
    with pytest.raises(FlDpError, match=r"dataset\.person=patient_id"):
        fl_dp.describe("out", SETTINGS, data=table)
    out = fl_dp.describe("out", SETTINGS, {"dataset.person": "patient_id"}, data=table)
    assert "for any one person" in (out / "privacy.md").read_text()
