"""Events of Google's `dp_accounting` as plain data, from which anybody can work out a logged ε.

They are written without importing that library, which takes a second.
"""

from typing import Any, NamedTuple

import numpy as np

# The name of an event's class under "type", and its fields under their own names.
PlainEvent = dict[str, Any]


class Term(NamedTuple):
    """One of the (ε, δ) that add up to what a set of rows has spent."""

    event: PlainEvent | None  # None where ε follows from a proof that no event can express
    epsilon: float
    delta: float
    accountant: str = "pld"  # or "rdp": the library's accountant that gives this ε
    relation: str = "ADD_OR_REMOVE_ONE"  # the `NeighboringRelation` that the accountant is given
    times: int = 1  # how often its ε and δ are added

    def as_json(self) -> dict[str, Any]:
        """Return its fields, with None for an infinite ε, which JSON lacks."""
        return self._asdict() | {"epsilon": self.epsilon if np.isfinite(self.epsilon) else None}


class Releases(NamedTuple):
    """Gaussian releases with independent noise, each over its own Poisson sample."""

    noise_multiplier: float
    sample_rate: float
    steps: int

    def event(self) -> PlainEvent:
        """Return the event of all these releases."""
        once: PlainEvent = {"type": "GaussianDpEvent", "noise_multiplier": self.noise_multiplier}
        if self.sample_rate < 1:
            sampled = {"sampling_probability": self.sample_rate, "event": once}
            once = {"type": "PoissonSampledDpEvent", **sampled}
        return {"type": "SelfComposedDpEvent", "event": once, "count": self.steps}


def composed(events: list[Any]) -> PlainEvent:
    """Return the event in which all of these happen."""
    return events[0] if len(events) == 1 else {"type": "ComposedDpEvent", "events": events}


def as_plain(value: Any) -> Any:
    """Turn a `dp_accounting` event, or one of its fields, into data that JSON can hold."""
    if isinstance(value, list | tuple | np.ndarray):
        return [as_plain(item) for item in value]
    if fields := [field.name for field in getattr(value, "__attrs_attrs__", ())]:
        plain_fields = {name: as_plain(getattr(value, name)) for name in fields}
        return {"type": type(value).__name__, **plain_fields}
    if hasattr(value, "to_named_tuple"):  # an event without fields
        return {"type": type(value).__name__}
    return value.item() if isinstance(value, np.generic) else value


def from_plain(value: Any) -> Any:
    """Build the `dp_accounting` event, or the field of one, that this data describes."""
    from dp_accounting import dp_event

    if isinstance(value, list):
        return [from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: from_plain(item) for name, item in value.items() if name != "type"}
    return getattr(dp_event, value["type"])(**fields)
