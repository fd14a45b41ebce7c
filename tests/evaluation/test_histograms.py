"""Real sites' histograms, against metrics of the rows themselves."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as sk
from sksurv.metrics import concordance_index_censored

from fl_dp.data.dataset import Dataset, Split
from fl_dp.evaluation.histograms import Z_95, bins_for, metrics_from_counts
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival

ROWS, BINS = 4000, 80


def classes(count=3):
    draw = np.random.default_rng(0)
    outputs = draw.normal(0, 1.5, (ROWS, count))
    labels = (outputs + draw.gumbel(size=outputs.shape)).argmax(axis=1)
    rows = Split(np.zeros((ROWS, 1)), labels, draw.integers(-1, 2, ROWS))
    data = Dataset(rows, rows, tuple("abc"[:count]), ("f", "m"), named_positive=True)
    return Classification(), data, rows, outputs


def quantity():
    draw, task = np.random.default_rng(0), Regression(50, 10)
    truth = draw.uniform(32, 68, ROWS)
    zeros = np.zeros(ROWS, int)
    rows = Split(np.zeros((ROWS, 1)), zeros, zeros, task.encode(truth))
    outputs = rows.values[:, :1] + draw.normal(0, 0.5, (ROWS, 1))
    return task, Dataset(rows, rows, ("all",)), rows, outputs


def times():
    draw, task = np.random.default_rng(0), Survival((4.0,), (1.0, 2.0, 3.0, 4.0))
    frailty, event = draw.normal(size=ROWS), 1 * (draw.random(ROWS) < 0.7)
    time = np.ceil(draw.exponential(2 * np.exp(-frailty))).clip(max=4)
    rows = Split(np.zeros((ROWS, 1)), event, 0 * event, task.encode(np.c_[time, event]))
    return task, Dataset(rows, rows, ("censored", "event")), rows, np.tile(frailty[:, None] - 2, 4)


CASES = [lambda: classes(2), classes, quantity, times]


def counted(task, data, rows, outputs, bins=BINS):
    counts = {}
    for name, axes in task.score_histograms(data, rows, outputs, bins).items():
        indices, shape = np.array([index for index, _ in axes]), [length for _, length in axes]
        assert indices.dtype == np.int64
        assert indices.shape == (len(shape), len(rows))
        assert (indices >= -1).all()
        counts[name] = np.zeros(shape)
        np.add.at(counts[name], tuple(indices[:, (indices >= 0).all(axis=0)]), 1)
    return counts


def estimated(task, data, rows, outputs, std=1e-6):
    return metrics_from_counts(task, data, counted(task, data, rows, outputs), std)


def test_histograms_of_classes_give_the_rows_metrics():
    _, _, rows, outputs = case = classes()
    metrics, predicted = estimated(*case), outputs.argmax(axis=1)
    assert metrics["accuracy"] == pytest.approx(sk.accuracy_score(rows.labels, predicted))
    found = predicted[(rows.labels == 1) & (rows.groups == 1)] == 1
    assert metrics["fairness/tpr/m"] == pytest.approx(found.mean())


def test_histograms_of_a_quantity_give_the_rows_metrics():
    _, _, rows, outputs = case = quantity()
    metrics, both = estimated(*case), (rows.values[:, 1], 50 + 10 * outputs[:, 0])
    assert metrics["mse"] == pytest.approx(sk.mean_squared_error(*both), rel=5e-3)
    assert metrics["mae"] == pytest.approx(sk.mean_absolute_error(*both), rel=5e-3)
    assert metrics["r2"] == pytest.approx(sk.r2_score(*both), rel=5e-3)


def test_histograms_of_times_give_the_share_of_ordered_pairs():
    _, _, rows, outputs = case = times()
    time, event, frailty = rows.values[:, 2], rows.labels == 1, outputs[:, 0]
    order = 2 * time + ~event
    comparable = event[:, None] & (order[:, None] < order)
    ordered = (frailty[:, None] > frailty)[comparable].mean()
    assert estimated(*case)["c_index"] == pytest.approx(ordered, abs=2e-3)


def follow_up(kind, count, draw):
    """Rows whose exact times the model's six intervals hide, in a unit that `kind` names."""
    frailty = draw.normal(size=count)
    if kind == "days":
        time, limit, longest = draw.exponential(100 * np.exp(-frailty)), 200, 210
    elif kind == "years":
        time = 5 * draw.weibull(1.5, count) * np.exp(-0.7 * frailty)
        limit, longest = draw.uniform(1, 10, count), 8.5
    else:
        time = np.ceil(draw.exponential(3 * np.exp(-frailty)))
        limit, longest = draw.integers(1, 9, count), 6.5
    event, time = 1 * (time <= limit), np.minimum(time, limit)
    ends = tuple(longest * (np.arange(1, 7) / 6) ** 2)
    task = Survival((ends[3],), ends)
    rows = Split(np.zeros((count, 1)), event, 0 * event, task.encode(np.c_[time, event]))
    return task, Dataset(rows, rows, ("censored", "event")), rows, np.tile(frailty[:, None] - 2, 6)


def harrells(rows, outputs):
    return concordance_index_censored(rows.labels == 1, rows.values[:, 2], outputs[:, 0])[0]


@pytest.mark.parametrize("kind", ["days", "years", "whole years"])
def test_wide_bins_do_not_shift_the_concordance_from_that_of_exact_times(kind):
    task, data, rows, outputs = case = follow_up(kind, ROWS, np.random.default_rng(0))
    found = task.metrics_from_histograms(data, counted(*case, bins=14))["c_index"]
    assert found == pytest.approx(harrells(rows, outputs), abs=4e-3)


def test_rows_with_a_competing_event_are_compared_with_all_the_events():
    task, data, rows, outputs = follow_up("days", ROWS, np.random.default_rng(0))
    task, other = replace(task, competing=True), np.random.default_rng(1).exponential(200, ROWS)
    time = rows.values[:, 2]
    labels = np.where(other < time, 2, rows.labels)
    rows = replace(rows, labels=labels, values=task.encode(np.c_[np.minimum(time, other), labels]))
    counts = counted(task, data, rows, np.c_[outputs, 0 * outputs - 2], bins=14)
    exact = concordance_index_censored(labels == 1, np.where(labels == 2, 1e9, time), outputs[:, 0])
    found = task.metrics_from_histograms(data, counts)["c_index"]
    assert found == pytest.approx(exact[0], abs=4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["days", "years"])
def test_the_concordances_interval_covers_that_of_exact_times(kind):
    draw, count, std, covered = np.random.default_rng(0), 8000, 7.0, []
    truth = harrells(*follow_up(kind, 20_000, draw)[2:])
    for _ in range(60):
        task, data, _, _ = case = follow_up(kind, count, draw)
        noisy = draw.normal(counted(*case, bins_for(count, std))["times"], std)
        metrics = metrics_from_counts(task, data, {"times": noisy}, std)
        covered.append(abs(metrics["c_index"] - truth) < Z_95 * metrics["metric_error/c_index"])
        assert metrics["metric_error/c_index"] < 0.025
    assert np.mean(covered) >= 0.9


def test_the_standard_error_from_noise_is_that_of_a_ratio_of_noisy_counts():
    metrics = estimated(*classes(3), std=20)
    right = metrics["accuracy"]
    expected = 20 * np.hypot(right, 1 - right) / ROWS
    assert metrics["metric_noise/accuracy"] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("case", CASES)
def test_a_blank_or_overflowing_row_adds_nothing_and_raises_nothing(case):
    task, data, rows, outputs = case()
    expected = counted(task, data, rows[4:], outputs[4:])
    outputs[:3, 0] = np.nan, np.inf, -np.inf
    with warnings.catch_warnings(action="error"):
        counts = counted(task, data, replace(rows, blank=np.arange(ROWS) == 3), outputs)
        empty = counted(task, data, rows[:0], outputs[:0])
    for name, cells in expected.items():
        assert np.array_equal(counts[name], cells)
        assert np.array_equal(empty[name], 0 * cells)


@pytest.mark.parametrize("case", [quantity, times])
def test_no_target_gives_an_index_out_of_range(case):
    task, data, rows, outputs = case()
    rows.values[:4, 0] = np.nan, np.inf, -np.inf, 1e30
    with warnings.catch_warnings(action="error"):
        assert all(c.sum() <= ROWS - 1 for c in counted(task, data, rows, outputs).values())
