"""Which of two classes is the positive one, and which is the one that people want."""

import re
from collections.abc import Sequence

from fl_dp.data.dataset import POSITIVE
from fl_dp.data.reading import cells
from fl_dp.errors import require

_AFFIRMATIVE = {"1", "true", "yes", "y", "t", "positive"}
_GOOD = re.compile(
    r"pass(ed)?|good|approved?|accept(ed)?|admit(ted)?|hired|granted|success(ful)?|graduated?"
    r"|(fully )?paid|repaid|survived|alive|healthy"
)
_BAD = re.compile(
    r"(?<![a-z])(recid|re-?offen|re-?arrest|default|delinq|fraud|relaps|readmi|churn|drop-?out|fail"
    r"|death|died|dead|mortal|disease|cancer|malignan|bankrupt|missed|bad(?![a-z])|denied|reject)"
)
_NEGATED = re.compile(r"(?<![a-z])(no|not|non|never)(?![a-z])")


def _is_bad(text: str) -> bool:
    return bool(_BAD.search(folded := cells.fold(text))) and not _NEGATED.search(folded)


def affirmative_class(classes: Sequence[str]) -> str | None:
    """The one whose name says yes."""
    return next((value for value in classes if cells.fold(value) in _AFFIRMATIVE), None)


def good_class(classes: Sequence[str]) -> str | None:
    """Of two, the one whose name is plainly good, such as Pass."""
    named = [value for value in classes if _GOOD.fullmatch(cells.fold(value))]
    return named[0] if len(named) == 1 else None


def favourable_class(
    classes: Sequence[str], target: str, given: object, guess: bool, notes: list[str]
) -> int:
    """Without `given`, it is the positive class, unless a `guess` finds that one to be a harm."""
    if given is not None:
        found = classes.index(cells.find(given, list(classes), "dataset.favourable", "class"))
        advice = (
            "beyond two classes, fairness is about dataset.positive; name the same class there."
        )
        require(len(classes) == 2 or found == POSITIVE, "dataset.favourable", given, advice)
        return found
    if not guess or len(classes) != 2:
        return POSITIVE
    positive = classes[POSITIVE]
    harm = _is_bad(positive) or (cells.fold(positive) in _AFFIRMATIVE and _is_bad(target))
    found = 0 if harm else POSITIVE
    notes.append(
        f"guessed that {classes[found]!r} is the favourable outcome; if not, set dataset.favourable"
    )
    return found
