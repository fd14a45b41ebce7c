"""What a source hands from one stage of its loading to the next."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Estimate, Schema
from fl_dp.data.reading.sites import SITE, spelt_as, stacked
from fl_dp.data.settings import DatasetSettings
from fl_dp.errors import FlDpError


class Raw(NamedTuple):
    """A table as its source read it, before any setting was applied."""

    frame: pd.DataFrame
    inputs: Any = None  # the features, if they are not in the frame, whose index then numbers them
    digest: str = ""  # of `inputs`
    first_held_out: int | None = None  # where the rows of `dataset.test_path` begin, by index
    marks: Mapping[str, list[str]] = {}  # of a missing value, as the file's header declares them

    def fingerprint(self) -> str:
        """Return a digest of the columns' names and of every cell."""
        digest = hashlib.sha256((repr(list(self.frame.columns)) + self.digest).encode())
        digest.update(b"" if self.first_held_out is None else b"%d" % self.first_held_out)
        for _, column in self.frame.items():
            if isinstance(column.dtype, pd.StringDtype):  # the same hashes, many times faster
                rows, distinct = column.array.factorize()
                hashes = pd.util.hash_array(np.asarray(distinct), categorize=False)
                digest.update(np.append(hashes, np.uint64(2**64 - 1))[rows])  # the last is NaN's
            else:
                hashable = column.map(repr) if column.dtype == object else column
                digest.update(pd.util.hash_pandas_object(hashable, index=False).to_numpy().copy())
        return digest.hexdigest()[:16]

    def row_numbers(self) -> np.ndarray:
        """Return each row's number in the table as read. That is its index, which a reader that
        skips rows keeps, unless the index is no numbering."""
        index = self.frame.index
        numbered = index.dtype.kind in "iu" and index.is_unique
        return index.to_numpy() if numbered else np.arange(len(index))

    def rows(self, kept: np.ndarray) -> "Raw":
        """Keep the rows of a mask."""
        return self if kept.all() else self._replace(frame=self.frame[kept])

    def before(self, test: "Raw") -> "Raw":
        """Return one table of this one's rows and then the `test` rows, which are held out."""
        other = spelt_as(test.frame, list(self.frame)).drop(columns=SITE, errors="ignore")
        if SITE in self.frame:
            other = other.assign(**{SITE: test.frame.get(SITE, "")})
        test = test._replace(frame=other)
        if odd := sorted(set(self.frame).symmetric_difference(test.frame)):
            raise FlDpError(
                f"dataset.test_path needs the same columns; only one file has {', '.join(odd)}."
            )
        if len(test.frame) == len(self.frame) and test.fingerprint() == self.fingerprint():
            raise FlDpError("dataset.test_path has the very rows of dataset.path.")
        inputs, first = None, int(self.frame.index.max()) + 1
        if self.inputs is not None:
            if (shape := test.inputs.shape[1:]) != self.inputs.shape[1:]:
                raise FlDpError(f"dataset.test_path has rows of another shape, {shape}.")
            inputs = np.concatenate([self.inputs, test.inputs])
        frame = stacked([self.frame, test.frame.set_axis(test.frame.index + first)])
        notes = [note for part in (self, test) for note in part.frame.attrs.get("notes", ())]
        frame.attrs = self.frame.attrs | {"notes": list(dict.fromkeys(notes))}
        return Raw(frame, inputs, self.digest + test.digest, first, self.marks)


class Roles(NamedTuple):
    """The columns to which the settings give a part other than that of a feature."""

    target: str
    protected: list[str]
    clients: str | None
    person: str | None
    holds_out_clients: bool
    event: str | None = None  # says whether the event of a survival time was seen
    entry: str | None = None  # says when the follow-up of a survival time began

    @property
    def kept_whole(self) -> str | None:
        """The column of clients if whole clients are held out, and otherwise None."""
        return self.clients if self.holds_out_clients else None

    @property
    def columns(self) -> set[str | None]:
        """The columns of the target, the clients, the people and the groups, with None for any that
        is not named."""
        return {self.target, self.clients, self.person, *self.protected}

    def no_features(self, frame: pd.DataFrame, wanted: list[str]) -> dict[str, str]:
        """Return the columns that a role or a repeated name keeps from being features, with the
        reason. `wanted` are those that `dataset.features` lists."""
        copies = frame.attrs.get("copies", {}).items()
        reasons = {c: f"it repeats the name {name}" for c, name in copies if c not in wanted}
        if SITE in frame and SITE not in wanted:
            reasons[SITE] = "it names the files"
        if self.person and self.person != self.clients:
            reasons[self.person] = "it names the people"
        return reasons


@dataclass(frozen=True, eq=False)
class Prepared:
    """A table with what the settings say of its columns. `Source.prepared` also clears its marks of
    missing values."""

    raw: Raw
    settings: DatasetSettings
    schema: Schema
    roles: Roles
    marks: Mapping[str, list[str]]  # of a missing value, by column
    categories: Mapping[str, Sequence[object]]  # as `dataset.categories` declares them, by column
    # Whether the schema may come only from declarations and noisy counts, as in a release.
    sealed: bool
    notes: list[str]  # for the user, to which every step adds

    @property
    def frame(self) -> pd.DataFrame:
        """The table's cells."""
        return self.raw.frame

    def doubt(self, message: str) -> None:
        """Refuse the table for what some of its cells hold. If it is sealed, only add a note, since
        one row must not decide whether a model is released."""
        if not self.sealed:
            raise FlDpError(message)
        self.notes.append(message)


class Sides(NamedTuple):
    """The rows that train and those that are held out. Each array but these two has every row."""

    train: np.ndarray  # places in the table, in its order
    test: np.ndarray
    units: np.ndarray  # what each row is held out with: its client, its person, or itself
    usable: np.ndarray  # whether each row can be trained on and scored
    screened: dict[str, str]  # the columns that `Source.screen` left out, with the reason
    coins: np.ndarray | None = None  # with dataset.split=coins, each row's coin for validation


class Evidence(NamedTuple):
    """All that a table's schema may be found from."""

    held_out: np.ndarray  # places in the table
    units: np.ndarray  # as in `Sides`
    declarations: Declarations
    estimate: Estimate | None  # from noisy counts; the held-out rows then decide nothing themselves

    def names(self, table: Prepared) -> dict[str, Sequence[object]]:
        """Return the values of each column for which they are declared or estimated."""
        return {**(self.estimate.names if self.estimate else {}), **table.categories}
