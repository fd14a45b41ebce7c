"""What a statistical package's header says of a column: labels for its codes, and missing codes.

Only the header decides how a column is read, so that no row changes how another is.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from fl_dp.data.reading import cells

Labels = Mapping[Any, str]  # by code
_NO_ANSWER = re.compile(r"-\d+|9+[5-9]|([6-8])\1+")  # as surveys code "refused" and its like


class Codes(NamedTuple):
    """One column's value labels, and the marks of the codes that its file declares missing."""

    labels: Labels
    missing: Sequence[str] = ()


def labelled(
    frame: pd.DataFrame, codes: Mapping[str, Codes], marks: Mapping[str, list[str]]
) -> pd.DataFrame:
    """Return the table with its value labels in place of their codes, except in its quantities.

    A code in `marks`, which are those of `dataset.missing`, keeps its number, by which that setting
    knows it. The codes that the file itself declares missing go to `attrs["marks"]`.
    """
    frame = frame.copy(deep=False)
    notes = []
    for name, (labels, missing) in codes.items():
        if not labels:
            continue
        named = [*marks.get("*", ()), *marks.get(cells.fold(name), ())]
        words = {code: word for code, word in labels.items() if cells.text(code) not in named}
        if points := _points_of_a_scale(labels, [*missing, *named]):
            notes.append(f"{name}: only some of its values have labels, so its numbers are read")
            # Any other label, such as "refused", is no number and so counts as missing.
            words = {code: word for code, word in words.items() if code not in points}
            if not frame[name].isin(list(words)).any():
                continue
        frame[name] = frame[name].astype(object).replace(words)
    declared = {name: list(missing) for name, (_, missing) in codes.items() if missing}
    frame.attrs |= {"notes": notes, "marks": declared}
    return frame


def _points_of_a_scale(labels: Labels, missing: Sequence[str]) -> list[float]:
    """Return the labelled codes that are values of a quantity, or none if they are categories.

    Apart from its codes for no answer, a quantity labels one value, such as "90 or older", or only
    the ends and the middle of its scale.
    """
    numbers = pd.Series([code for code in labels if not isinstance(code, str)], dtype=float)
    numbers = numbers.dropna().sort_values()
    if len(numbers) == 1:
        return numbers.tolist()
    if {"yes", "no"} <= set(map(cells.fold, labels.values())):  # which some surveys code 1 and 5
        return []
    stated = numbers[~cells.marked(numbers, missing)].tolist()
    answers = [code for code in stated if not _NO_ANSWER.fullmatch(cells.text(code))]
    if not answers:
        return []
    top = answers[-1]
    if top > 1 and answers[:-1] in ([], [0]) and -top in stated:  # as from -5 to 5
        return [-top, *answers]
    has_gaps = len(answers) in (2, 3) and answers[0] <= 1 and answers[1] > 3
    return answers if len(answers) == 1 or has_gaps else []
