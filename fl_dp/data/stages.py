"""What a source hands from one stage of its loading to the next."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.encoding import Encoding
from fl_dp.data.sparse import Features


class Raw(NamedTuple):
    frame: pd.DataFrame
    inputs: Any = None  # the features, if they are not in the frame, whose index then numbers them
    digest: str = ""  # of those

    def fingerprint(self) -> str:
        digest = hashlib.sha256((repr(list(self.frame.columns)) + self.digest).encode())
        for _, column in self.frame.items():
            hashable = column.map(repr) if column.dtype == object else column
            rows: Any = slice(None)
            if isinstance(column.dtype, pd.StringDtype):  # the same hashes, many times faster
                rows, distinct = pd.factorize(column, use_na_sentinel=False)
                hashable = pd.Series(distinct)
            digest.update(pd.util.hash_pandas_object(hashable, index=False).to_numpy()[rows])
        return digest.hexdigest()[:16]


class Chosen(NamedTuple):
    """The rows and columns that are to be encoded."""

    raw: Raw  # its labelled rows
    fingerprint: str
    train: np.ndarray  # places among those
    test: np.ndarray
    holders: np.ndarray  # whose each row is: its own, or its client's
    target: str
    client_column: str | None
    screened: dict[str, str]  # the columns that the source leaves out, with the reason
    notes: list[str]  # which the encoding adds to


class Encoded(NamedTuple):
    encoding: Encoding
    train: Features
    test: Features
    left_out: dict[str, str]
