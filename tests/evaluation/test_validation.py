"""Real sites' AUC and calibration, against the population that their rows were drawn from."""

import warnings

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.validation import (
    SECURE_SUM,
    delong,
    exact_metrics,
    measure,
    synthetic,
    validated,
)
from fl_dp.evaluation.validation import curve_in

COVERED = "roc_auc", "calibration/slope", "calibration/mean_error", "brier", "accuracy", "curve"


def rows_of(size, mean=-2.0, spread=1.5, seed=0):
    draw = np.random.default_rng(seed)
    log_odds = draw.normal(mean, spread, size)
    return log_odds, draw.random(size) < expit(log_odds)


def metrics_of(rows, std, seed=1):
    with warnings.catch_warnings(action="error"):
        return validated(rows, std, np.random.default_rng(seed))[0]


@pytest.mark.parametrize(("prevalence", "kind"), [(0.04, "calibrated"), (0.25, "too sure")])
def test_at_a_hundred_events_the_intervals_cover_and_the_aucs_is_at_most_twice_the_exact(
    prevalence, kind
):
    result = measure(synthetic(prevalence, 1.5, kind), 100, SECURE_SUM, 200)
    assert result["width"] < 2
    for name in COVERED:
        assert 0.91 <= result[name] <= 0.99, name


def test_without_noise_the_metrics_and_the_aucs_error_are_those_of_the_rows():
    log_odds, events = rows = rows_of(20_000)
    rows = 1.3 * log_odds + 0.4, events
    metrics = metrics_of(rows, 1e-6)
    for name, exact in exact_metrics(*rows).items():
        assert metrics[name] == pytest.approx(exact, abs=3e-3 if "slope" in name else 1e-3), name
    assert metrics["f1"] == pytest.approx(f1_score(events, rows[0] > 0))
    assert metrics["metric_error/roc_auc"] == pytest.approx(delong(*rows)[1], rel=0.05)
    assert metrics["metric_noise/roc_auc"] < 1e-6


def test_without_noise_the_curve_is_that_of_the_rows_with_wilsons_intervals():
    log_odds, events = rows = rows_of(3000)
    metrics, edges = validated(rows, 1e-6, np.random.default_rng(0))
    curve, bins = curve_in(metrics), np.digitize(log_odds, edges) - 1
    assert len(curve) == len(edges) - 1 > 5
    for place, point in enumerate(curve):
        inside = bins == place
        wilson = binomtest(events[inside].sum(), inside.sum()).proportion_ci(method="wilson")
        expected = expit(log_odds[inside]).mean(), events[inside].mean(), *wilson
        assert point == pytest.approx(expected, abs=3e-3)


def test_the_error_from_noise_is_how_much_the_noise_moves_the_auc():
    rows = rows_of(1000)
    repeats = [metrics_of(rows, SECURE_SUM, seed) for seed in range(100)]
    stated = np.mean([metrics["metric_noise/roc_auc"] for metrics in repeats])
    assert np.std([metrics["roc_auc"] for metrics in repeats]) == pytest.approx(stated, rel=0.2)


def test_bins_hide_little_of_the_auc_of_a_model_that_is_mostly_sure():
    log_odds, events = rows = rows_of(5000, mean=5, spread=4)
    aucs = [metrics_of(rows, 3, seed)["roc_auc"] for seed in range(20)]
    assert np.mean(aucs) == pytest.approx(roc_auc_score(events, log_odds), abs=0.003)


def test_risks_too_alike_for_the_cells_give_a_wide_interval_and_no_slope():
    log_odds, events = rows_of(5000)
    metrics = metrics_of((log_odds / 1000 - 1.5, events), SECURE_SUM)
    missed = abs(metrics["roc_auc"] - roc_auc_score(events, log_odds))
    assert 0.2 < missed < 1.96 * metrics["metric_error/roc_auc"]
    assert np.isnan(metrics["calibration/slope"])


@pytest.mark.parametrize("size", [2, 40, 3000])
def test_rows_of_one_outcome_give_no_auc(size):
    rows = rows_of(size)[0], np.zeros(size, bool)
    repeats = [metrics_of(rows, SECURE_SUM, seed) for seed in range(20)]
    assert sum(np.isnan(metrics["roc_auc"]) for metrics in repeats) >= 18
    for metrics in repeats:
        assert all(0 <= p.low <= p.observed <= p.high <= 1 for p in curve_in(metrics))
