"""The words of a text in any script, and the places to which they are hashed."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

_PLAIN_WORD = re.compile(r"\w\w+")
# The scripts in which a space does not end each word.
_UNSPACED = (
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f\u1780-\u17ff"  # Burmese and Khmer
    "\u3005-\u3007\u3040-\u30ff\uff66-\uff9f"  # Japanese signs and kana
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
    "\uac00-\ud7a3"  # Korean, which joins particles to its words
)
_PLANES_WITH_MARKS = range(0x20000), range(0xE0000, 0xE1000)


def plain_words(text: str) -> list[str]:
    """Return the runs of two or more letters or digits, which version 1 takes for the words."""
    return _PLAIN_WORD.findall(text.lower())


def words_in(text: str) -> list[str]:
    """Return a text's words in lower case, each with its accents and vowel signs.

    In a script without spaces, each character and each pair of neighbours stands for a word.
    """
    if text.isascii():
        return plain_words(text)
    word, character = _patterns()
    words = []
    for unspaced, spaced in word.findall(unicodedata.normalize("NFC", text.lower())):
        if spaced:
            words.append(spaced)
        else:
            characters = character.findall(unspaced)
            words += [*characters, *map(str.__add__, characters, characters[1:])]
    return words


@cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns of an unspaced run or a word, and of one character with its marks."""
    everything = (chr(code) for plane in _PLANES_WITH_MARKS for code in plane)
    marks = "".join(sign for sign in everything if unicodedata.category(sign).startswith("M"))
    mark = rf"(?![\0-\x7f])[{marks}]"  # the first test spares most searches of a long list
    letter, unspaced = rf"[^\W{_UNSPACED}]", rf"(?=\w)[{_UNSPACED}](?:{mark})*"
    return re.compile(rf"((?:{unspaced})+)|({letter}(?:{letter}|{mark})+)"), re.compile(unspaced)


def hashed(texts: Sequence[str], width: int, version: int) -> Any:
    """Mark the words that occur in each text, in a sparse matrix whose rows have a length of 1, or
    of 0 without a word. Several words may share a place."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import HashingVectorizer

    if not len(texts):
        return csr_array((0, width), dtype=np.float32)
    analyzer = plain_words if version == 1 else words_in
    hashing = HashingVectorizer(analyzer=analyzer, n_features=width, binary=True, dtype=np.float32)
    return hashing.transform(texts)
