import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fl_dp.papers.power import SampleSize, to_decide_all
from fl_dp.papers.verdicts import (
    Comparison,
    between,
    not_negative,
    positive,
    verdict,
    what_would_decide,
)


@pytest.mark.parametrize(
    ("values", "above_zero", "near_zero", "not_below_zero"),
    [
        ([0.30, 0.31, 0.32], "holds", "does not hold", "holds"),
        ([-0.30, -0.31, -0.32], "does not hold", "does not hold", "does not hold"),
        ([-0.01, 0.0, 0.01], "inconclusive", "within the margin", "not contradicted"),
        ([-0.4, -0.2, 0.0], "inconclusive", "inconclusive", "not contradicted"),
        ([0.0] * 3, "inconclusive", "inconclusive", "not contradicted"),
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
