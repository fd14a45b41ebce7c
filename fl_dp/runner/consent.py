"""Stops a release whose schema lacks what a study's model has, and asks once for all of it.

This compares the noisy schema with the rows themselves, so all that it finds is for the user's own
eyes. It changes nothing in the estimate, and can only keep a release from being made.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dictionary import Blank, form
from fl_dp.data.encoding.coarsening import RARE, coarsened
from fl_dp.data.encoding.features import Encoding, Feature, Number
from fl_dp.data.encoding.fitting import MOST_VALUES, Declarations, fit_columns
from fl_dp.data.encoding.schema import Estimate, Estimator, TrainingCells
from fl_dp.data.losses import listing, losses
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed
from fl_dp.errors import FlDpError
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.streams import Streams
from fl_dp.terminal import warn
from fl_dp.tracking.attempts import set_stopped
from fl_dp.tracking.store import Store

# A rehearsal has public noise, and so many times the budget. What a generous one loses is as good
# as lost, and what a mean one loses is at risk.
_GENEROUS, _MEAN, _MEAN_REHEARSALS = 1.5, 0.7, 3
_MOST_SHOWN = 12  # columns in a message


@dataclass
class Consent:
    """What the user of an export allows, and what has been drawn for it."""

    store: Store
    out: Path  # the export's folder, beside which the file to fill in is written
    accepts_losses: bool
    study: Encoding | None  # of the run that is exported, if it was fitted without noise
    drawn: list[tuple[str, str]] = field(default_factory=list)  # each estimate's table and noise

    def guarded(self, setup: Setup, estimator: PrivateSchema, columns: list[str]) -> Estimator:
        """Return the estimator with the check around it, for a table with these columns."""

        def estimate(
            inputs: pd.DataFrame,
            labels: pd.DataFrame,
            declarations: Declarations,
            fingerprint: str,
            training: TrainingCells | None = None,
        ) -> Estimate:
            rows = inputs, labels, declarations, fingerprint, training
            return self._checked(_Table(setup, self.study, columns, *rows), estimator)

        return estimate

    def settle(self, stopped: bool) -> str:
        """Note whether the export came to nothing. If it did, say what has been spent on that."""
        attempts = sum(set_stopped(self.store, *drawn, stopped) for drawn in self.drawn)
        if not (stopped and attempts):
            return ""
        return (
            f"\nThis attempt drew a noisy schema, as {attempts:,} stopped export(s) of this table "
            "now have. The statement counts them among its other uses. With the same settings the "
            "same noise is drawn, and nothing more is spent."
        )

    def _checked(self, table: "_Table", estimator: PrivateSchema) -> Estimate:
        source = table.setup.source
        may_lose = self.accepts_losses or source.published or source.synthetic
        at_once = table.undeclared_exposure
        if not may_lose:
            at_once |= table.rehearsed(estimator, _GENEROUS, 0)
        if at_once:
            raise self._refusal(table, estimator, at_once, foreseen=True)

        self.drawn.append((table.fingerprint, repr((estimator.streams.seed, estimator.entry))))
        set_stopped(self.store, *self.drawn[-1], True)  # until `settle`, which a kill never reaches
        estimate = table.estimated(estimator)
        lost, blocking = table.lost(estimate), table.blocking(estimate)
        if blocking or (lost and not may_lose):
            raise self._refusal(table, estimator, lost | blocking, foreseen=False)
        if lost:
            warn(f"The release loses what a study's model has:{_listed(lost)}", kept=False)
        return estimate

    def _refusal(
        self, table: "_Table", estimator: PrivateSchema, lost: dict[str, str], foreseen: bool
    ) -> FlDpError:
        """Write the file to fill in. It also asks for what other noise could well lose."""
        needs: dict[str, str] = {}
        for seed in range(_MEAN_REHEARSALS):
            rehearsed = table.rehearsed(estimator, _MEAN, seed)
            needs |= dict.fromkeys(rehearsed, "may be left out or have values merged")
        file = _saved(self.out, form(table.setup.source, list(table.blanks(needs | lost))))
        advice = (
            f"Fill in what is publicly known in {file}, and add "
            f"{shlex.quote(f'dataset.dictionary={file}')}. That setting also takes a REDCap data "
            "dictionary."
        )
        if not self.accepts_losses:
            advice += (
                " To do without a column, name it in dataset.drop. To release the model with such "
                "losses, add --accept-losses."
            )
        what = "exported, or spent" if foreseen else "exported"
        return FlDpError(
            f"Nothing was {what}. At ε = {estimator.epsilon:g}, noisy counts "
            f"{'would' if foreseen else 'did'} not find all that a study's model has:"
            f"{_listed(lost)}\n{advice}"
        )


@dataclass(frozen=True, eq=False)
class _Table:
    """The rows that an estimator is given, with what a study would make of them."""

    setup: Setup
    study: Encoding | None
    columns: list[str]  # all of the table's
    inputs: pd.DataFrame
    labels: pd.DataFrame
    declarations: Declarations
    fingerprint: str
    training: TrainingCells | None

    def estimated(self, estimator: PrivateSchema) -> Estimate:
        """Ask the estimator about these rows."""
        return estimator(
            self.inputs, self.labels, self.declarations, self.fingerprint, self.training
        )

    def rehearsed(self, estimator: PrivateSchema, factor: float, seed: int) -> dict[str, str]:
        """Return what an estimate with public noise loses, at a multiple of the budget."""
        if not (self.expected.features or len(self.labels.columns)):
            return {}
        stand_in = replace(estimator, epsilon=estimator.epsilon * factor, streams=Streams(seed))
        try:
            estimate = self.estimated(stand_in)
        except FlDpError:  # about a notation, for which the real estimate asks if it must
            return {}
        return self.lost(estimate) | self.blocking(estimate)

    @cached_property
    def expected(self) -> Encoding:
        """The undeclared columns' features in the study, or as a study would fit them."""
        names = [name for name in self.inputs if not self.declarations.declares(name)]
        features = [f for f in (self.study.features if self.study else ()) if f.column in names]
        for name in sorted(set(names) - {feature.column for feature in features}):
            with suppress(FlDpError):  # as a study would stop, it has no model to compare with
                features += self._fitted(name)
        return Encoding(tuple(features))

    def _fitted(self, name: str) -> list[Feature]:
        rows = self.inputs[[name]]
        features, _ = fit_columns(rows, self.declarations, [], self.inputs)
        return coarsened(features, rows, np.arange(len(rows)), self.declarations, [])

    def lost(self, estimate: Estimate) -> dict[str, str]:
        """Say what the estimate loses of each column, the classes and the groups."""
        kept = Encoding(tuple(f for features in estimate.features.values() for f in features))
        lost = losses(self.expected, kept)
        for name in self.labels:
            named = self._names(name, estimate)
            values = [value for value in self._common_values(name) if value]
            if unnamed := [value for value in values if cells.name(value) not in named]:
                lost.setdefault(name, f"loses {listing(unnamed)}")
        return lost

    def blocking(self, estimate: Estimate) -> dict[str, str]:
        """Name the columns without whose declarations no model can be made."""
        target, blocking = self._target, {}
        if target in self.labels and len(self._names(target, estimate)) < 2:
            blocking[target] = "has no known classes, and must be declared"
        if estimate.features.get(target) == []:
            blocking[target] = "has no known range, and must be declared"
        for name in self.labels:
            if not estimate.names[name]:
                blocking.setdefault(name, "has no known groups, and must be declared")
        features = [name for name in self.inputs if name != target]
        if not (self.setup.encodes or any(estimate.features.get(name, True) for name in features)):
            blocking |= dict.fromkeys(self.expected.columns, "is left out, as is every column")
        return blocking

    @property
    def undeclared_exposure(self) -> dict[str, str]:
        """The exposure, if it is not declared, since noise must not pool any of its values."""
        if self.setup.schema.exposure is None:
            return {}
        name = cells.find(self.setup.schema.exposure, self.columns, "dataset.exposure")
        if name not in self.inputs or self.declarations.declares(name):
            return {}
        return {name: "is the exposure, and must be declared"}

    @cached_property
    def _target(self) -> str:
        return cells.find(self.setup.source.target, self.columns, "dataset.target")

    def _names(self, column: str, estimate: Estimate) -> set[str]:
        positive = listed(self.setup.source.positive) if column == self._target else ()
        return set(map(cells.name, [*estimate.names[column], *positive])) - {""}

    def _column(self, name: str) -> pd.Series:
        parts = [self.labels, self.training.labels if self.training else self.labels[:0]]
        if name not in self.labels:
            parts = [self.inputs, self.training.inputs if self.training else self.inputs[:0]]
        return pd.concat([part[name] for part in parts])

    def _common_values(self, name: str) -> list[str]:
        """The values that several rows share, the commonest first, each in one spelling."""
        column = self._column(name)
        texts = pd.Series(cells.each(column, lambda c: cells.text(c) if cells.name(c) else ""))
        by_value = texts.groupby(cells.each(column, cells.name)).agg(["first", "size"])
        common = by_value[by_value["size"] >= RARE].nlargest(MOST_VALUES, "size")
        return common["first"].tolist()

    def blanks(self, needs: dict[str, str]) -> Iterator[Blank]:
        """Yield an entry for each undeclared column that a study would use, or that is needed."""
        used = {feature.column: feature for feature in reversed(self.expected.features)}
        for name in dict.fromkeys([*self.labels, *self.inputs]):
            feature, need = used.get(name), needs.get(name, "")
            if isinstance(feature, Number) and name not in self.labels:
                yield Blank(name, "bounds", need, (feature.low, feature.high))
            elif name == self._target and name not in self.labels and need:
                yield Blank(name, "bounds", need, ())
            elif feature or need or name in self.labels:
                yield Blank(name, "categories", need, self._common_values(name))


def _listed(lost: dict[str, str]) -> str:
    lines = [f"\n  {name} {loss}" for name, loss in lost.items()]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"\n  and {len(lines) - _MOST_SHOWN:,} more column(s)"]
    return "".join(lines)


def _saved(out: Path, text: str) -> Path:
    """Write a file that only its owner can read beside the folder. No other is overwritten."""
    out = out if out.name not in ("", "..") else out.resolve()
    for number in count(1):
        file = out.with_name(f"{out.name}-declarations{f'-{number}' if number > 1 else ''}.yaml")
        if not file.exists() or (file.is_file() and file.read_bytes() == text.encode()):
            break
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as private:
            private.write(text.encode())
    except OSError as error:
        raise FlDpError(f"{file} cannot be written: {error.strerror}.") from error
    return file
