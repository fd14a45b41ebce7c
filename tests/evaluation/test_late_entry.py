"""The metrics of times with competing events and late entry, against plain loops and sksurv."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sksurv.nonparametric import cumulative_incidence_competing_risks, kaplan_meier_estimator

from fl_dp.evaluation.late_entry import LateRows
from fl_dp.evaluation.risks import BRIER, MEAN_ERROR, SLOPE
from fl_dp.evaluation.times import C_INDEX, TimedRows

METRICS = BRIER, MEAN_ERROR, SLOPE, C_INDEX
# Each row's entry, length of follow-up, label and score, with many ties.
TIED = st.lists(st.tuples(*(st.integers(0, most) for most in (4, 5, 2, 4))), min_size=3)


def timed(time, label, score, horizon, entry=None):
    columns = {"time": 1.0 * time, "label": label, "score": score}
    if entry is None:
        return TimedRows(columns, True, horizons=(horizon,))
    return LateRows(columns | {"entry": 1.0 * entry}, True, horizons=(horizon,))


def sample(rows, late):
    generator = np.random.default_rng(0)
    rate = np.exp(generator.normal(0, 0.6, rows))
    times = generator.exponential([2 + 0 * rate, 1 / rate, 2 + 0 * rate]).round(2) + 0.01
    entry = np.maximum(generator.uniform(-0.3, 0.7, rows), 0).round(2) * late
    time, label, score = times.min(axis=0), times.argmin(axis=0), 1 - np.exp(-0.6 * rate)
    seen = entry < time
    return time[seen], label[seen], score[seen], entry[seen]


def test_the_observed_risk_is_scikit_survivals_with_competing_events_and_with_late_entry():
    time, label, score, _ = sample(400, late=False)
    times, incidence = cumulative_incidence_competing_risks(label, time)
    rows = timed(time, label, score, 1)
    np.testing.assert_allclose(rows.observed_by(times), incidence[1], atol=1e-12)
    assert rows.mean(rows.outcome_weights * rows.outcomes) == pytest.approx(rows.observed)

    time, label, score, entry = sample(400, late=True)
    times, surviving = kaplan_meier_estimator(label == 1, time, time_enter=entry)
    rows = timed(time, 1 * (label == 1), score, 1, entry)
    np.testing.assert_allclose(rows.observed_by(times), 1 - surviving, atol=1e-12)


@given(TIED, st.integers(1, 6))
def test_late_rows_with_competing_events_and_ties_are_weighed_as_a_plain_loop_does(rows, horizon):
    entry, length, label, score = map(np.array, zip(*rows, strict=True))
    time, score = entry + length, score / 4
    lasting, risk, brier = 1.0, 0.0, 0.0
    for now in range(horizon + 1):
        at_risk = ((entry < now) | (entry == 0)) & (time >= now)
        ending = at_risk & (time == now) & (label > 0)
        share = lasting / max(at_risk.sum(), 1)
        risk += share * np.sum(ending & (label == 1))
        brier += share * np.sum((score - (label == 1))[ending] ** 2)
        lasting -= share * ending.sum()
    assume(at_risk.any())
    brier += share * np.sum(score[at_risk & ~ending] ** 2)
    rows = timed(time, label, score, horizon, entry)
    assert (rows.observed, BRIER.value(rows)) == pytest.approx((risk, brier))


@given(TIED)
def test_the_concordance_compares_an_event_with_rows_at_risk_or_ruled_out(rows):
    entry, length, label, score = map(np.array, zip(*rows, strict=True))
    time, followed, pairs = entry + length, (length > 0) | (entry == 0), []
    for first in np.flatnonzero(followed & (label == 1)):
        later = (time > time[first]) | ((time == time[first]) & (label == 0)) | (label == 2)
        others = followed & later & ((entry < time[first]) | (entry == 0))
        pairs += list((np.sign(score[first] - score[others]) + 1) / 2)
    assume(pairs)
    assert C_INDEX.value(timed(time, label, score, 9, entry)) == pytest.approx(np.mean(pairs))


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
def test_cutting_follow_ups_into_several_rows_changes_no_metric_of_risks(metric):
    time, label, score, _ = sample(300, late=False)
    time[label == 0] += 1  # with no censoring before the horizon, all people weigh the same
    cut = time > 0.4
    parts = [
        (np.minimum(time, 0.4), label * ~cut, score, 0 * time),
        (time[cut], label[cut], score[cut], np.full(cut.sum(), 0.4)),
    ]
    *columns, entry = map(np.concatenate, zip(*parts, strict=True))
    whole = metric.value(timed(time, label, score, 1))
    assert metric.value(timed(*columns, 1, entry)) == pytest.approx(whole)


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
def test_a_late_rows_influence_is_the_derivative_by_its_weight(metric):
    *columns, entry = sample(150, late=True)
    rows = timed(*columns, 0.5, entry)
    steps = 1e-4 * np.eye(len(rows))
    moves = [
        metric.value(rows.reweighted(1 + s)) - metric.value(rows.reweighted(1 - s)) for s in steps
    ]
    np.testing.assert_allclose(metric.influence(rows), np.array(moves) / 2e-4, atol=1e-5)
