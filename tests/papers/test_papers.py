import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fl_dp
from fl_dp.papers.amiri import claims as amiri_claims
from fl_dp.papers.amiri.scheme import FEDERATED
from fl_dp.papers.grid import find_grid
from fl_dp.papers.power import SampleSize, to_decide_all
from fl_dp.papers.pustozerova import claims as pustozerova_claims
from fl_dp.papers.pustozerova import figures as pustozerova_figures
from fl_dp.papers.pustozerova import report as pustozerova
from fl_dp.papers.pustozerova.results import SGD, Results
from fl_dp.papers.verdicts import (
    Comparison,
    between,
    not_negative,
    positive,
    verdict,
    what_would_decide,
)
from fl_dp.reporting import build
from fl_dp.reporting.runs.study import Study
from fl_dp.tracking.store import Store


@pytest.mark.parametrize(
    ("values", "above_zero", "near_zero", "not_below_zero"),
    [
        ([0.30, 0.31, 0.32], "holds", "does not hold", "holds"),
        ([-0.30, -0.31, -0.32], "does not hold", "does not hold", "does not hold"),
        ([-0.01, 0.0, 0.01], "inconclusive", "within the margin", "not contradicted"),
        ([-0.4, -0.2, 0.0], "inconclusive", "inconclusive", "not contradicted"),
        ([0.5], "inconclusive", "inconclusive", "inconclusive"),
        ([math.nan] * 3, "inconclusive", "inconclusive", "inconclusive"),
        ([], "not run", "not run", "not run"),
    ],
)
def test_a_comparison_is_judged_by_its_interval(values, above_zero, near_zero, not_below_zero):
    sample = pd.DataFrame(values, dtype=float)
    found = positive("", sample), between("", sample, -0.1, 0.1), not_negative("", sample)
    assert [finding.verdict for finding in found] == [above_zero, near_zero, not_below_zero]


@pytest.mark.parametrize(
    ("parts", "whole"),
    [
        (["holds", "holds"], "holds"),
        (["holds", "not run"], "inconclusive"),
        (["holds", "inconclusive", "does not hold"], "does not hold"),
        (["holds", "within the margin", "not contradicted"], "holds"),
        (["not contradicted"] * 2, "not contradicted"),
        (["not contradicted", "not run"], "inconclusive"),
        (["not contradicted", "inconclusive"], "inconclusive"),
        ([], "not run"),
    ],
)
def test_a_claim_is_as_good_as_its_worst_comparison(parts, whole):
    assert verdict([Comparison("", part, "") for part in parts]) == whole


def sample_of(mean, deviation, from_rows, seeds):
    """With exactly this mean, deviation between seeds, and half-width from the rows."""
    values = mean + deviation * stats.zscore(np.arange(seeds), ddof=1)
    moves = np.append(0, from_rows / 1.96 * stats.norm.ppf(np.linspace(0.0005, 0.9995, 1000)))
    return pd.DataFrame(values[:, None] + moves)


@pytest.mark.parametrize(
    ("mean", "deviation", "from_rows", "more_rows", "outcome"),
    [
        (0.01, 0.03, 0.005, False, "holds"),
        (0.09, 0.03, 0.03, True, "holds"),
        (-0.01, 0.02, 0.005, False, "does not hold"),
        (0.12, 0.001, 0.05, True, "does not hold"),
    ],
)
def test_the_seeds_and_rows_said_to_decide_a_comparison_do(
    mean, deviation, from_rows, more_rows, outcome
):
    finding = between("", sample_of(mean, deviation, from_rows, 5), 0, 0.1)
    seeds, times, _ = finding.need
    assert finding.verdict == "inconclusive" and (times > 1) == more_rows
    assert what_would_decide([finding]).endswith(f"show that it {outcome}.")
    larger = [sample_of(mean, deviation, from_rows / times**0.5, n) for n in (seeds, seeds - 2)]
    assert between("", larger[0], 0, 0.1).verdict == outcome
    assert seeds == 5 or between("", larger[1], 0, 0.1).verdict == "inconclusive"


def test_a_claim_needs_its_cheapest_failure_or_else_all_its_comparisons():
    holding, failing = (
        [SampleSize(20, 4, True), SampleSize(50, 1, True)],
        [SampleSize(90, 1, False), SampleSize(8, 9, False)],
    )
    assert to_decide_all(holding) == SampleSize(50, 4, True)
    assert to_decide_all(holding + failing) == SampleSize(90, 1, False)
    open_ = Comparison("", "inconclusive", "", holding[0])
    assert not what_would_decide([open_, Comparison("", "not run", "")])


def five_seeds(value):
    return pd.DataFrame(value + np.random.default_rng(abs(hash(value))).normal(0, 1e-4, 5))


def invented_scheme(sign):
    """Synthetic results in which every claim of the first paper is true, or with -1, false."""

    def sample(metric, distribution, epsilon):
        privacy = {math.inf: 0, 100: 1, 10: 2, 1: 3}[epsilon] * sign
        skew = FEDERATED.index(distribution) * sign if distribution in FEDERATED else 0
        harm = privacy + skew * (bool(privacy) or sign < 0)
        dfba = sign - 0.1 * skew if not privacy else -sign
        values = {
            "f1": 0.5 - 0.02 * harm,
            "recall": 0.5 - 0.05 * harm,
            "precision": 0.5 + 0.01 * privacy,
        }
        values |= {"fairness/gei": 0.1 + 0.01 * privacy}
        values |= {"fairness/dfba": dfba if distribution in FEDERATED else 0.1 * privacy}
        for rank, group in enumerate(("Asian", "Black", "Other"), 1):
            values[f"fairness/eor/{group}"] = 0.6 - 0.02 * rank * harm
        return five_seeds(values[metric])

    def curves(distribution):
        late = 10 * (sign < 0 and distribution != "IID")
        return SimpleNamespace(
            f1_by_round=pd.DataFrame([[r > 2 + late] * 5 for r in range(20)], dtype=float)
        )

    return SimpleNamespace(
        utility="f1",
        sample=sample,
        cells={(d, e): curves(d) for d in FEDERATED for e in (1, 10, 100)},
    )


class InventedResults(Results):
    """Synthetic results in which P1 to P5 of the second paper are true, or with -1, false."""

    def values(self, field):
        return [1, 5]

    def better(self, mechanism, nodes, epsilon):
        return pustozerova_claims.GridPoint(mechanism, nodes, 1, epsilon)

    def sample(self, place, metric="accuracy"):
        if place.mechanism == "none":
            return five_seeds(1.0)
        five_win = place.mechanism == SGD and place.epsilon >= 100
        gain = 0.1 * ((place.mechanism == SGD) == (place.epsilon <= 100))
        gain += 0.02 * ((place.rounds == 5) == five_win) + 0.01 * (metric == "accuracy")
        return five_seeds(0.5 + self.grid * gain)


@pytest.mark.parametrize(("sign", "expected"), [(1, "holds"), (-1, "does not hold")])
def test_every_rule_can_go_either_way(sign, expected):
    judged = [(claim, invented_scheme(sign)) for claim in amiri_claims.CLAIMS]
    judged += [(claim, [InventedResults(sign, "loan")]) for claim in pustozerova_claims.CLAIMS[:5]]
    found = {claim.id: verdict(list(claim.test(results))) for claim, results in judged}
    assert found == dict.fromkeys(found, expected) and len(found) == 16


def test_utility_loss_is_held_against_the_claimed_range():
    p6, p7 = pustozerova_claims.CLAIMS[5:]
    findings = list(p6.test([InventedResults(1, "loan")]))  # DP-SGD loses 0.37 at ε = 1
    assert findings[0].value.startswith("0.370") and findings[0].verdict == "does not hold"
    assert verdict(list(p6.test([InventedResults(0.5, "loan")]))[:5]) == "holds"
    assert verdict(list(p7.test([InventedResults(1, "purchase_synthetic")]))) == "not run"


def verdicts(name, monkeypatch):
    monkeypatch.setattr(build, "_MOST_WITH_A_PAPER", 0)
    page = fl_dp.report(name, out="out").page.read_text()
    claims = pd.read_csv("out/claims.csv")
    assert list(claims) == ["claim", "verdict", "evidence"]
    return page, claims.set_index("claim")["verdict"]


@pytest.mark.slow
def test_part_of_the_first_paper_gives_a_partial_report(small, monkeypatch):
    quick = "experiment=amiri2022", "rounds=2", "dataset.train_rows=3000", "dataset.test_rows=3000"
    fl_dp.sweep(*quick, "partition.alpha=0.1", "epsilon=1", "seed=0,1", n_jobs=1)
    fl_dp.sweep(*quick, "partition=iid", "epsilon=1", "seed=0", "training.lr=0.01", n_jobs=1)
    page, found = verdicts("amiri2022", monkeypatch)
    assert (found["A6"], found["A3 (per class, weighted by size)"]) == ("not run", "not run")
    assert "not run" not in set(found[["A10", "A3 (in AUC)"]]) and len(found) == 11 + 3 + 10 + 8
    assert "188 of the preset&#39;s 200 jobs" in page and "rounds=2" in page
    assert "4 runs with other settings" in page
    assert {f"figure_{n}" for n in range(1, 8)} <= {file.stem for file in Path("out").glob("*.pdf")}
    assert pd.read_csv("out/table_1.csv")["Other"].tolist() == [6621, 197]


@pytest.mark.slow
def test_the_second_paper_on_other_data_decides_none_of_its_own_claims(small, monkeypatch):
    fl_dp.sweep(
        "experiment=pustozerova2023", *small[:3], "nodes=2", "epsilon=1,1e3", "seed=0,1", n_jobs=1
    )
    page, found = verdicts("pustozerova2023", monkeypatch)
    assert set(found[[f"P{n}" for n in range(1, 8)]]) == {"not run"}
    assert "not run" not in set(found[["P1 (table)", "P4 (table, tight composition)"]])
    assert "dataset=purchase was not run" in page
    assert {f"figure_{n}" for n in range(1, 5)} <= {file.stem for file in Path("out").glob("*.png")}


@pytest.mark.slow
def test_the_second_papers_tuned_runs_are_drawn_and_kept_out_of_its_claims(small):
    line = "nodes=4", "rounds=1", "mechanism=dpsgd", "epsilon=10", "seed=0"
    fl_dp.sweep("experiment=pustozerova2023", *small[:3], *line, n_jobs=1)
    grid = find_grid(Study.load(Store.at(None, "pustozerova2023")), pustozerova._AXES)
    assert not any("other settings" in note for note in grid.notes)
    published = Results(grid, "table")
    assert len(published.cells) == 3 and not any(cell.chosen for cell in published.cells.values())
    drawn = pustozerova_figures._local_and_global(published, SGD).lines
    assert [list(line.points) for line in drawn if "tuned" in line.label] == [[10], [0]]
