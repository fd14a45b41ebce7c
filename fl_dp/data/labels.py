"""A target that is one of several classes, or whatever else a user's own task reads."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.data.names import distinct_names, natural, text_counts, too_few, usual_spellings
from fl_dp.data.outcomes import affirmative_class, good_class, names_a_harm
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed
from fl_dp.data.stages import Evidence, Prepared
from fl_dp.data.targets import Outcome, Target, TargetReader, has_value
from fl_dp.errors import FlDpError, require, suggest

MOST_CLASSES = 1000

ReadTarget = Callable[[pd.Series, Sequence[object], list[str]], Outcome]  # as `Task.read` is


@dataclass(frozen=True, eq=False)
class _Labelled(Target):
    """A target whose labels are classes. The positive one has the index `POSITIVE`."""

    classes: tuple[str, ...]

    def favourable(self, table: Prepared) -> int:
        """Return the class that `dataset.favourable` names, or else the positive one, unless that
        was only guessed and its name is a harm's."""
        classes, named = self.classes, table.schema.favourable
        if named is not None:
            index = classes.index(cells.find(named, list(classes), "dataset.favourable", "class"))
            advice = (
                "beyond two classes, fairness is about dataset.positive; name the same class there."
            )
            require(len(classes) == 2 or index == POSITIVE, "dataset.favourable", named, advice)
            return index
        if table.settings.positive is not None or not table.roles.protected or len(classes) < 2:
            return POSITIVE
        advice = f"fairness over {len(classes)} classes needs the favourable one named."
        require(len(classes) == 2, "dataset.positive", "null", advice)
        index = 0 if names_a_harm(classes[POSITIVE], table.roles.target) else POSITIVE
        table.notes.append(
            f"guessed that {classes[index]!r} is the favourable outcome; if not, set "
            "dataset.favourable"
        )
        return index


@dataclass(frozen=True, eq=False)
class Classes(_Labelled):
    """Classes that a cell's text decides. A row of any other class gets the label -1."""

    column: str
    labels: Mapping[str, int]  # by each value's folded text

    def read(self, frame: pd.DataFrame) -> Outcome:
        return self.read_column(frame[self.column])

    def read_column(self, column: pd.Series) -> Outcome:
        """Read the target's column by itself."""
        labels = cells.each(column, lambda cell: self.labels.get(cells.fold(cell), -1), int)
        return Outcome(self.classes, labels)


@dataclass(frozen=True, eq=False)
class _AlreadyRead(_Labelled):
    """The targets of one table, which a user's function has read all at once."""

    outcome: Outcome

    def read(self, frame: pd.DataFrame) -> Outcome:
        return self.outcome

    def rows(self, kept: np.ndarray) -> Target:
        return _AlreadyRead(self.classes, self.outcome.rows(kept))

    def favourable(self, table: Prepared) -> int:
        return super().favourable(table) if self.outcome.values is None else POSITIVE


@dataclass(frozen=True, eq=False)
class _AgainstTheRest(_Labelled):
    """Another target's positive class, and all its other classes as one."""

    whole: Target

    def read(self, frame: pd.DataFrame) -> Outcome:
        labels = self.whole.read(frame).labels
        return Outcome(self.classes, np.where(labels < 0, -1, labels == POSITIVE))


class _ClassReader(TargetReader):
    """Takes the classes from their declared or estimated names, or in a study from the rows."""

    def __call__(self, column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
        return _classes_in(column, positive, notes).read_column(column)

    def names(self, target: str) -> list[str]:
        return [target]

    def draft(self, table: Prepared) -> Target | None:
        if table.sealed:
            return None
        _require_known_labels(table)
        name = table.roles.target
        if name in table.categories:
            return _named_classes(table, table.categories[name])
        column = table.frame[name][has_value(table.frame[name])]
        return _classes_in(column, _positive(table, list(text_counts(column))), table.notes)

    def find(self, table: Prepared, draft: Target | None, evidence: Evidence) -> Target:
        target = draft or _named_classes(table, evidence.names(table)[table.roles.target])
        return _against_the_rest(table, target)


@dataclass(frozen=True)
class _FunctionReader(TargetReader):
    """A user's own `Task.read`. It sees all the rows together, so it cannot make a release."""

    function: ReadTarget

    can_be_sealed: ClassVar[bool] = False

    def __call__(self, column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
        return self.function(column, positive, notes)

    def draft(self, table: Prepared) -> Target:
        _require_known_labels(table)
        column = table.frame[table.roles.target]
        labelled = has_value(column)
        values = table.categories.get(table.roles.target) or list(text_counts(column[labelled]))
        outcome = self(column[labelled], _positive(table, values), table.notes)
        outcome = outcome.rows((labelled.cumsum() - 1).clip(min=0))  # one for every row
        labels = np.where(labelled, outcome.labels, -1)
        return _AlreadyRead(outcome.classes, outcome._replace(labels=labels))

    def find(self, table: Prepared, draft: Target | None, evidence: Evidence) -> Target:
        return _against_the_rest(table, draft or self.draft(table))


read_classes = _ClassReader()


def reader_for(read: ReadTarget) -> TargetReader:
    """Return a task's `read` as a reader, which it may already be."""
    return read if isinstance(read, TargetReader) else _FunctionReader(read)


def _require_known_labels(table: Prepared) -> None:
    """Refuse a label that only the file of held-out rows has."""
    raw, column = table.raw, table.frame[table.roles.target]
    if raw.first_held_out is None:
        return
    in_test_file = raw.row_numbers() >= raw.first_held_out
    held_out = set(map(cells.name, text_counts(column[in_test_file]))) - {""}
    training = set(map(cells.name, text_counts(column[~in_test_file]))) - {""}
    if training and (unknown := sorted(held_out - training)):
        raise FlDpError(
            f"dataset.test_path has the label {unknown[0]!r}, which dataset.path lacks. Its own "
            f"are {', '.join(sorted(training)[:6])}."
        )


def _positive(table: Prepared, values: Sequence[object]) -> Sequence[object]:
    """Return the positive values. Beyond two classes, `dataset.favourable` may stand in."""
    positive = listed(table.settings.positive)
    if not positive and len(set(map(cells.fold, values))) > 2:
        return listed(table.schema.favourable)
    return positive


def _class_names(values: list[str], positive: Sequence[object]) -> tuple[dict[str, str], str]:
    """Return each value's class, and the one class that the positive values make together."""
    values = sorted(values, key=natural)
    named = {cells.find(value, values, "dataset.positive", "class") for value in positive}
    joined = " or ".join(sorted(named, key=natural))
    return {value: joined if value in named else value for value in values}, joined


def _in_order(column: object, class_of: Mapping[str, str], positive: str, fallback: str) -> Classes:
    """Sort the classes, and move the positive one to its place. If none of two is named, it is the
    one whose name is good or says yes, and otherwise `fallback`."""
    classes = sorted(set(class_of.values()), key=natural)
    if not positive and len(classes) == 2:
        positive = good_class(classes) or affirmative_class(classes) or fallback
    if positive:
        classes.remove(positive)
        classes.insert(POSITIVE, positive)
    labels = {cells.fold(value): classes.index(name) for value, name in class_of.items()}
    return Classes(tuple(classes), str(column), labels)


def _classes_in(column: pd.Series, positive: Sequence[object], notes: list[str]) -> Classes:
    """Take the classes from a column's cells. Of two, the rarer is positive if nothing else is."""
    target, texts = column.name, text_counts(column)
    advice = (
        f"it has {len(texts):,} values in {len(column):,} rows, as an identifier or a measurement "
        f"does. Name a column of at most {MOST_CLASSES:,} classes, or set dataset.task=regression."
    )
    most = min(MOST_CLASSES, max(len(column) / 2, 2))
    require(len(texts) <= most, "dataset.target", target, advice)
    usual = usual_spellings(column, notes)
    class_of, joined = _class_names(list(set(usual.values())), positive)
    sizes: Counter[str] = Counter()
    for text, rows in texts.items():
        sizes[class_of[usual[text]]] += rows
    rarest = min(sorted(sizes, key=natural, reverse=True), key=sizes.__getitem__)
    advice = f"it has one class only, {rarest!r}; at least two are needed."
    require(len(sizes) > 1, "dataset.target", target, advice)
    advice = f"the class {rarest!r} has one row only; correct or remove that row."
    if len(sizes) > 2 and not np.isnan([cells.number(name) for name in sizes]).any():
        advice += " If the target is a quantity, set dataset.task=regression instead."
    require(sizes[rarest] > 1, "dataset.target", target, advice)
    return _in_order(target, class_of, joined, rarest)


def _named_classes(table: Prepared, names: Sequence[object]) -> Classes:
    """Make the classes from names that the user declared or a noisy count found.

    No row can add a name, respell one or change their order, so all of it may be handed over.
    """
    name, column = table.roles.target, table.frame[table.roles.target]
    positive = _positive(table, names)
    if name not in table.categories:  # a positive value counts as declared, unless it is mistyped
        _doubt_positive(table, positive)
        estimated = set(map(cells.fold, names))
        names = [*names, *(value for value in positive if cells.fold(value) not in estimated)]
    class_of, joined = _class_names(distinct_names(list(filter(cells.name, names))), positive)
    if len(set(class_of.values())) < 2:
        raise too_few(name, "classes")
    classes = _in_order(name, class_of, joined, max(class_of.values(), key=natural))
    if len(others := column[(classes.read_column(column).labels < 0) & has_value(column)]):
        table.notes.append(
            f"left out {len(others):,} row(s) whose {name}, such as "
            f"{cells.text(others.iloc[0])!r}, is no known class; dataset.categories can name it"
        )
    return classes


def _doubt_positive(table: Prepared, positive: Sequence[object]) -> None:
    texts = text_counts(table.frame[table.roles.target])
    for value in map(cells.text, positive):
        if cells.fold(value) not in map(cells.fold, texts):
            table.doubt(f"dataset.positive: there is no class {value!r}. {suggest(value, texts)}")


def _against_the_rest(table: Prepared, target: Target) -> Target:
    """With `dataset.one_vs_rest`, join all classes but the positive one."""
    classes = target.read(table.frame[:0]).classes
    if table.settings.positive is None or table.roles.event or len(classes) <= 2:
        return target
    positive = classes[POSITIVE]
    if not table.schema.one_vs_rest:
        table.notes.append(f"to predict only {positive} or not, set dataset.one_vs_rest=true")
        return target
    return _AgainstTheRest((f"not {positive}", positive), target)
