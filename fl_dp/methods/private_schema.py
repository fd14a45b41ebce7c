"""`dataset.schema=private`: each column's kind, range and categories, estimated under DP.

It reads the held-out rows alone. No client trains on those, so by parallel composition training
keeps its whole budget, and the model is private for the held-out rows too.

A row adds one to a histogram of each column: of its texts, or of its numbers by sign and power of
two. The counts get Gaussian noise, and only those above a threshold are kept, which one row alone
almost never reaches (the Gaussian sparse histogram; Wilkins et al. 2022). Two histograms with
equal bins then narrow each range. All three compose as one Gaussian release at δ/2, and the rest of
δ pays for the threshold.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from fl_dp.accounting.entry import Entry
from fl_dp.accounting.private_sum import PrivateSum, count_sensitivity
from fl_dp.data.encoding.features import READERS, Category, Feature, Number
from fl_dp.data.encoding.fitting import MOST_VALUES, Declarations, month_of
from fl_dp.data.reading import cells, notation
from fl_dp.data.reading.meanings import names_a_code
from fl_dp.streams import Streams

_FIRST_SHARE = 0.6  # of the release's precision, 1/σ²
_NARROWINGS, _BINS = 2, 16
_YEARS = 1900.0, 2100.0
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

    def __call__(
        self, rows: pd.DataFrame, known: Declarations, fingerprint: str
    ) -> Mapping[str, list[Feature]]:
        from scipy.special import ndtri

        columns = sorted(column for column in rows if not known.declares(column))
        if not columns:
            return {}
        private, share = PrivateSum(self.entry, self.streams), _FIRST_SHARE / len(columns)
        sensitivity, stream = count_sensitivity(self.neighbours), f"schema {fingerprint}"
        threshold = 1 - private.std(sensitivity, share) * ndtri(self.delta / 4 / len(columns))
        found: dict[str, list[Feature]] = {}
        rough = {}
        for name in columns:
            counts, forms = _histogram(rows[name], rows, known)
            counts[:] = private.release(counts.to_numpy(), sensitivity, share, stream)
            kind = _kind(name, counts[counts > threshold], known, *forms)
            if isinstance(kind, _Rough):
                rough[name] = kind
            else:
                found[name] = kind
        for name, kind in rough.items():
            share = (1 - _FIRST_SHARE) / _NARROWINGS / len(rough)
            release = partial(private.release, sensitivity=sensitivity, share=share, stream=stream)
            found[name] = [_narrowed(rows[name], kind, private.std(sensitivity, share), release)]
            if kind.reader == "year":
                found[name].append(month_of(name, kind.notation, kind.gaps))
        return found

    @property
    def entry(self) -> Entry:
        from fl_dp.accounting.gaussian import multiplier

        sigma = multiplier(self.epsilon, self.delta / 2)
        spending = self.delta, "sparse_histogram", (self.epsilon,)
        return Entry(1.0, 1, sigma, *spending, purpose="schema", rows="held_out", rounds=(0,))


def _histogram(
    column: pd.Series, table: pd.DataFrame, known: Declarations
) -> tuple[pd.Series, tuple[str, str]]:
    """Counts by (kind, text, lower edge), each cell judged by itself; and the notations used."""
    if pd.api.types.is_object_dtype(column):
        column = column.where(column.map(pd.api.types.is_scalar))
    mark = known.decimal or notation.decimal_mark(column, table)
    order = known.date_order or notation.date_order(column)
    values = READERS[known.readers.get(str(column.name), "number")](column, mark)
    name = str(column.name)
    coded = isinstance(column.dtype, pd.CategoricalDtype) or (known.infers and names_a_code(name))
    order += cells.SERIAL * (name in known.dates)
    number = ~np.isnan(values) & (not coded and name not in known.dates)  # a code's are names
    text = ~number
    text[text] = np.isnan(cells.years(column[text], order))
    keys = pd.DataFrame({"kind": np.select([number, text], [_NUMBER, _TEXT], _DATE), "text": ""})
    keys.loc[text, "text"] = cells.each(column[text], cells.name)
    keys["edge"] = np.where(number, np.ldexp(np.sign(values), np.frexp(values)[1] - 1), 0)
    return keys.value_counts().sort_index().astype(float), (mark, order)


def _kind(
    name: str, kept: pd.Series, known: Declarations, mark: str, order: str
) -> list[Feature] | _Rough:
    """From the noisy counts that passed the threshold."""
    keys = kept.rename("rows").reset_index()
    filled = keys[(keys["kind"] != _TEXT) | cells.filled(keys["text"])]
    if filled.empty:
        return []
    kind, texts = filled.groupby("kind")["rows"].sum().idxmax(), keys[keys["kind"] == _TEXT]
    if kind == _TEXT:
        return [Category(name, tuple(sorted(texts.nlargest(MOST_VALUES, "rows")["text"])))]
    if kind == _DATE:
        return _Rough("year", order, *_YEARS, not texts.empty)
    edges = np.outer(keys["edge"][keys["kind"] == _NUMBER], [1, 2])
    low, high = float(edges.min()), float(edges.max())
    reader = known.readers.get(name, "number")
    return _Rough(reader, mark, low, high, not texts.empty) if low < high < math.inf else []


def _narrowed(
    column: pd.Series, rough: _Rough, noise_std: float, release: Callable[[np.ndarray], np.ndarray]
) -> Number:
    values, low, high = READERS[rough.reader](column, rough.notation), rough.low, rough.high
    values = values[~np.isnan(values)]
    for _ in range(_NARROWINGS):
        counts, edges = np.histogram(values.clip(low, high), _BINS, (low, high))
        noisy = release(counts)
        # Each end moves in until what it has passed is clearly more than noise.
        clear = 3 * noise_std * np.sqrt(np.arange(1, _BINS + 1))
        first, from_last = (np.argmax(np.cumsum(each) > clear) for each in (noisy, noisy[::-1]))
        kept = slice(first, _BINS - from_last) if first < _BINS - from_last else slice(0, _BINS)
        low, high = float(edges[kept.start]), float(edges[kept.stop])
    middles, weights = ((edges[1:] + edges[:-1]) / 2)[kept], noisy[kept].clip(min=1e-9)
    centre = float(np.average(middles, weights=weights))
    spread = math.sqrt(np.average((middles - centre) ** 2, weights=weights))
    scale = max(spread, float(edges[1] - edges[0]))
    return Number(
        str(column.name), rough.reader, rough.notation, low, high, centre, scale, rough.gaps
    )
