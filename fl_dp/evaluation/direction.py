"""Which way a metric gets better."""

import math
import re

_LOWER_IS_BETTER = re.compile(
    r"(validation/)?(loss|privacy/.*|audit/.*|fairness/(dfba|gei|fpr/.*|.*_difference))"
)


def badness(metric: str, value: float) -> float:
    """Lower is better, and an undefined value is the worst."""
    if math.isnan(value):
        return math.inf
    return value if _LOWER_IS_BETTER.fullmatch(metric) else -value
