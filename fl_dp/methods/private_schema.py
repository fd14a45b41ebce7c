"""`dataset.schema=private`: what the columns hold, estimated under DP from the held-out rows.

No client trains on those rows, so by parallel composition training keeps its whole budget. Real
sites and descriptions estimate so, and `release_schema` builds on it.

A row adds one to a histogram of each column: of its texts, or of its numbers by sign and power of
two, each with the notation that the cell shows by itself. The counts get Gaussian noise, and only
those above a threshold are kept, which one row alone almost never reaches (the Gaussian sparse
histogram; Wilkins et al. 2022). The column's kind and notation are a vote among those counts. Two
histograms with equal bins then narrow each range. All compose as one Gaussian release at δ/2, and
the rest of δ pays for the threshold.
"""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.accounting.entry import Entry
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.encoding.features import Category, Feature, Number
from fl_dp.data.encoding.fitting import MOST_VALUES, Declarations, declared_features, month_of
from fl_dp.data.encoding.schema import Estimate, TrainingCells
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.reading import cells, notation
from fl_dp.errors import FlDpError
from fl_dp.gate.client import SERVER
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Arrays, Ask, Public, Query
from fl_dp.gate.rows import FixedRows
from fl_dp.methods.schema_queries import (
    BINS,
    COUNT_IN_A_MEAN,
    DATE,
    MARKS,
    NUMBER,
    ORDERS,
    SCHEMA,
    TEXT,
    Cells,
    Names,
    Range,
    Values,
    VectorSum,
)
from fl_dp.streams import Streams

# The first histograms' shares of the precision, 1/σ², are in these proportions.
_WEIGHT_OF_LABELS, _WEIGHT_OF_BOUNDED = 3.0, 0.25  # against 1 for an undeclared column
_NARROWING_SHARE, _NARROWINGS = 0.4, 2
_YEARS = 1900.0, 2100.0  # the first range of a column of dates
_LEAST_COMMON = 0.2  # the share of a column's rows that its common values must cover
_LEAST_INSIDE = 0.7  # the share of a column's numbers that its range must cover


@dataclass(frozen=True)
class PrivateSchema:
    """Estimates the schema of a table that this process holds, through a gate."""

    epsilon: float
    delta: float
    neighbours: str
    streams: Streams
    for_means: float = 0.0  # the share of the precision that is left for encoded columns' means

    @property
    def entry(self) -> Entry:
        """What the schema and the means cost together."""
        return schema_entry(self.epsilon, self.delta)

    def __call__(
        self,
        inputs: pd.DataFrame,
        labels: pd.DataFrame,
        declarations: Declarations,
        fingerprint: str,
        training: TrainingCells | None = None,
    ) -> Estimate:
        """Estimate the held-out `inputs` and `labels`. No training row is asked."""
        gate = self._gate(1 - self.for_means)
        gate.hold("held_out", FixedRows(SERVER, Cells(inputs, labels)))
        stream = f"schema {fingerprint}"
        questions = Questions(list(inputs), list(labels), declarations, self.delta, stream)
        estimate, unbounded = questions.estimate(gate.ask, len(inputs), inputs.attrs)
        if unbounded:
            years = ", a date's in years" if any(unbounded.values()) else ""
            bounds = " ".join(shlex.quote(f"dataset.bounds.{n}=[LOW,HIGH]") for n in unbounded)
            raise FlDpError(
                f"{', '.join(unbounded)}: the held-out rows are too few to find the range under "
                f"DP. Declare what is publicly known{years}, as in {bounds}, or use dataset.drop."
            )
        return estimate

    def means(self, vectors_by_name: Mapping[str, Features]) -> list[np.ndarray]:
        """For each encoded column, the mean of the vectors that are not zero.

        Each vector is one unit's. A mean is shrunk towards zero as far as its noise calls for.
        """
        gate, means = self._gate(self.for_means), []
        for name, vectors in vectors_by_name.items():
            gate.hold("held_out", FixedRows(SERVER, vectors))
            answers = gate.ask(VectorSum(f"mean {name}"), Public(0), 1 / len(vectors_by_name))
            sums, count = answers.total[:-1], answers.total[-1] / COUNT_IN_A_MEAN
            signal = max(1 - len(sums) * answers.pooled_noise**2 / (sums @ sums), 0)
            mean = sums / max(count, 1) * signal
            means.append(mean / max(np.linalg.norm(mean), 1))
        return means

    def _gate(self, share: float) -> Gate:
        """A gate that can spend this share of the entry's precision, and no more."""
        entry = self.entry
        part = replace(entry, noise_multiplier=entry.noise_multiplier / math.sqrt(share))
        return Gate(Ledger((part,)), self.streams.seed, self.neighbours)


def schema_entry(epsilon: float, delta: float) -> Entry:
    """The ledger's entry for a schema that is estimated within this budget."""
    from fl_dp.accounting.gaussian import multiplier

    entry = Entry(1.0, 1, multiplier(epsilon, delta / 2), delta, "sparse_histogram", (epsilon,))
    return replace(entry, purpose=SCHEMA, rows="held_out", rounds=(0,))


class RoughRange(NamedTuple):
    """A column of numbers or dates, with the range that its first histogram gave."""

    arrays: Arrays  # as `Range.arrays` makes them
    has_gaps: bool


@dataclass(frozen=True, eq=False)
class Questions:
    """What is asked about a table's held-out rows, wherever they lie. It holds no row."""

    inputs: Sequence[str]
    labels: Sequence[str]  # the target and the protected columns, where their values are unknown
    declarations: Declarations
    delta: float  # of the ledger's entry
    stream: str = SCHEMA

    @property
    def _columns(self) -> list[str]:
        return sorted(name for name in self.inputs if name not in self.declarations.categories)

    def queries(self) -> list[tuple[Query, Arrays]]:
        """Every query that `estimate` may ask, each with public arrays of the right shapes."""
        ranges = [(self._range(name), Range.arrays(0, 1, False, False)) for name in self._columns]
        return [*((query, {}) for query in self._first_histograms()), *ranges]

    def estimate(self, ask: Ask, rows: int, attrs: Mapping) -> tuple[Estimate, dict[str, bool]]:
        """The schema of so many rows, from a file with these `attrs`.

        It also returns the columns whose range could not be found, with whether each holds dates.
        """
        names, common = {}, {}
        for query, share in self._first_histograms().items():
            keys = pooled_keys(ask(query, Public(0), share).values)
            if isinstance(query, Names):
                names[query.column] = keys.sort_values("rows", ascending=False)["text"].tolist()
            else:
                common[query.column] = keys

        kinds = {name: self._kind(name, common, rows, attrs) for name in common}
        rough = {name: kind for name, kind in kinds.items() if isinstance(kind, RoughRange)}
        features = {name: kind for name, kind in kinds.items() if not isinstance(kind, RoughRange)}
        unbounded = {}
        for name, first_range in rough.items():
            share = _NARROWING_SHARE / _NARROWINGS / len(rough)
            number = _narrowed(ask, self._range(name), first_range, share)
            holds_dates = self._range(name).reading(first_range.arrays)[0] == "year"
            features[name] = [number] if number else []
            if not number:
                unbounded[name] = holds_dates
            elif holds_dates:
                features[name].append(month_of(name, number.notation, first_range.has_gaps))
        return Estimate(features, names), unbounded

    def _first_histograms(self) -> dict[Names | Values, float]:
        """The histogram of each label and each column, with its share of the precision."""
        declared, columns = self.declarations, self._columns
        if not (columns or self.labels):
            return {}
        exposure = self.delta / 4 / (len(columns) + len(self.labels))
        weights: dict[Names | Values, float] = {
            Names(column=name, exposure=exposure, stream=self.stream): _WEIGHT_OF_LABELS
            for name in sorted(self.labels)
        }
        for name in columns:
            query = Values(
                column=name, exposure=exposure, declarations=declared, stream=self.stream
            )
            weights[query] = _WEIGHT_OF_BOUNDED if name in declared.bounds else 1.0
        together = 1.0 if declared.bounds.keys() >= set(columns) else 1 - _NARROWING_SHARE
        total = sum(weights.values())
        return {query: together * weight / total for query, weight in weights.items()}

    def _range(self, name: str) -> Range:
        return Range(column=name, declarations=self.declarations, stream=self.stream)

    def _kind(
        self, name: str, common: dict[str, pd.DataFrame], rows: int, attrs: Mapping
    ) -> list[Feature] | RoughRange:
        """A column's features, or its first range, from the keys that passed the threshold."""
        keys, declared = common[name], self.declarations
        texts = keys[keys["kind"] == TEXT]
        filled = keys[(keys["kind"] != TEXT) | cells.filled(keys["text"])]
        if (keys["kind"] == NUMBER).any():  # limits, such as <5, are then no texts
            filled = filled[~cells.each(filled["text"], cells.is_limit, bool)]
        if not filled.empty:
            kind = filled.groupby("kind")["rows"].sum().idxmax()
        elif name in declared.bounds:
            kind = DATE if name in declared.dates else NUMBER
        else:
            return []

        if kind == TEXT:
            # Where few rows share a value, the common ones may be some people's names.
            filled_rows = rows - keys.drop(filled.index)["rows"].sum()
            if filled["rows"].sum() < _LEAST_COMMON * filled_rows:
                return []
            return [Category(name, tuple(sorted(texts.nlargest(MOST_VALUES, "rows")["text"])))]

        if kind == DATE:
            second = self._date_order(name, common) == ORDERS[1]
            low, high = _YEARS
        else:
            second = self._decimal_mark(name, common, attrs) == MARKS[1]
            numbers = keys[keys["kind"] == NUMBER]
            in_thousands = numbers["form"] == ("1.234" if second else "1,234")
            edges = np.outer(numbers["edge"] * np.where(in_thousands, 1000, 1), [1, 2])
            low, high = edges.min(initial=math.inf), edges.max(initial=-math.inf)
        arrays = Range.arrays(low, high, kind == DATE, second)
        if name in declared.bounds:
            return declared_features(name, *self._range(name).reading(arrays), True, declared)
        return RoughRange(arrays, not texts.empty) if low < high < math.inf else []

    def _date_order(self, name: str, common: dict[str, pd.DataFrame]) -> str | None:
        order = self.declarations.date_order or _vote(name, common, ORDERS)
        if not order and "1/2" in set(common[name]["form"]):
            raise notation.unclear_order(name, "01/02/2024")
        return order

    def _decimal_mark(
        self, name: str, common: dict[str, pd.DataFrame], attrs: Mapping
    ) -> str | None:
        mark = self.declarations.decimal or _vote(name, common, MARKS)
        forms = set(common[name]["form"])
        if not mark and ("1,234" in forms or ("1.234" in forms and attrs.get("separator") == ";")):
            raise notation.unclear_mark(name, min(forms & {"1,234", "1.234"}))
        return mark


def pooled_keys(by_client: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The keys that any client released, with their noisy counts added up as `rows`."""
    if len(by_client) == 1:
        return by_client[0]
    keys = pd.concat(by_client)
    return keys.groupby([name for name in keys if name != "rows"], as_index=False).sum()


def _vote(name: str, common: dict[str, pd.DataFrame], forms: tuple[str, str]) -> str | None:
    """The commoner of two notations in the column, or else in the whole table."""
    for keys in (common[name], pd.concat(common.values())):
        if len(shown := keys[keys["form"].isin(forms)]):
            return str(shown.groupby("form")["rows"].sum().idxmax())
    return None


def _narrowed(ask: Ask, query: Range, rough: RoughRange, share: float) -> Number | None:
    """The column's feature after its range has been narrowed, or None if the noise hides it."""
    low, high = map(float, rough.arrays["ends"])
    for _ in range(_NARROWINGS):
        arrays = {**rough.arrays, "ends": np.array([low, high])}
        answers = ask(query, Public(0, arrays=arrays), share)
        below, *inside, above = answers.total
        counts = np.array([below + inside[0], *inside[1:-1], inside[-1] + above])
        # Each end moves in until what it has passed is clearly more than noise.
        clear = 3 * answers.pooled_noise * np.sqrt(np.arange(2, BINS + 2))
        first = np.argmax(np.cumsum(counts) > clear)
        last = BINS - np.argmax(np.cumsum(counts[::-1]) > clear)
        kept = slice(first, last) if first < last else slice(0, BINS)
        edges = np.linspace(low, high, BINS + 1)
        low, high = float(edges[kept.start]), float(edges[kept.stop])
    if sum(inside[kept]) < max(_LEAST_INSIDE * counts.sum(), clear[-1]):
        return None
    middles, weights = ((edges[1:] + edges[:-1]) / 2)[kept], counts[kept].clip(min=1e-9)
    centre = float(np.average(middles, weights=weights))
    deviation = math.sqrt(np.average((middles - centre) ** 2, weights=weights))
    scale = max(deviation, float(edges[1] - edges[0]))
    reader, form = query.reading(rough.arrays)
    return Number(query.column, reader, form, low, high, centre, scale, rough.has_gaps)
