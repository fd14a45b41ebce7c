"""`dataset.schema=private`: what the columns hold, estimated under DP from the held-out rows.

No client trains on those rows, so by parallel composition training keeps its whole budget.

A row adds one to a histogram of each column: of its texts, or of its numbers by sign and power of
two, each with the notation that the cell shows by itself. The counts get Gaussian noise, and only
those above a threshold are kept, which one row alone almost never reaches (the Gaussian sparse
histogram; Wilkins et al. 2022). The column's kind and notation are a vote among those counts. Two
histograms with equal bins then narrow each range. All compose as one Gaussian release at δ/2, and
the rest of δ pays for the threshold.
"""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from fl_dp.accounting.entry import Entry
from fl_dp.accounting.private_sum import PrivateSum, count_sensitivity
from fl_dp.data.encoding.features import READERS, Category, Feature, Number
from fl_dp.data.encoding.fitting import MOST_VALUES, Declarations, declared_features, month_of
from fl_dp.data.encoding.schema import Estimate
from fl_dp.data.reading import cells, notation
from fl_dp.data.reading.meanings import names_a_code
from fl_dp.errors import FlDpError
from fl_dp.streams import Streams

# The first histograms' shares of the precision, 1/σ², are in these proportions.
_WEIGHT_OF_LABELS, _WEIGHT_OF_BOUNDED = 3.0, 0.25  # against 1 for an undeclared column
_NARROWING_SHARE, _NARROWINGS, _BINS = 0.4, 2, 16
_COUNT = 0.3  # what a row adds to the count, beside its vector
_YEARS = 1900.0, 2100.0
_LEAST_COMMON = 0.2  # the share of a column's rows that its common values must cover
_LEAST_INSIDE = 0.7  # and that a range must
_TEXT, _NUMBER, _DATE = range(3)


@dataclass(frozen=True)
class _Rough:
    """A column of numbers or dates, with the range that the first histogram gave."""

    reader: str
    notation: str
    low: float
    high: float
    gaps: bool


@dataclass(frozen=True)
class PrivateSchema:
    epsilon: float
    delta: float
    neighbours: str
    streams: Streams
    for_means: float = 0.0  # the share of the precision that is left for encoded columns' means

    @property
    def entry(self) -> Entry:
        from fl_dp.accounting.gaussian import multiplier

        sigma = multiplier(self.epsilon, self.delta / 2)
        spending = self.delta, "sparse_histogram", (self.epsilon,)
        return Entry(1.0, 1, sigma, *spending, purpose="schema", rows="held_out", rounds=(0,))

    def mean(self, vectors: np.ndarray, share: float, stream: str) -> np.ndarray:
        """Of the vectors that are not zero. Each has a length of at most 1, and is one unit's.
        The mean is shrunk towards zero as far as its noise calls for."""
        private = PrivateSum(self.entry, self.streams)
        sensitivity = math.hypot(1.0001, _COUNT) * (2 if self.neighbours == "replace" else 1)
        totals = np.append(vectors.sum(axis=0, dtype=float), _COUNT * vectors.any(axis=1).sum())
        share *= self.for_means
        *sums, count = private.release(totals, sensitivity, share, f"mean {stream}")
        noise = len(sums) * private.std(sensitivity, share) ** 2
        mean = np.array(sums) / max(count / _COUNT, 1) * max(1 - noise / np.sum(np.square(sums)), 0)
        return mean / max(np.linalg.norm(mean), 1)

    def __call__(
        self,
        inputs: pd.DataFrame,
        labels: pd.DataFrame,
        known: Declarations,
        fingerprint: str,
        leave_out_unknown: bool = False,
    ) -> Estimate:
        from scipy.special import ndtri

        private, sensitivity = (
            PrivateSum(self.entry, self.streams),
            count_sensitivity(self.neighbours),
        )
        sensitivity /= math.sqrt(1 - self.for_means)  # which is the same as smaller shares
        release = partial(private.release, sensitivity=sensitivity, stream=f"schema {fingerprint}")
        columns = sorted(column for column in inputs if column not in known.categories)
        weights = {name: _WEIGHT_OF_BOUNDED if name in known.bounds else 1.0 for name in columns}
        first = 1.0 if known.bounds.keys() >= set(columns) else 1 - _NARROWING_SHARE
        whole = sum(weights.values()) + _WEIGHT_OF_LABELS * labels.shape[1]

        def common(counts: pd.Series, weight: float) -> pd.DataFrame:
            """The keys whose noisy counts pass the threshold, with those counts as `rows`."""
            share, chance = (
                first * weight / whole,
                self.delta / 4 / (len(columns) + labels.shape[1]),
            )
            noisy = pd.Series(
                release(counts.to_numpy(float), share=share), counts.index, name="rows"
            )
            return noisy[noisy > 1 - private.std(sensitivity, share) * ndtri(chance)].reset_index()

        names = {}
        for name in sorted(labels):
            kept = common(_spellings(labels[name]), _WEIGHT_OF_LABELS)
            names[name] = kept.sort_values("rows", ascending=False)["text"].tolist()
        counted = {name: common(_histogram(inputs[name], known), weights[name]) for name in columns}
        kinds = {name: _kind(name, counted, inputs, known) for name in columns}
        rough = {name: kind for name, kind in kinds.items() if isinstance(kind, _Rough)}
        features = {name: kind for name, kind in kinds.items() if not isinstance(kind, _Rough)}
        unknown = []
        for name, kind in rough.items():
            share = _NARROWING_SHARE / _NARROWINGS / len(rough)
            std = private.std(sensitivity, share)
            number = _narrowed(inputs[name], kind, std, partial(release, share=share))
            features[name] = [number] if number else []
            unknown += [] if number else [name]
            if number and kind.reader == "year":
                features[name].append(month_of(name, kind.notation, kind.gaps))
        if unknown and not leave_out_unknown:
            years = ", a date's in years" * any(rough[name].reader == "year" for name in unknown)
            settings = " ".join(shlex.quote(f"dataset.bounds.{n}=[LOW,HIGH]") for n in unknown)
            raise FlDpError(
                f"{', '.join(unknown)}: the held-out rows are too few to find the range under DP. "
                f"Declare what is publicly known{years}, as in {settings}, or use dataset.drop."
            )
        return Estimate(features, names)


def _spellings(column: pd.Series) -> pd.Series:
    texts = cells.each(column, lambda cell: cells.text(cell) if cells.name(cell) else "")
    return pd.Series(texts, name="text", dtype=object).value_counts().sort_index()


def _histogram(column: pd.Series, known: Declarations) -> pd.Series:
    """Counts by kind, text, lower edge and notation, each cell judged by itself."""
    name, reader = str(column.name), READERS[known.readers.get(str(column.name), "number")]
    coded = isinstance(column.dtype, pd.CategoricalDtype) or name in known.codes
    coded = (coded or (known.infers and names_a_code(name))) and name not in known.bounds
    if pd.api.types.is_object_dtype(column):
        column = column.where(column.map(pd.api.types.is_scalar))
    forms = cells.each(column, notation.form_of)
    values = reader(column, known.decimal or ".")
    if not known.decimal:  # 1,234 is binned as the smaller of its two readings
        values = np.where(np.isin(forms, [",", "1,234"]), reader(column, ","), values)
    number = ~np.isnan(values) & (not coded and name not in known.dates)
    number &= ~cells.each(column, cells.is_limit, bool) | (name in known.bounds)
    date, serial = np.zeros(len(column), bool), cells.SERIAL if name in known.dates else ""
    for order in ("dmy", "mdy"):
        date[~number] |= ~np.isnan(cells.years(column[~number], order + serial))
    told = name not in known.bounds
    keys = {
        "kind": np.select([number, date], [_NUMBER, _DATE], _TEXT),
        "text": np.where(number | date, "", cells.each(column, cells.name) if told else ""),
        "edge": np.where(number & told, np.ldexp(np.sign(values), np.frexp(values)[1] - 1), 0),
        "form": np.where(date | (number & (not known.decimal)), forms, ""),
    }
    return pd.DataFrame(keys).value_counts().sort_index()


def _vote(name: str, counted: dict[str, pd.DataFrame], forms: tuple[str, str]) -> str | None:
    """The commoner of two notations in the column, or else in the table."""
    for kept in (counted[name], pd.concat(counted.values())):
        if len(shown := kept[kept["form"].isin(forms)]):
            return str(shown.groupby("form")["rows"].sum().idxmax())
    return None


def _kind(
    name: str, counted: dict[str, pd.DataFrame], rows: pd.DataFrame, known: Declarations
) -> list[Feature] | _Rough:
    """What a column is, from the noisy counts that passed the threshold."""
    kept = counted[name]
    texts, forms = kept[kept["kind"] == _TEXT], set(kept["form"])
    filled = kept[(kept["kind"] != _TEXT) | cells.filled(kept["text"])]
    if (kept["kind"] == _NUMBER).any():  # limits, such as <5, are then no texts
        filled = filled[~cells.each(filled["text"], cells.is_limit, bool)]
    if filled.empty and name not in known.bounds:
        return []
    usual = _DATE if name in known.dates else _NUMBER
    kind = usual if filled.empty else filled.groupby("kind")["rows"].sum().idxmax()
    if kind == _TEXT:  # where few rows share a value, the common ones may be some people's names
        if filled["rows"].sum() < _LEAST_COMMON * (
            len(rows) - kept.drop(filled.index)["rows"].sum()
        ):
            return []
        return [Category(name, tuple(sorted(texts.nlargest(MOST_VALUES, "rows")["text"])))]
    if kind == _DATE:
        order = known.date_order or _vote(name, counted, ("dmy", "mdy"))
        if not order and "1/2" in forms:
            raise notation.unclear_order(name, "01/02/2024")
        reader, form = "year", (order or "dmy") + (cells.SERIAL if name in known.dates else "")
    else:
        mark = known.decimal or _vote(name, counted, (".", ","))
        if not mark and (
            "1,234" in forms or ("1.234" in forms and rows.attrs.get("separator") == ";")
        ):
            raise notation.unclear_mark(name, min(forms & {"1,234", "1.234"}))
        reader, form = known.readers.get(name, "number"), mark or "."
    if name in known.bounds:
        return declared_features(name, reader, form, True, known)
    if kind == _DATE:
        return _Rough(reader, form, *_YEARS, not texts.empty)
    numbers = kept[kept["kind"] == _NUMBER]
    thousands = numbers["form"] == ("1,234" if form == "." else "1.234")
    edges = np.outer(numbers["edge"] * np.where(thousands, 1000, 1), [1, 2])
    low, high = float(edges.min()), float(edges.max())
    return _Rough(reader, form, low, high, not texts.empty) if low < high < math.inf else []


def _narrowed(
    column: pd.Series, rough: _Rough, std: float, release: Callable[[np.ndarray], np.ndarray]
) -> Number | None:
    """None for a range that the noise cannot support."""
    values, low, high = READERS[rough.reader](column, rough.notation), rough.low, rough.high
    values = values[~np.isnan(values)]
    for _ in range(_NARROWINGS):
        counts, edges = np.histogram(values, _BINS, (low, high))
        below, *inner, above = release(
            np.array([np.sum(values < low), *counts, np.sum(values > high)])
        )
        noisy = np.array([below + inner[0], *inner[1:-1], inner[-1] + above])
        # Each end moves in until what it has passed is clearly more than noise.
        clear = 3 * std * np.sqrt(np.arange(2, _BINS + 2))
        first, from_last = (np.argmax(np.cumsum(each) > clear) for each in (noisy, noisy[::-1]))
        kept = slice(first, _BINS - from_last) if first < _BINS - from_last else slice(0, _BINS)
        low, high = float(edges[kept.start]), float(edges[kept.stop])
    if sum(inner[kept]) < max(_LEAST_INSIDE * noisy.sum(), clear[-1]):
        return None
    middles, weights = ((edges[1:] + edges[:-1]) / 2)[kept], noisy[kept].clip(min=1e-9)
    centre = float(np.average(middles, weights=weights))
    spread = math.sqrt(np.average((middles - centre) ** 2, weights=weights))
    scale = max(spread, float(edges[1] - edges[0]))
    return Number(
        str(column.name), rough.reader, rough.notation, low, high, centre, scale, rough.gaps
    )
