"""score.R of an export: a linear or additive model, written into a script that needs only base R.

Every text in the model is written with escapes for all but letters, digits and a few harmless
signs, so no user's name can end its string.
"""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fl_dp.data.encoding import misfits
from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.reading import cells
from fl_dp.data.reading.headers import TOTALS

_PLACE = "model <- NULL\n"  # the line of score.R that the model replaces
_KEYS = (
    "classes",
    "probabilities",
    "threshold",
    "row_norm",
    "quantity",
    "times",
    "missing",
    "groups",
)


def fits_r(about: dict[str, Any]) -> bool:
    """Whether a model is one dense layer on a table's numbers, dates and categories."""
    return len(about.get("layers", ())) == 1 and not about.keys() & {"block", "embeddings"}


def r_script(about: dict[str, Any], state: dict[str, np.ndarray]) -> str:
    """Write the script for a model that `fits_r`. `about` is the content of encoding.json."""
    features, card = [], about["card"]
    encoding = Encoding.from_json(about)
    ends = np.cumsum([feature.width for feature in encoding.features])
    weights = np.split(state["0.weight"], ends[:-1], axis=1)  # (outputs, inputs) for each feature
    for feature, of_feature in zip(encoding.features, weights, strict=True):
        described = asdict(feature) | {"usual": asdict(misfits.usual_of(feature, card))}
        described.pop("spellings", None)
        if isinstance(feature, Number) and misfits.has_range(feature):
            described["limits"] = misfits.limits_in_words(feature, card)
        features.append(described | {"weights": of_feature.ravel().tolist()})
    model = {key: about.get(key) for key in _KEYS} | {"features": features}
    model["biases"] = state["0.bias"].tolist()
    model["rules"] = misfits.LIMITS | {
        "code": misfits.CODE,
        "totals": TOTALS,
        "missing": sorted(cells.MISSING_MARKS),
        "no_number": sorted(cells.NO_NUMBER),
        "folds": _folds(repr(model)),
    }
    script = Path(__file__).with_name("score.R").read_text("utf-8")
    return script.replace(_PLACE, f"model <- {_in_r(model)}\n", 1)


def _folds(text: str) -> list[dict[str, str]]:
    """List other spellings of the text's letters, since base R has no Unicode normal forms."""
    letters = sorted({letter for letter in text.casefold() if not letter.isascii()})
    pairs = [(unicodedata.normalize("NFD", letter), letter) for letter in letters]
    pairs += [(letter, cells.fold(letter)) for letter in "ßςµ²³"]
    return [{"from": other, "to": usual} for other, usual in pairs if other != usual]


def _in_r(value: Any, indent: str = "") -> str:
    """Write a plain value as R's source. A mapping becomes a list, and its keys stay strings."""
    inner = indent + "  "
    if isinstance(value, str):
        return f'"{"".join(map(_escaped, value))}"'
    if value is None or isinstance(value, bool):
        return {None: "NULL", True: "TRUE", False: "FALSE"}[value]
    if isinstance(value, Mapping):  # a name in a call would be translated to the reader's locale
        pairs = (f"\n{inner}{_in_r(key)}, {_in_r(item, inner)}" for key, item in value.items())
        return f"named({','.join(pairs)})"
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], Mapping):
            return f"list({', '.join(_in_r(item, indent) for item in value)})"
        lines = (", ".join(map(_in_r, value[at : at + 4])) for at in range(0, len(value), 4))
        return "c(" + f",\n{inner}".join(lines) + ")"
    return repr(float(value)) if math.isfinite(value) else f'as.numeric("{value}")'


def _escaped(letter: str) -> str:
    if letter.isascii() and (letter.isalnum() or letter in " _.,:-+/()"):
        return letter
    allowed = letter != "\0" and unicodedata.category(letter) != "Cs"  # in R's strings
    return f"\\U{{{ord(letter) if allowed else 0xFFFD:x}}}"
