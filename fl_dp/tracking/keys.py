"""Spells groups' names for metric keys, which MLflow limits to a few kinds of character."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache

GROUP_TAG = "group/"  # + a key's spelling of a group, for those that had to be respelt

_WORDS = {"<=": "le ", ">=": "ge ", "<": "lt ", ">": "gt ", "=": "eq ", "+": " plus "}
_ALLOWED = re.compile(r"\w([\w .-]{0,98}\w)?")


@cache
def group_key(group: str) -> str:
    """Return a group's name if MLflow takes it, or else a readable stand-in that is unique."""
    if _ALLOWED.fullmatch(group):
        return group
    worded = re.sub("|".join(map(re.escape, _WORDS)), lambda match: _WORDS[match[0]], group)
    digest = hashlib.sha256(group.encode()).hexdigest()[:8]
    return "_".join([*re.findall(r"\w+", worded[:80]), digest])


def spelling_tags(groups: Iterable[str]) -> dict[str, str]:
    """Return the tags from which `metric_name` gets these groups' names back."""
    return {GROUP_TAG + group_key(group): group for group in groups if group_key(group) != group}


def metric_key(metric: str) -> str:
    """Return the key that a metric is logged under. One group's metric is family/name/group."""
    parts = metric.split("/", 2)
    return "/".join([*parts[:2], *map(group_key, parts[2:])])


def metric_name(key: str, tags: dict[str, str]) -> str:
    """Return the name of the metric that a run with these tags logged under `key`."""
    parts = key.split("/", 2)
    return "/".join([*parts[:2], *(tags.get(GROUP_TAG + part, part) for part in parts[2:])])
