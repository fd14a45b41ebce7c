"""What a study has not declared is estimated before training, and declared from then on.

Each site estimates it from noisy histograms of its own held-out rows. The coordinator takes every
category that some site found, and the range that spans theirs.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.encoding.features import Number
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.quantities import as_number
from fl_dp.errors import FlDpError
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.network.settings import Settings
from fl_dp.network.tables import undeclared

_Found = TypeAdapter(
    tuple[dict[str, tuple[float, float]], dict[str, list[str]], list[str]]
)  # bounds, categories and dates


def estimate(
    setup: Setup, rows: pd.DataFrame, known: Declarations, estimator: PrivateSchema
) -> list[Any]:
    """At a site. It follows from the noisy counts alone."""
    inputs, labels = undeclared(setup)
    if setup.schema.task != "classification":
        known = as_number(known, str(setup.source.target))
    known = Declarations({}, {}, known.readers, known.decimal, known.date_order, dates=known.dates)
    found = estimator(rows[inputs], rows[labels], known, "", leave_out_unknown=True)
    bounds, categories, dates = {}, dict(found.names), []
    for name, first in ((name, own[0]) for name, own in found.features.items() if own):
        if isinstance(first, Number):
            bounds[name] = first.low, first.high
            dates += [name] * (first.reader == "year")
        else:
            categories[name] = list(first.values)
    return [bounds, categories, dates]


def with_estimates(settings: Settings, setup: Setup, replies: Sequence[Any]) -> Settings:
    """At the coordinator."""
    found, (inputs, labels) = list(map(_Found.validate_python, replies)), undeclared(setup)
    bounds, categories = (dict(settings.get(f"dataset.{k}", {})) for k in ("bounds", "categories"))
    lacking = []
    for name in inputs + labels:
        ranges = [own[name] for own, _, _ in found if name in own]
        values = dict.fromkeys(value for _, own, _ in found for value in own.get(name, ()))
        if ranges:
            bounds[name] = [min(low for low, _ in ranges), max(high for _, high in ranges)]
        elif len(values) > (name in labels) and name != _quantity(setup):
            categories[name] = list(values)
        else:
            lacking.append(name)
    if lacking:
        raise FlDpError(
            f"No site has enough held-out rows to estimate {', '.join(lacking)} under DP. Declare "
            "their dataset.bounds or dataset.categories. The attempt has spent half of this ε."
        )
    given = setup.schema.dates
    dates = {name for _, _, own in found for name in own if name in inputs}
    dates |= set(map(str, given if isinstance(given, tuple) else [given] * (given is not None)))
    declared = {"dataset.bounds": bounds, "dataset.categories": categories}
    return settings | declared | ({"dataset.dates": sorted(dates)} if dates else {})


def _quantity(setup: Setup) -> object:
    return setup.source.target if setup.schema.task != "classification" else None
