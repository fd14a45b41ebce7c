"""The whole road from a table to an exported folder, on tables that differ in one row or person."""

import json
import random
import re
import secrets
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fl_dp

pytestmark = pytest.mark.slow
SETTINGS = {"dataset": "table", "dataset.target": "outcome", "model": "logistic", "device": "cpu"}
SETTINGS |= {"nodes": 2, "rounds": 2, "epsilon": 8, "dataset.test_fraction": 0.5}
ODD = "Zyzzyva"


@pytest.fixture(autouse=True)
def _repeatable_secrets(small, monkeypatch):
    entropy = random.Random(0)
    monkeypatch.setattr(secrets, "randbits", entropy.getrandbits)
    monkeypatch.setattr(secrets, "token_hex", lambda size: entropy.randbytes(size).hex())


def table(rows=2000):
    generator = np.random.default_rng(0)
    dose = generator.uniform(1, 3, rows)
    days = pd.to_datetime("2020-01-13") + pd.to_timedelta(generator.integers(0, 900, rows), "D")
    return pd.DataFrame(
        {
            "dose": [f"{each:.3f}" for each in dose],
            "ward": generator.choice(["north", "south"], rows),
            "seen": days.strftime("%d/%m/%Y"),
            "sex": generator.choice(["F", "M"], rows),
            # As many of each, so that one label decides which is the rarer.
            "outcome": np.where(dose > np.median(dose), "left", "stayed"),
        }
    )


def export(path, *settings):
    """The files of a new export, with new secrets."""
    shutil.rmtree("out", ignore_errors=True)
    Path(".fl_dp.key").unlink(missing_ok=True)
    fl_dp.export(None, "out", SETTINGS, {"dataset.path": path, "rerun": True}, *settings)
    return {file.name: file.read_bytes() for file in Path("out").iterdir()}


def split(files):
    """What is not noisy in a folder, and the ranges, which are."""
    about, ranges = json.loads(files["encoding.json"]), []
    for feature in (each for each in about["features"] if "reader" in each):
        ranges.append([feature.pop(key) for key in ("low", "high", "centre", "scale")][:2])
    about["threshold"] = about["threshold"] is None
    if "groups" in about:
        about["groups"]["rules"] = list(about["groups"]["rules"])
    texts = {name: text for name, text in files.items() if name.endswith((".md", ".py"))}
    texts["privacy.md"] = re.sub(rb"\d+ other runs?|at most \S+%", b"", texts["privacy.md"])
    # The card's numbers are noisy, and so is the number of points on its calibration curve.
    card = about["card"]
    card["size"], card["usual"] = None, list(card["usual"])
    card["scores"] = [name for name in card["scores"] if "curve" not in name]
    page = re.sub(rb"(?m)^\| \d.*\n|(?<=\w) \| (-?\d|The noisy counts).*", b"", texts["README.md"])
    texts["README.md"] = re.sub(rb"-?\d[\d.,]*", b"0", page)
    return (sorted(files), about, texts), np.array(ranges)


def assert_alike(files, usual):
    (exact, ranges), (usual_exact, usual_ranges) = split(files), split(usual)
    for name, text in exact[2].items():  # which shows the line that differs
        assert text.splitlines() == usual_exact[2][name].splitlines()
    assert exact == usual_exact
    np.testing.assert_allclose(ranges, usual_ranges, atol=0.8)
    with zipfile.ZipFile("out/model.pt2") as archive:
        everything = b"".join([*files.values(), *map(archive.read, archive.namelist())])
    assert ODD.lower().encode() not in everything.lower()


ODD_CELLS = {
    "a rare label": {"outcome": ODD},
    "the label that tips the balance": {"outcome": "stayed"},
    "a label's spelling": {"outcome": "LEFT"},
    "no label": {"outcome": ""},
    "a rare group": {"sex": ODD},
    "a missing group": {"sex": ""},
    "a rare category": {"ward": ODD},
    "a decimal comma": {"dose": "1,5"},
    "an extreme number": {"dose": "1e12"},
    "a limit": {"dose": "<1"},
    "a missing number": {"dose": ""},
    "a month before its day": {"seen": "12/31/2020"},
}


@pytest.mark.parametrize("declared", [False, True], ids=["estimated", "declared"])
def test_one_row_changes_nothing_that_is_not_noisy(declared):
    """Three odd rows stand for one, so that some are held out and some train. Their number is
    still far below any threshold."""
    settings = {"dataset.protected": "sex", "decision": "parity"}
    if declared:
        settings["dataset.bounds"] = {"dose": [1, 3], "seen": [2020, 2023]}
        settings["dataset.categories"] = {"sex": ["F", "M"], "ward": ["north", "south"]}
        settings["dataset.categories"] |= {"outcome": ["left", "stayed"]}
    rows = table()
    rows.to_csv("usual.csv", index=False)
    usual = export("usual.csv", settings)
    leaving = np.flatnonzero(rows["outcome"] == "left")
    for name, cells in ODD_CELLS.items():
        odd = rows.copy()
        odd.loc[leaving[:3], list(cells)] = list(cells.values())
        odd.to_csv("odd.csv", index=False)
        print(name)
        assert_alike(export("odd.csv", settings), usual)


def test_a_files_own_list_of_categories_is_no_declaration():
    rows = table()[["ward", "outcome"]]
    folders = []
    for first in ("north", ODD):
        rows.loc[0, "ward"] = first
        header = [
            f"@attribute {name} {{{','.join(sorted(set(own)))}}}" for name, own in rows.items()
        ]
        lines = "@relation t", *header, "@data", rows.to_csv(header=False, index=False)
        Path("rows.arff").write_text("\n".join(lines))
        folders.append(export("rows.arff"))
    assert_alike(folders[1], folders[0])
    with pytest.raises(fl_dp.FlDpError, match="neither bounds nor categories"):
        export("rows.arff", "dataset.schema=declared")


@pytest.mark.parametrize("person", [None, "who"])
def test_a_person_with_many_rows_leaves_neither_their_name_nor_their_cells(person):
    rows = table().assign(who=[f"name {row}" for row in range(2000)])
    rows.to_csv("usual.csv", index=False)
    usual = export("usual.csv", {"dataset.person": person})
    rows.loc[:59, ["who", "ward"] if person else ["who"]] = ODD
    rows.to_csv("odd.csv", index=False)
    for turn in range(4):  # so that they are held out in some
        settings = {"dataset.person": person, "dataset.split_seed": turn}
        assert_alike(export("odd.csv", settings), usual)


def test_a_threshold_is_a_fixed_cut_and_no_rows_score():
    table().to_csv("rows.csv", index=False)
    files = export("rows.csv", "decision=f1")
    assert 4 * json.loads(files["encoding.json"])["threshold"] % 1 == 0
    assert "| Validation | The thresholds for predictions | ε = 8 " in files["privacy.md"].decode()


def test_no_classifier_tells_two_tables_apart_better_than_epsilon_allows():
    """One row is removed, which also moves every later row. The attack knows all the other rows:
    it learns from exports of both tables, and goes by the nearer mean of the weights."""
    generator, count = np.random.default_rng(0), 14
    rows = pd.DataFrame(generator.uniform(-1, 1, (6000, 30)).round(2)).add_prefix("x")
    rows["outcome"] = generator.choice(["left", "stayed"], 6000, p=[0.4, 0.6])
    settings = {
        "epsilon": 1,
        "nodes": 1,
        "dataset.bounds": dict.fromkeys(rows.columns[:-1], (-1, 1)),
    }
    settings |= {"training.batch_size": 1000, "privacy.clip_norm": 1, "training.lr": 0.5}
    weights = np.empty((2, count, 60))
    for which, own in enumerate((rows, rows[1:])):
        own.to_csv("rows.csv", index=False)
        for turn in range(count):
            export("rows.csv", settings)
            state = torch.export.load("out/model.pt2").state_dict
            weights[which, turn] = next(iter(state.values())).detach().diff(dim=0)
    others = (weights.sum(axis=1, keepdims=True) - weights) / (count - 1)  # (table, left out, ...)
    own, other = (np.linalg.norm(weights - means, axis=-1) for means in (others, others[::-1]))
    assert np.mean(own < other) <= np.e / (1 + np.e)
