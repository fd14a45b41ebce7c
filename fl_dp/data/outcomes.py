"""What a class's English name says: whether it means yes, a good outcome, or a harm."""

import re
from collections.abc import Sequence

from fl_dp.data.reading import cells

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
    """Return the first class whose name says yes, if there is one."""
    return next((value for value in classes if cells.fold(value) in _AFFIRMATIVE), None)


def good_class(classes: Sequence[str]) -> str | None:
    """Return the class whose name is plainly good, such as Pass, if there is exactly one."""
    named = [value for value in classes if _GOOD.fullmatch(cells.fold(value))]
    return named[0] if len(named) == 1 else None


def names_a_harm(name: str, target: str) -> bool:
    """Whether a class is plainly bad: by its own name, or as the yes of a target like `default`."""
    return _is_bad(name) or (cells.fold(name) in _AFFIRMATIVE and _is_bad(target))
