"""What an encoding that was estimated under DP has lost of one that was fitted without noise."""

from collections.abc import Iterable, Sequence

from fl_dp.data.encoding.features import Category, Encoding, Feature, Number
from fl_dp.data.names import first_few

_MOST_LISTED = 6


def losses(study: Encoding, release: Encoding) -> dict[str, str]:
    """Say, for each of the study's columns that the release drops or coarsens, what it loses.

    A single value that the release does not name is no loss. It has the place for other values to
    itself, and so keeps a weight of its own.
    """
    kept = _first_by_column(release.features)
    lost = {}
    for name, used in _first_by_column(study.features).items():
        if text := _loss(used, kept.get(name)):
            lost[name] = text
    return lost


def _first_by_column(features: Sequence[Feature]) -> dict[str, Feature]:
    first: dict[str, Feature] = {}
    for feature in features:
        first.setdefault(feature.column, feature)
    return first


def _loss(used: Feature, kept: Feature | None) -> str:
    if kept is None:
        return "is left out"
    if isinstance(used, Category) and isinstance(kept, Category):
        named = zip(used.values, used.names, strict=True)
        merged = [name for value, name in named if value not in kept.values]
        return f"merges {listing(merged)}" if len(merged) > 1 else ""
    if isinstance(used, Number) and isinstance(kept, Category):
        return "is read as categories, so that its numbers are merged"
    is_flag = isinstance(kept, Number) and (kept.low, kept.high) == (0, 1)
    if is_flag and isinstance(used, Number) and used.high >= 2:
        return "merges all its numbers from 1 upwards"
    return ""


def listing(values: Iterable[str]) -> str:
    """List the first few values, for a message."""
    shown = [repr(value) if value else "an empty cell" for value in values]
    return first_few(shown, _MOST_LISTED)
