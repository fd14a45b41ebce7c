"""Harrell's concordance of exact times and risks, estimated from counts of rows in bins of both.

The counts do not show the order of two rows that share a bin. Leaving out the pairs within an
interval of time would raise the index, since events that are close in time are the hardest to
rank. Calling the pairs within a bin of risk ties would lower it. So the lead of both kinds of
pair is inferred from that of pairs whose order is known. A lead is the chance that a pair is ranked
rightly, less the chance that it is ranked wrongly.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_MOST_LEAD = 0.9  # beyond which noise would swell its odds


class Endings(NamedTuple):
    """Noisy counts of how the rows' follow-ups ended, each as (intervals, bins of rising risk).

    Events and censored rows lie in (start, end] and [start, end) of their interval.
    """

    events: np.ndarray
    censored: np.ndarray  # with one more interval, for the rows that outlasted all the others
    competing: np.ndarray


def binned_concordance(endings: Endings, ends: Sequence[float], has_whole_times: bool) -> float:
    """Estimate the concordance, for intervals with these `ends`. It is NaN without any pair.

    Times are taken to be spread evenly over an interval, or over its whole numbers.
    """
    events, censored, competing = endings
    untied, censored_later = _orders_within(ends, has_whole_times)
    leaving = events + censored[:-1]
    outlasting = censored[-1] + leaving.sum(axis=0) - leaving.cumsum(axis=0)
    later = outlasting + competing.sum(axis=0) + censored_later[:, None] * censored[:-1]
    event_totals, later_totals = events.sum(axis=1), later.sum(axis=1)
    among_events = untied * event_totals**2 / 2
    pairs = event_totals @ later_totals + among_events.sum()
    if not pairs > 0:
        return math.nan
    leads = (events @ _leads_by_bins(events.shape[1]) * later).sum(axis=1)
    within = _lead_among_events(leads, event_totals.clip(min=1), later_totals.clip(min=1))
    return float(1 + (leads.sum() + among_events @ within) / pairs) / 2


def _lead_among_events(leads: np.ndarray, events: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Infer the lead within each interval's events, from their summed lead over the later rows.

    Where hazards are proportional and differ little, it is the latter's mean times a third of the
    share of the rows that had the event. Applying that factor to the odds of the lead also gives a
    perfect ranking a lead of 1, and is close in between if the log-hazards are about normal.
    """
    over_later = (leads / events / later).clip(-_MOST_LEAD, _MOST_LEAD)
    scaled = over_later * events / (events + later) / 3
    return scaled / (abs(scaled) + 1 - abs(over_later))


def _leads_by_bins(bins: int) -> np.ndarray:
    """Return what a pair adds to the lead, by the bins of its earlier and of its later row.

    The pairs within a bin are half as many as those in neighbouring bins. They are a third as far
    apart, and so have a third of the lead. The neighbours therefore count a sixth more.
    """
    apart = np.subtract.outer(np.arange(bins), np.arange(bins))
    return np.sign(apart) * np.where(abs(apart) == 1, 7 / 6, 1)


def _orders_within(ends: Sequence[float], has_whole_times: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return two chances for each interval: that two of its events are at different times, and
    that a row which was censored in it was still followed at one of its events."""
    untied, censored_later = np.ones(len(ends)), np.full(len(ends), 0.5)
    if not has_whole_times:
        return untied, censored_later
    for place, (start, end) in enumerate(pairwise([0, *ends])):
        events = np.arange(math.floor(start) + 1, math.floor(end) + 1)
        censored = np.arange(math.ceil(start), math.ceil(end))
        untied[place] = 1 - 1 / max(len(events), 1)
        followed = censored >= events[:, None]
        censored_later[place] = followed.mean() if followed.size else 1.0
    return untied, censored_later
