"""Turns settings into MLflow's params, which have flat keys and text values, and back."""

import json
import math
from dataclasses import fields
from typing import Any

from fl_dp.identity import digest

LONGEST_PARAM = 6000  # MLflow cuts off the rest


def plain(component: Any) -> dict[str, Any]:
    """Return a dataclass's fields as values that YAML and JSON can hold."""
    return {field.name: _lists(getattr(component, field.name)) for field in fields(component)}


def neutral_values(kind: Any) -> dict[str, Any]:
    """Return a dataclass's later settings, at the values that leave a job as it was before."""
    return {field.name: field.default for field in fields(kind) if field.metadata.get("neutral")}


def _lists(value: object) -> object:
    if isinstance(value, dict):
        return {key: _lists(item) for key, item in value.items()}
    return [_lists(item) for item in value] if isinstance(value, tuple | list) else value


def flatten(settings: dict[str, Any]) -> dict[str, str]:
    """Turn sections of settings into params. A section's `name` goes under the section's key."""
    params = {}
    for key, node in settings.items():
        for name, value in node.items() if isinstance(node, dict) else [("name", node)]:
            params[key if name == "name" else f"{key}.{name}"] = spell(value)
    return params


def spell(value: object) -> str:
    """Write a setting's value as a param. This spelling is part of every job's id."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, list):
        return f"[{','.join(json.dumps(v) if isinstance(v, str) else spell(v) for v in value)}]"
    return json.dumps(value, ensure_ascii=False, default=repr)


def abridged(text: str) -> str:
    """Return a param as it is stored. A long one keeps its start and a digest of the whole."""
    return text if len(text) < LONGEST_PARAM else f"{text[:40]}... {digest(text)}"


def read(text: str) -> object:
    """Read a param as a number, a truth value or None where it is one, and otherwise as text."""
    if text in ("null", "true", "false", "inf"):
        return {"null": None, "true": True, "false": False, "inf": math.inf}[text]
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, int | float) else text


def label(values: dict[str, object]) -> str:
    """Write settings as in "mechanism=dpsgd alpha=0.1". A key keeps its section only in a clash."""
    short = [key.rpartition(".")[2] for key in values]
    return " ".join(
        f"{name if short.count(name) == 1 else key}={spell(value)}"
        for name, (key, value) in zip(short, values.items(), strict=True)
    )
