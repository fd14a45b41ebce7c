"""The slopes of the losses in `fl_dp.models.losses`, in Triton.

Scores are a tile of (rows, padded outputs), and are zero in the padding.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fl_dp.engines.lane import FUSED_LOSSES
from fl_dp.models import losses

_HINGE = tl.constexpr(FUSED_LOSSES.index(losses.HINGE))
_SQUARED_ERROR = tl.constexpr(FUSED_LOSSES.index(losses.SQUARED_ERROR))
_HAZARD = tl.constexpr(FUSED_LOSSES.index(losses.HAZARD))
_HINGE_WIDTH = tl.constexpr(losses.HINGE_WIDTH)
_HAZARD_OWN = tl.constexpr(losses.HAZARD_OWN)
_HAZARD_START = tl.constexpr(losses.HAZARD_START)


@triton.jit
def _cross_entropy_slopes(scores, is_label, is_output):
    logits = tl.where(is_output, scores, -float("inf"))
    odds = tl.exp(logits - tl.max(logits, 1)[:, None])
    return odds / tl.sum(odds, 1)[:, None] - tl.where(is_label, 1.0, 0.0)


@triton.jit
def _hinge_slopes(scores, is_label):
    signs = tl.where(is_label, 1.0, -1.0)
    gaps = 1 + _HINGE_WIDTH - signs * scores
    return -signs * tl.minimum(tl.maximum(gaps / (2 * _HINGE_WIDTH), 0.0), 1.0)


@triton.jit
def _mixed(values, INTERVALS: tl.constexpr):
    """Count what a row's values have in common in full, and their departures by HAZARD_OWN."""
    common = (tl.sqrt_rn(tl.full((), INTERVALS, tl.float32)) - _HAZARD_OWN) / INTERVALS
    return values * _HAZARD_OWN + common * tl.sum(values, 1)[:, None]


@triton.jit
def _hazard_slopes(scores, targets, INTERVALS: tl.constexpr):
    intervals = tl.arange(0, scores.shape[1])[None, :]
    left = tl.load(targets)[:, None] - intervals.to(tl.float32)
    exposure = tl.minimum(tl.maximum(left, 0.0), 1.0)
    events = tl.where(left == 1, tl.load(targets + 1)[:, None], 0.0)
    log_odds = _mixed(scores, INTERVALS) + _HAZARD_START
    residuals = exposure / (1 + tl.exp(tl.minimum(-log_odds, 80.0))) - events
    return _mixed(tl.where(intervals < INTERVALS, residuals, 0.0), INTERVALS)


@triton.jit
def loss_slopes(scores, labels, targets, SPEC: tl.constexpr):
    """Return the gradient of each row's loss in its scores, with zeros in the padding.

    A loss of classes reads `labels`. The others read `targets`, which points at each row's first.
    """
    OUTPUTS: tl.constexpr = SPEC.layers[SPEC.depth - 1].units
    outputs = tl.arange(0, scores.shape[1])[None, :]
    if SPEC.loss == _SQUARED_ERROR:
        slopes = scores - tl.load(targets)[:, None]
    elif SPEC.loss == _HAZARD:
        slopes = _hazard_slopes(scores, targets, OUTPUTS)
    elif SPEC.loss == _HINGE:
        slopes = _hinge_slopes(scores, outputs == labels[:, None])
    else:
        slopes = _cross_entropy_slopes(scores, outputs == labels[:, None], outputs < OUTPUTS)
    return tl.where(outputs < OUTPUTS, slopes, 0.0)
