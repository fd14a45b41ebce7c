"""What a source hands from one stage of its loading to the next."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Estimate
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.reading.sites import SITE, spelt_as
from fl_dp.errors import FlDpError


class Raw(NamedTuple):
    frame: pd.DataFrame
    inputs: Any = None  # the features, if they are not in the frame, whose index then numbers them
    digest: str = ""  # of those
    first_held_out: int | None = None  # where the rows of `dataset.test_path` begin, by index
    marks: Mapping[str, list[str]] = {}  # of a missing value, as the file's header declares them

    def fingerprint(self) -> str:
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
        """The index, which a reader that skips rows keeps, unless it is no numbering."""
        index = self.frame.index
        numbered = index.dtype.kind in "iu" and index.is_unique
        return index.to_numpy() if numbered else np.arange(len(index))

    def rows(self, kept: np.ndarray) -> "Raw":
        return self if kept.all() else self._replace(frame=self.frame[kept])

    def before(self, test: "Raw") -> "Raw":
        """One table of both, in which the second one's rows are held out."""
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
        frame = pd.concat([self.frame, test.frame.set_axis(test.frame.index + first)])
        notes = [note for part in (self, test) for note in part.frame.attrs.get("notes", ())]
        frame.attrs = self.frame.attrs | {"notes": list(dict.fromkeys(notes))}
        return Raw(frame, inputs, self.digest + test.digest, first, self.marks)


class Roles(NamedTuple):
    """The columns that the settings name."""

    target: str
    protected: list[str]
    clients: str | None
    person: str | None
    holds_out_clients: bool

    @property
    def kept_whole(self) -> str | None:
        """The column of clients, if whole ones are held out."""
        return self.clients if self.holds_out_clients else None

    @property
    def columns(self) -> set[str | None]:
        return {self.target, self.clients, self.person, *self.protected}

    def no_features(self, frame: pd.DataFrame, wanted: list[str]) -> dict[str, str]:
        """The columns that their role, or a repeated name, keeps out, with the reason."""
        copies = frame.attrs.get("copies", {}).items()
        found = {copy: f"it repeats the name {name}" for copy, name in copies if copy not in wanted}
        if SITE in frame and SITE not in wanted:
            found[SITE] = "it names the files"
        if self.person and self.person != self.clients:
            found[self.person] = "it names the people"
        return found


class Chosen(NamedTuple):
    """The rows and columns that are to be encoded."""

    raw: Raw
    train: np.ndarray  # places among its rows
    test: np.ndarray
    units: np.ndarray  # what each row is held out with: its client, its person, or itself
    roles: Roles
    inputs: list[str]  # the columns that may become features
    known: Declarations
    estimate: Estimate | None
    notes: list[str]  # which the encoding adds to


class Encoded(NamedTuple):
    encoding: Encoding
    train: Features
    test: Features
    left_out: dict[str, str]
