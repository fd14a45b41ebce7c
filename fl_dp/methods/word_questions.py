"""The questions from which a release estimates its schema, and how their noisy answers are read.

A cell's word is its text, or its number's sign and power of two, with the notation that it shows.

1. The words that many rows have, in any column, make a vocabulary (DP set union; Gopi et al. 2020).
   Columns share words such as "yes", so these are found long before any one column's would be.
2. Each column's cells are counted over that public vocabulary. These counts need no threshold for
   privacy, and are plain sums, so the clients can share their noise.
3. Each row puts its whole weight on the few of its cells that are still unexplained, which finds
   rarer levels: first within the vocabulary, and then beyond it.
4. A number's common powers of two are a rough range. Histograms within it give a centre and a
   scale, and the bounds follow from those.
"""

import math
import string
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Category, Feature, Number
from fl_dp.data.encoding.fitting import declared_category, month_of
from fl_dp.data.encoding.schema import Estimate
from fl_dp.gate.query import Answers, Ask, Public
from fl_dp.methods.private_schema import Questions, RoughRange, pooled_keys
from fl_dp.methods.schema_queries import (
    BINS,
    DATE,
    MARKS,
    NUMBER,
    ORDERS,
    TEXT,
    LeftoverCounts,
    Leftovers,
    Names,
    Range,
    Vocabulary,
    WordCounts,
    keys_of,
    word_of,
)

# Shares of the precision. What is left goes to the leftovers and the numbers.
_FOR_A_LABEL, _MOST_FOR_LABELS, _FOR_VOCABULARY, FOR_COUNTS = 0.12, 0.3, 0.12, 0.3
_WEIGHT_OF_BOUNDED, _WEIGHT_OF_LEFTOVERS = 0.25, 8.0  # against 1 for a column
_WEIGHT_OF_UNLISTED = 8.0  # a column's in all the steps, against 1 for declared categories
_FALSE_WORD = 0.001  # the chance that the noise in one step gives a column a word that it lacks
_MOST_LEFTOVER_COUNTS = 4_000  # each row makes a vector of so many

# Any table's vocabulary has these texts, and 0, 1 and the powers of two up to 512, with and
# without a decimal point.
_USUAL_TEXTS = "", *string.ascii_lowercase, "yes", "no", "true", "false", "male", "female"
_USUAL_NUMBERS = (0, ""), (1, "1"), *((2**power, "") for power in range(10))
_USUAL_WORDS = (
    *(word_of(TEXT, 0, text=text) for text in _USUAL_TEXTS),
    *(word_of(NUMBER, edge, form, text) for edge, text in _USUAL_NUMBERS for form in ("", ".")),
)
_OPPOSITES = {"0": "1", "no": "yes", "n": "y", "false": "true"}

_PASSES = 3  # the most histograms of one column of numbers
# The noise in a bin's frequency, above which one histogram takes all, and above which none helps.
_NOISY, _HOPELESS = 0.06, 0.25


@dataclass(frozen=True, eq=False)
class WordQuestions(Questions):
    """The steps that the module describes. Here `delta` is all that the thresholds may cost."""

    centres_declared: bool = True  # whether a number with declared bounds gets a noisy centre

    def estimate(self, ask: Ask, rows: int, attrs: Mapping) -> tuple[Estimate, dict[str, bool]]:
        """Estimate the schema of so many rows. A column that the noise hides has no features."""
        columns, labels, declared = self._columns, sorted(self.labels), self.declarations
        # A row can expose a key for each label, and two for each column. So can its replacement.
        exposure = self.delta / 2 / max(len(labels) + 2 * len(columns), 1)
        for_labels = min(_FOR_A_LABEL * len(labels), _MOST_FOR_LABELS)
        if labels and all(map(declared.declares, columns)):
            for_labels = _MOST_FOR_LABELS * 2 if self.inputs else 1.0
        names = {
            name: self._names(ask, name, exposure, for_labels / len(labels)) for name in labels
        }

        listed = sorted(name for name in self.inputs if name in declared.categories)
        left, shares = 1 - for_labels, {}
        for name in listed:
            share = (1 - for_labels) / (len(listed) + _WEIGHT_OF_UNLISTED * len(columns))
            shares[name] = self._declared_shares(ask, name, share, rows)
            left -= share
        if not columns:
            return Estimate({}, names, level_shares=shares), {}

        query = Vocabulary(exposure=exposure, columns=columns, stream=self.stream)
        found = pooled_keys(ask(query, Public(0), left * _FOR_VOCABULARY).values)
        vocabulary = sorted({*found["word"], *_USUAL_WORDS})
        counts, unit_noise = self._common_words(ask, vocabulary, left * FOR_COUNTS)
        left *= 1 - _FOR_VOCABULARY - FOR_COUNTS

        # A quantity needs no rarer words, which would only thin out those of the other columns.
        unsettled = {
            name: words
            for name, words in counts.items()
            if not (name in declared.bounds or _is_quantity(words))
        }
        weight = min(_WEIGHT_OF_LEFTOVERS, 2 * len(unsettled))
        for_leftovers = left * weight / (weight + max(len(columns) - len(unsettled), 1))
        rarer = self._with_leftovers(ask, unsettled, vocabulary, exposure, for_leftovers)
        all_counts = counts | rarer
        features = self._features(ask, all_counts, rows, attrs, left - for_leftovers, unit_noise)
        for feature in (feature for of_column in features.values() for feature in of_column):
            if isinstance(feature, Category):
                name = feature.column
                shares[name] = _level_shares(feature, counts[name], all_counts[name], rows)
        return Estimate(features, names, level_shares=shares), {}

    def _features(
        self,
        ask: Ask,
        counts: dict[str, pd.Series],
        rows: int,
        attrs: Mapping,
        share: float,
        unit_noise: float,
    ) -> dict[str, list[Feature]]:
        """Each column's features, from its counts by word. The numbers' histograms take `share`."""
        common = {name: keys_of(words) for name, words in counts.items()}
        features: dict[str, list[Feature]] = {}
        rough: dict[str, RoughRange] = {}
        for name, words in counts.items():
            kind = self._kind(name, common, rows, attrs)
            if isinstance(kind, RoughRange):
                rough[name] = kind
            else:
                features[name] = kind
            if name in self.declarations.bounds:
                rough |= self._within_bounds(features[name][0])
            elif _is_flag(words):
                features[name] = [self._flag(name, common, attrs)]
                rough.pop(name, None)
        for name, first_range in rough.items():
            texts = common[name].loc[common[name]["kind"] == TEXT, "rows"].sum()
            numbers, of_column = max(rows - texts, rows / 100), share / len(rough)
            noise = unit_noise / math.sqrt(of_column) / numbers
            located = self._located(ask, name, first_range, of_column, numbers, noise)
            if name not in features:
                features[name] = located
            elif located and noise < _NOISY:
                features[name][0] = _centred_as(features[name][0], located[0])
        return features

    def _within_bounds(self, number: Any) -> dict[str, RoughRange]:
        """A declared column's bounds as its rough range, unless its scale is declared too."""
        if not self.centres_declared or number.column in self.declarations.uncentred:
            return {}
        is_second = number.notation.startswith((MARKS[1], ORDERS[1]))
        arrays = Range.arrays(number.low, number.high, number.reader == "year", is_second)
        return {number.column: RoughRange(arrays, True)}

    def _declared_shares(self, ask: Ask, name: str, share: float, rows: int) -> dict[str, float]:
        """Each declared category's share of the rows, which is no less than its noise."""
        values = declared_category(name, self.declarations).values
        vocabulary = [word_of(TEXT, 0, text=value) for value in values]
        query = WordCounts(column=name, vocabulary=vocabulary, stream=self.stream)
        answers = ask(query, Public(0), share)
        shares = (answers.total.clip(min=answers.pooled_noise) / rows).clip(max=1)
        return dict(zip(values, shares.tolist(), strict=True))

    def _names(self, ask: Ask, column: str, exposure: float, share: float) -> list[str]:
        """A label's common values. Where only a word for no is common, its opposite is added."""
        query = Names(column=column, exposure=exposure, stream=self.stream)
        keys = pooled_keys(ask(query, Public(0), share).values)
        names: list[str] = keys.sort_values("rows", ascending=False)["text"].tolist()
        spellings = [name for name in names if name]
        if len({name.casefold() for name in spellings}) == 1:
            (negative, *_) = spellings
            if opposite := _OPPOSITES.get(negative.casefold()):
                opposite = opposite.title() if negative.istitle() else opposite
                names.append(opposite.upper() if negative.isupper() else opposite)
        return names

    def _common_words(
        self, ask: Ask, vocabulary: list[str], share: float
    ) -> tuple[dict[str, pd.Series], float]:
        """Each column's counts by word, and the noise that a count would have at a share of 1."""
        bounded = self.declarations.bounds
        weights = {name: _WEIGHT_OF_BOUNDED if name in bounded else 1 for name in self._columns}
        counts = {}
        for name, weight in weights.items():
            of_column = share * weight / sum(weights.values())
            query = WordCounts(column=name, vocabulary=vocabulary, stream=self.stream)
            answers = ask(query, Public(0), of_column)
            counts[name] = _clear(answers.total, vocabulary, answers.pooled_noise)
        return counts, answers.pooled_noise * math.sqrt(of_column)

    def _with_leftovers(
        self,
        ask: Ask,
        counts: dict[str, pd.Series],
        vocabulary: list[str],
        exposure: float,
        share: float,
    ) -> dict[str, pd.Series]:
        """Add each column's rarer words. Their counts are weighted, and so are too low."""

        def found() -> dict[str, list[str]]:
            return {name: list(words.index) for name, words in counts.items()}

        if not counts:
            return {}
        if len(counts) * len(vocabulary) <= _MOST_LEFTOVER_COUNTS:
            share /= 2
            within = LeftoverCounts(found=found(), vocabulary=vocabulary, stream=self.stream)
            answers = ask(within, Public(0), share)
            by_column = zip(counts.items(), answers.total.reshape(len(counts), -1), strict=True)
            counts = {
                name: words.combine_first(_clear(noisy, vocabulary, answers.pooled_noise))
                for (name, words), noisy in by_column
            }
        beyond = Leftovers(exposure=exposure, found=found(), stream=self.stream)
        rarer = pooled_keys(ask(beyond, Public(0), share).values).set_index("word")
        return {
            name: pd.concat([words, rarer.loc[rarer["column"] == name, "rows"]])
            for name, words in counts.items()
        }

    def _flag(self, name: str, common: dict[str, pd.DataFrame], attrs: Mapping) -> Number:
        """The feature of a column whose common numbers are 0 and perhaps 1."""
        numbers = common[name][common[name]["kind"] == NUMBER]
        ones = np.average(numbers["edge"], weights=numbers["rows"])
        scale = max(math.sqrt(ones * (1 - ones)), 0.3)
        mark = self._decimal_mark(name, common, attrs) or "."
        has_gaps = bool((common[name]["kind"] == TEXT).any())
        reader = self.declarations.readers.get(name, "number")
        return Number(name, reader, mark, 0.0, 1.0, float(ones), scale, has_gaps)

    def _located(
        self, ask: Ask, name: str, rough: RoughRange, share: float, numbers: float, noise: float
    ) -> list[Feature]:
        """The features of a column with so many numbers or dates, from histograms of them.

        `noise` is what a bin's frequency would have if one histogram took all of `share`. Each
        histogram spans what the last one found, and none follows one that resolved the spread.
        """
        if noise > _HOPELESS:
            return []
        query = self._range(name)
        low, high = map(float, rough.arrays["ends"])
        floor, ceiling = 0.0 if low >= 0 else -math.inf, 0.0 if high <= 0 else math.inf
        passes = _PASSES if noise * math.sqrt(_PASSES) < _NOISY else 2 if noise < _NOISY else 1
        while passes:
            arrays = {**rough.arrays, "ends": np.array([low, high])}
            answers = ask(query, Public(0, arrays=arrays), share / passes)
            spread = _spread(answers, np.linspace(low, high, BINS + 1), numbers)
            share -= share / passes
            passes -= 1
            if spread.scale > (high - low) / BINS:
                passes = min(passes, 1)
            low = max(min(spread.low, spread.centre - 3 * spread.scale), floor)
            high = min(max(spread.high, spread.centre + 3 * spread.scale), ceiling)
            if not -math.inf < low < high < math.inf:
                return []
        reader, form = query.reading(rough.arrays)
        centre = min(max(spread.centre, low), high)
        number = Number(name, reader, form, low, high, centre, spread.scale, rough.has_gaps)
        return [number, month_of(name, form, rough.has_gaps)] if reader == "year" else [number]


def _centred_as(declared: Any, located: Any) -> Number:
    """A declared number with the centre and the scale that were estimated for it."""
    centre = min(max(located.centre, declared.low), declared.high)
    return replace(declared, centre=centre, scale=min(located.scale, declared.high - declared.low))


def _level_shares(
    category: Category, common: pd.Series, counts: pd.Series, rows: int
) -> dict[str, float]:
    """Each value's share of the rows. A leftover's count is too low, so the leftovers get at least
    equal parts of what the `common` words leave."""
    unexplained = (rows - common.sum()) / (len(counts) - len(common) + 1)
    counts = counts.where(counts.index.isin(common.index), counts.clip(lower=unexplained))
    words = {value: word_of(TEXT, 0, text=value) for value in category.values}
    return {value: min(float(counts[word]) / rows, 1.0) for value, word in words.items()}


def _clear(counts: np.ndarray, vocabulary: list[str], noise: float) -> pd.Series:
    """The counts, by word, that are too large to be noise alone."""
    from scipy.special import ndtri

    by_word = pd.Series(counts, pd.Index(vocabulary, object))
    return by_word[by_word > -noise * ndtri(_FALSE_WORD / len(vocabulary))]


def _is_flag(counts: pd.Series) -> bool:
    """Whether a column's common words are 0 and perhaps 1, apart from an empty cell."""
    keys = keys_of(counts)
    is_zero = (keys["kind"] == NUMBER) & (keys["edge"] == 0)
    is_empty = (keys["kind"] == TEXT) & (keys["text"] == "")
    return bool(is_zero.any() and (is_zero | is_empty | (keys["text"] == "1")).all())


def _is_quantity(counts: pd.Series) -> bool:
    """Whether a column's common words show dates, or numbers besides 0 and 1."""
    keys = keys_of(counts)
    is_measured = (keys["kind"] == DATE) | ((keys["edge"] != 0) & (keys["text"] != "1"))
    return bool(is_measured.any())


class _Spread(NamedTuple):
    """What one noisy histogram shows of a column's numbers."""

    centre: float
    scale: float
    low: float  # the ends of the bins that are clearly not empty
    high: float


def _spread(answers: Answers, edges: np.ndarray, numbers: float) -> _Spread:
    """Read a histogram of so many numbers, which also counts those beyond its `edges`."""
    beyond = (edges[-1] - edges[0]) / 4
    edges = np.array([edges[0] - beyond, *edges, edges[-1] + beyond])
    middles, counts = (edges[1:] + edges[:-1]) / 2, answers.total
    # The nearest counts that are not negative and add up to `numbers`, most of whose noise is gone.
    largest = np.sort(counts)[::-1]
    cut = np.max((largest.cumsum() - numbers) / np.arange(1, len(counts) + 1))
    weights = (counts - max(cut, 0)).clip(min=1e-9)
    centre = float(np.average(middles, weights=weights))
    # Stray counts far from the centre would swell a variance, so only clear bins enter that.
    scale = math.sqrt(math.pi / 2) * np.average(abs(middles - centre), weights=weights)
    clear = np.flatnonzero(counts > 3 * answers.pooled_noise)
    deviation = math.sqrt(weights[clear] @ (middles[clear] - centre) ** 2 / weights.sum())
    scale = float(max(scale, deviation, (edges[2] - edges[1]) / 3))
    if not len(clear):
        return _Spread(centre, scale, centre, centre)
    return _Spread(centre, scale, float(edges[clear[0]]), float(edges[clear[-1] + 1]))
