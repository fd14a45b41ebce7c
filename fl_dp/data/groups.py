"""The protected groups of a table's schema, and which one a row's own cells put it in."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fl_dp.data.bands import in_bands
from fl_dp.data.reading import cells

MISSING = "(missing)"  # stands for an empty cell in a group's name
_AND = " and "

Combination = tuple[str, ...]  # the texts of a row's protected cells


@dataclass(frozen=True)
class Groups:
    """The intersections of the protected columns' values. There are none without such columns."""

    columns: Sequence[str] = ()
    names: Sequence[str] = ()
    bands: Mapping[str, Sequence[float]] = field(default_factory=dict)  # cuts, by column
    privileged: int = 0  # an index into `names`
    # The group of each combination that a study has met. Any other is matched with the names.
    indices: Mapping[Combination, int] = field(default_factory=dict)

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """Return each row's index into `names`, or -1 for a row of any other group."""
        if not self.columns:
            return np.zeros(len(frame), np.int64)
        codes, combinations = combinations_in(in_bands(frame[list(self.columns)], self.bands))
        words = {part for name in self.names for part in name.split(_AND)}
        exact = {name: index for index, name in enumerate(self.names)}
        folded = {cells.fold(name): index for name, index in exact.items()}

        def index_of(texts: Combination) -> int:
            if texts in self.indices:
                return self.indices[texts]
            name = group_name([t if cells.name(t) or t in words else MISSING for t in texts])
            return exact.get(name, folded.get(cells.fold(name), -1))

        return np.array(list(map(index_of, combinations)), np.int64)[codes]


def combinations_in(frame: pd.DataFrame) -> tuple[np.ndarray, list[Combination]]:
    """Return each row's index among the table's distinct rows, and the texts of those rows' cells,
    in the order in which they first occur."""
    codes = np.zeros(len(frame), np.int64)
    combinations: list[Combination] = [()]
    for _, column in frame.items():
        places, values = cells.distinct(column)
        texts = list(map(cells.text, values))
        codes, pairs = pd.factorize(codes * len(texts) + places)
        combinations = [(*combinations[p // len(texts)], texts[p % len(texts)]) for p in pairs]
    return codes, combinations


def group_name(parts: Sequence[str]) -> str:
    """Name an intersection of values. A value that could be mistaken for two is quoted."""
    if len(parts) == 1:
        return parts[0]
    return _AND.join(
        json.dumps(part, ensure_ascii=False) if _AND in f" {part} " or '"' in part else part
        for part in parts
    )
