"""What a user should know about their own table.

These checks read training rows, so what they find is printed, and never stored or used in training.
"""

import shlex
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE, Dataset
from fl_dp.data.encoding.features import Category, Feature, Number
from fl_dp.data.reading import cells, meanings, redcap
from fl_dp.data.splitting.people import people_in
from fl_dp.errors import FlDpError, require

_MOST_ROWS, _MOST_BINS = 50_000, 200
_COMMON_ROWS, _COMMON_SHARE = 20, 0.005  # a category needs both to count as common
_MOST_NAMESAKES = 4  # rows with one name that may still be different people
_ERRORS_LEFT = 0.2  # a column nearly decides the label if it leaves this share of a guess's errors
_LARGE_CLASS, _FEWEST_ROWS = 0.1, 5  # of the held-out rows, for a class to be judged by itself
_SAME_ORDER = 0.9  # a rank correlation with the time that no honest predictor reaches
_SAME_RATIO, _SHARE_WITH_THE_TIME, _ROWS_TO_COMPARE = 0.01, 0.25, 20


def warnings_about(data: Dataset, client_column: object) -> Iterator[str]:
    """Yield warnings about columns that give the target away, may be dates, or may name people."""
    if data.encoding.block or data.cells.empty or data.held_out_cells.empty:
        return
    if len(data.classes) > 1 and (giving := deciding_columns(data)):
        listed = ", ".join(f"{column} ({share:.0%} right)" for column, share in giving.items())
        yield (
            f"Each of these columns alone nearly decides the label: {listed}. If one is known only "
            "after the outcome, leave it out with dataset.drop, or the results will be too good."
        )
    if data.scale and len(data.classes) > 1 and (giving_time := second_times(data)):
        yield (
            f"Each of these columns alone nearly gives the time away: {', '.join(giving_time)}. If "
            "one is known only after follow-up began, as another event's time is, leave it out "
            "with dataset.drop, or the results will be too good."
        )
    some = data.cells[:_MOST_ROWS]
    for feature in data.encoding.features:
        if isinstance(feature, Number) and feature.reader == "number":
            values = feature.read(some[feature.column])
            if meanings.may_be_serial_dates(feature.column, values):
                yield (
                    f"{feature.column} is read as a quantity, but may hold dates as a spreadsheet "
                    "numbers them. If so, list it in dataset.dates."
                )
    if data.person is None:
        yield from _repeated_people(data, client_column)


def deciding_columns(data: Dataset) -> dict[str, float]:
    """Return the columns that nearly decide the label, each with the held-out accuracy of guessing
    the commonest label for each of its values. A column may decide all the classes, or only the
    positive one or a large one against the rest."""
    step = len(data.train) // _MOST_ROWS + 1
    train, labels = data.cells[::step], data.train.labels[::step]
    truth = data.held_out.labels
    classes = np.arange(len(data.classes))
    usual = np.bincount(labels).argmax()
    sizes = np.bincount(truth, minlength=len(classes))
    judged = (sizes >= _FEWEST_ROWS) & (
        (sizes >= _LARGE_CLASS * len(truth)) | (classes == POSITIVE)
    )
    # (views, classes): the classes as they are, and then each judged one against the rest.
    views = np.array([classes, *(classes == label for label in classes[judged])])

    def errors(guesses: np.ndarray) -> np.ndarray:
        return np.mean(views[:, guesses] != views[:, truth], axis=1)

    allowed = _ERRORS_LEFT * errors(np.full(len(truth), usual))
    allowed[1:] = _ERRORS_LEFT * np.minimum(sizes, len(truth) - sizes)[judged] / len(truth)
    accuracies: dict[str, float] = {}
    for feature in data.encoding.features:
        seen, held_out = _binned(
            feature, train[feature.column], data.held_out_cells[feature.column]
        )
        counts = np.zeros((max(seen.max(), held_out.max()) + 1, len(classes)))
        np.add.at(counts, (seen, labels), 1)
        wrong = errors(np.where(counts.any(axis=1), counts.argmax(axis=1), usual)[held_out])
        if len(few := wrong[(wrong <= allowed) & (allowed > 0)]):
            accuracies[feature.column] = max(1 - float(few[0]), accuracies.get(feature.column, 0))
    return accuracies


def second_times(data: Dataset) -> list[str]:
    """Return the numbers among the features that look like a second follow-up time.

    One ranks the rows, or those with the event, nearly as the length of their follow-up does. Or it
    is the time itself for many rows, in any unit, as the time to a relapse is where none came.
    """
    assert data.scale
    rows, had_event = data.cells[:_MOST_ROWS], data.train.labels[:_MOST_ROWS] == POSITIVE
    times = data.scale.read(rows[data.target])
    lengths = times - data.scale.read(rows[data.entry]) if data.entry else times
    names = []
    for feature in data.encoding.features:
        if not isinstance(feature, Number) or feature.reader == "month":
            continue
        values = feature.read(rows[feature.column])
        # Under a fixed closing date, censored times fall with the date of enrolment. So a falling
        # rank counts only among the events.
        ranks_alike = max(
            _rank_correlation(values, lengths),
            abs(_rank_correlation(values[had_event], lengths[had_event])),
        )
        if ranks_alike >= _SAME_ORDER or _is_often_the_time(values, times):
            names.append(feature.column)
    return names


def _rank_correlation(values: np.ndarray, times: np.ndarray) -> float:
    """Return Spearman's correlation, or 0 if the rows that have both are too few or too alike."""
    pairs = pd.DataFrame({"values": values, "times": times}).dropna()
    if len(pairs) < _ROWS_TO_COMPARE or pairs.nunique().min() < 2:
        return 0.0
    return float(pairs.corr("spearman").to_numpy()[0, 1])


def _is_often_the_time(values: np.ndarray, times: np.ndarray) -> bool:
    """Whether many rows, with times that differ widely, have one ratio of the value to the time."""
    both = (values > 0) & (times > 0)
    if both.sum() < _ROWS_TO_COMPARE:
        return False
    ratios = np.log(values[both] / times[both])
    order = np.argsort(ratios)
    ends = np.searchsorted(ratios[order], ratios[order] + _SAME_RATIO)
    first = int(np.argmax(ends - np.arange(len(ends))))
    alike = times[both][order[first : ends[first]]]
    if len(alike) < _SHARE_WITH_THE_TIME * both.sum() or len(set(alike)) < _ROWS_TO_COMPARE:
        return False
    return bool(np.log(alike).std() > 10 * _SAME_RATIO)


def _binned(feature: Feature, *columns: pd.Series) -> list[np.ndarray]:
    """Return each cell's bin: its category, or for a number a quantile of the first column, with
    one more bin for the missing ones."""
    if isinstance(feature, Category):
        return [feature.places(column) for column in columns]
    values = [feature.read(column) for column in columns]
    seen = np.sort(values[0][~np.isnan(values[0])])
    ranks = np.linspace(0, len(seen) - 1, min(len(seen) // 10, _MOST_BINS) + 2, dtype=int)
    edges = np.unique(seen[ranks]) if len(seen) else np.zeros(1)
    return [
        np.where(np.isnan(numbers), len(edges), np.searchsorted(edges[:-1], numbers))
        for numbers in values
    ]


def _repeated_people(data: Dataset, client_column: object) -> Iterator[str]:
    """Yield a warning for each column of ids that both training and held-out rows share."""
    for name in data.cells:
        numbered = name in data.left_out and meanings.names_a_number(name)
        if (numbered or meanings.names_a_person(name)) and name != data.kept_whole:
            train, held_out = (
                cells.each(t[name], cells.name) for t in (data.cells, data.held_out_cells)
            )
            share = pd.Series(held_out).isin(set(train) - {""}).mean()
            a_client = cells.fold(name) == cells.fold(client_column)
            if (
                share
                and data.folds is None
                and (meanings.names_a_person(name) or (len(set(train)) > 20 and not a_client))
            ):
                yield (
                    f"{share:.0%} of the held-out rows have a {name} that training rows have too. "
                    f"If that is a person, set dataset.person={name}. ε protects one row, and a "
                    "person with k rows gets kε."
                )


def require_one_row_each(data: Dataset) -> None:
    """Refuse a table in which a column plainly names people, and some have several rows."""
    if data.person is not None:
        return
    tables = [data.cells] if data.folds is not None else [data.cells, data.held_out_cells]
    if advice := repeated_person(tables, "dataset.person", "privacy.unit", data.kept_whole):
        raise FlDpError(advice)


def repeated_person(
    tables: list[pd.DataFrame], person_setting: str, unit_setting: str, exempt: str | None = None
) -> str:
    """Return advice if a column of the tables plainly names people, and one has several rows."""
    for name in tables[0]:
        if name == exempt or not (meanings.names_a_person(name) or meanings.holds_names(name)):
            continue
        most = np.bincount(people_in(pd.concat([table[name] for table in tables]))).max()
        if most >= (2 if meanings.names_a_person(name) else _MOST_NAMESAKES + 1):
            return (
                f"{name} seems to name people, and one has {most:,} rows. Set "
                f"{shlex.quote(f'{person_setting}={name}')}, so that ε protects each person and "
                f"nobody is both trained on and scored. Or set {unit_setting}=row to protect "
                "single rows: a person with k rows then gets kε."
            )
    return ""


def require_rows_apart(data: Dataset) -> None:
    """Refuse to protect single rows in a table where one row's cells are copied to others."""
    advice = "in a REDCap export a person's baseline reaches all their rows; leave it unset."
    require(not redcap.has_later_rows(data.cells), "privacy.unit", "row", advice)


def about_rows_in_series(data: Dataset) -> str:
    """Return advice for a job whose ε protects people, if their follow-ups are cut into rows."""
    if data.entry is None or (most := np.bincount(data.people).max()) < 2:
        return ""
    return (
        "Where ε protects people, a round trains on one row of each. With up to "
        f"{most:,} rows from {data.entry} to {data.target}, those who last longer then count for "
        "less, and the risks come out too high. Give each person one row, or set privacy.unit=row: "
        "a person with k rows then gets kε."
    )


def lost_categories(data: Dataset, declared: Collection[str]) -> Iterator[str]:
    """Yield a warning for values that many training rows have, and that the encoding lacks because
    too few held-out rows do, or because of a release's noise."""
    some = data.cells[:: len(data.cells) // _MOST_ROWS + 1]
    for feature in (f for f in data.encoding.features if isinstance(f, Category)):
        if feature.column in some and cells.fold(feature.column) not in map(cells.fold, declared):
            odd = some[feature.column][feature.places(some[feature.column]) == len(feature.values)]
            counts = pd.Series(cells.each(odd, cells.text)).value_counts()
            cause = "too few held-out rows or clients do"
            if feature.column in data.level_shares:  # it was estimated from all the rows
                cause = "the noise hid that"
                if len(counts) == 1:  # which has the place for unseen values to itself
                    continue
            counts = counts[counts >= max(_COMMON_ROWS, _COMMON_SHARE * len(some))]
            if len(counts):
                values = ", ".join(f"{v!r} ({n / len(some):.1%})" for v, n in counts[:5].items())
                yield (
                    f"{feature.column}: many training rows have {values}, but {cause}, so the "
                    "model cannot tell that from other unseen values. List the column's values in "
                    f"dataset.categories.{feature.column} to keep it."
                )


def about_people(data: Dataset) -> str:
    """Say how many people train, and how many rows the one with the most has."""
    rows = np.bincount(data.people)
    return f"{len(rows):,} people in training, by {data.person}, with up to {rows.max():,} rows"
