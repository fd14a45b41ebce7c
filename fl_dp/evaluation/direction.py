"""Which way a metric gets better, and the values that it can take."""

import math
import re

_LOWER_IS_BETTER = re.compile(
    r"(validation/)?(loss|privacy/.*|audit/.*|fairness/(dfba|gei|fpr/.*|.*_difference))"
)
_A_SHARE = re.compile(
    r"(validation/)?((balanced_)?accuracy|f1|precision|recall|roc_auc|average_precision"
    r"|(clients|local)/accuracy_(min|mean)"
    r"|audit/(reference_)?(auc|tpr_at_1pct_fpr)(/.*)?"
    r"|fairness/((tpr|fpr|selection_rate|accuracy|roc_auc)/.*"
    r"|(equalized_odds|demographic_parity)_difference))"
)
_NOT_NEGATIVE = re.compile(
    r"(validation/)?(loss|privacy/.*|fairness/(gei|eor/.*)|audit/epsilon_lower)"
)


def span(metric: str) -> tuple[float, float]:
    if _A_SHARE.fullmatch(metric):
        return 0.0, 1.0
    return 0.0 if _NOT_NEGATIVE.fullmatch(metric) else -math.inf, math.inf


def badness(metric: str, value: float) -> float:
    """Lower is better, and an undefined value is the worst."""
    if math.isnan(value):
        return math.inf
    return value if _LOWER_IS_BETTER.fullmatch(metric) else -value
