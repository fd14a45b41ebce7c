"""What a study has not declared is estimated before training, and declared from then on.

The queries and the estimate are those of `dataset.schema=private`, asked of the sites' held-out
rows. Each site reads numbers and dates in the notation that its own file states.
"""

from fl_dp.data.encoding.features import Number
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.quantities import as_number
from fl_dp.data.settings import listed
from fl_dp.errors import FlDpError
from fl_dp.gate.query import Ask
from fl_dp.methods.private_schema import Questions
from fl_dp.network.settings import Settings
from fl_dp.network.tables import declarations, undeclared
from fl_dp.network.terms import Terms


def questions_of(terms: Terms, declared: Declarations) -> Questions:
    """What is asked about the columns that the terms leave undeclared."""
    setup = terms.setup
    if not setup.job.task.has_classes:
        declared = as_number(declared, str(setup.source.target))
    notations = declared.readers, declared.decimal, declared.date_order
    only_notations = Declarations({}, {}, *notations, dates=declared.dates)
    return Questions(*undeclared(setup), only_notations, terms.schema_entry.delta)


def with_estimates(terms: Terms, ask: Ask) -> Settings:
    """The terms' settings, with the bounds and categories that the sites' noisy counts give."""
    settings, setup = terms.settings, terms.setup
    questions = questions_of(terms, declarations(setup))
    estimate, _ = questions.estimate(ask, terms.held_out, {})
    bounds = dict(settings.get("dataset.bounds", {}))
    categories = dict(settings.get("dataset.categories", {}))
    dates, lacking = set(map(str, listed(setup.schema.dates))), []

    for name in questions.inputs:
        first = next(iter(estimate.features[name]), None)
        if isinstance(first, Number):
            bounds[name] = [first.low, first.high]
            if first.reader == "year":
                dates.add(name)
        elif first and name != setup.source.target:  # a target among the inputs is a number
            categories[name] = list(first.values)
        else:
            lacking.append(name)
    for name in questions.labels:
        categories[name] = estimate.names[name]
        if len(categories[name]) < 2:
            lacking.append(name)
    if lacking:
        raise FlDpError(
            f"The sites have too few held-out rows to estimate {', '.join(lacking)} under DP. "
            "Declare their dataset.bounds or dataset.categories. The attempt has cost each site "
            f"ε = {terms.schema_entry.epsilon:g}."
        )
    settings = settings | {"dataset.bounds": bounds, "dataset.categories": categories}
    return settings | ({"dataset.dates": sorted(dates)} if dates else {})
