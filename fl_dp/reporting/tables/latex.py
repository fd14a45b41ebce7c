"""Tables as LaTeX that fits an article's text, and needs no package but booktabs.

Widths are estimated from above, so no TeX is needed here. A table that is too wide first gets each
interval below its mean, then wraps its text, and last goes on in further tabulars. Users' text
stays text.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from fl_dp.reporting.tables.columns import ASIDES, Column, Entry

WIDTH = 345.0  # points, as is every length here
_EM, _GAP = 8.5, 6.0  # of \footnotesize in a 10 pt article; between two columns
_SLACK, _SPACE = 4.0, 3.0  # after the table; between a mean and its interval
_SMALLER = 0.94  # \scriptsize against that
_LEAST_TEXT, _LONGEST_WORD = 50.0, 60.0
_MOST_LINES, _LINES_OF_HEAD = 40, 8  # of the rows on a page; of a tabular's rules and headers
_MOST_FLOATS = 12  # that wait for their page, well within LaTeX's limit
# A float cannot break across pages. So within one, this ends it and begins another of its kind.
_NEW_PAGE = (
    r"\ifcsname @captype\endcsname\edef\fldpnext{\noexpand\end{\csname @currenvir\endcsname}%s"
    r"\noexpand\begin{\csname @currenvir\endcsname}\noexpand\centering}"
    r"\else\def\fldpnext{\par\medskip}\fi\fldpnext"
)
_EMS = {
    **dict.fromkeys("ijl.,:;'!|[] ", 0.34),
    **dict.fromkeys("ftr()I-", 0.42),
    **dict.fromkeys("acegosvxyz0123456789/*", 0.53),
    **dict.fromkeys("bdhknpquεαδσλβρ", 0.6),
    **dict.fromkeys("ABCDEFGHJKLNOPQRSTUVXYZmw=+−±≤≥<>×%&#_Δ", 0.85),
}
_MATHS = {"ε": "varepsilon", "Δ": "Delta", "α": "alpha", "β": "beta", "δ": "delta", "λ": "lambda"}
_MATHS |= {"ρ": "rho", "σ": "sigma", "±": "pm", "≤": "le", "≥": "ge", "×": "times", "∞": "infty"}
_ESCAPES = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # after \\, these would be its options
        **{symbol: f"$\\{name}$" for symbol, name in _MATHS.items()},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
    }
)


def _signed(text: str) -> str:
    return re.sub(r"(?<![^ \[(])-(?=\d)", "−", " ".join(text.split()))


def _width(text: str, bold: bool = False) -> float:
    return _EM * (1.16 if bold else 1.0) * sum(_EMS.get(c, 1.05) for c in _signed(text))


def _escaped(text: str) -> str:
    return _signed(text).translate(_ESCAPES)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s-]+-?", text) or [""]


def _natural(column: Column, stacked: bool) -> float:
    """The width at which no entry wraps, though the header may."""

    def of(entry: Entry) -> float:
        mean, interval = _width(entry.text, entry.bold), _width(entry.interval)
        if stacked or not interval:
            return max(mean, _SMALLER * interval)
        return mean + interval + _SPACE

    longest = max(map(_width, _words(f"{column.header} {column.group}")))
    return max([min(longest, _LONGEST_WORD), *map(of, column.entries)])


def _least(column: Column) -> float:
    natural = _natural(column, True)
    return natural if column.numeric else min(natural, _LEAST_TEXT)


def _total(widths: Sequence[float]) -> float:
    return sum(widths) + _GAP * (len(widths) - 1) + _SLACK


def _widths(columns: Sequence[Column], stacked: bool) -> list[float]:
    """Text columns share what is left, the longer ones taking more."""
    natural = [_natural(column, stacked) for column in columns]
    if _total(natural) <= WIDTH:
        return natural
    least = list(map(_least, columns))
    wishes = [math.sqrt(own - low) for own, low in zip(natural, least, strict=True)]
    spare = (WIDTH - _total(least)) / (sum(wishes) or 1)
    return [
        min(low + spare * wish, own) for low, wish, own in zip(least, wishes, natural, strict=True)
    ]


def _blocks(columns: list[Column]) -> Iterator[list[Column]]:
    """Groups of columns that fit the width. Each repeats the columns that identify a row."""
    measured = (
        any("." in e.text for e in c.entries) and any(e.interval for e in c.entries)
        for c in columns
    )
    count = next((place for place, is_result in enumerate(measured) if is_result), 1)
    keys = [c for c in columns[:count] if c.header not in ("seeds", "splits", "ε spent")]
    while _total([_least(column) for column in keys]) > WIDTH - _LONGEST_WORD - 2 * _GAP:
        keys.remove([key for key in keys if key.header != "note"][-1])  # such as a nominal ε
    block: list[Column] = []
    for column in columns:
        if _total([_least(each) for each in (*block, column)]) > WIDTH and block:
            yield block
            block = list(keys)
        block.append(column)
    yield block


def _boxed(text: str, width: float, place: str, align: str) -> str:
    """The text, in a parbox if it is too wide. A word longer than the box may break anywhere."""
    if _width(text) <= width:
        return _escaped(text)
    words = (
        _escaped(word)
        if all(_width(part) <= width for part in _words(word)) and "--" not in word
        else r"\allowbreak{}".join(c.translate(_ESCAPES) for c in word)
        for word in text.split()
    )
    return rf"\parbox[{place}]{{{width:.1f}pt}}{{{align} \strut {' '.join(words)}\strut}}"


def _cell(entry: Entry, column: Column, width: float, stacked: bool) -> str:
    if not column.numeric:
        text = _boxed(entry.text, width, "t", r"\raggedright")
    else:
        text = rf"\textbf{{{_escaped(entry.text)}}}" if entry.bold else _escaped(entry.text)
    if entry.interval and stacked:
        below = rf"\scriptsize {_escaped(entry.interval)}"
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\[-2pt]{below}\end{{tabular}}"
    return f"{text} {_escaped(entry.interval)}".strip()


def _head(columns: Sequence[Column], widths: Sequence[float]) -> list[str]:
    lines, above, rules, first = [], [], [], 1
    for group, pairs in groupby(zip(columns, widths, strict=True), lambda pair: pair[0].group):
        own = [width for _, width in pairs]
        text = _boxed(group, _total(own) - _SLACK, "b", r"\centering")
        above.append(rf"\multicolumn{{{len(own)}}}{{@{{}}c@{{}}}}{{{text}}}")
        if group:
            rules.append(rf"\cmidrule(l){{{first}-{first + len(own) - 1}}}")
        first += len(own)
    if rules:
        lines += [" & ".join(above) + r" \\", "".join(rules)]
    headers = (
        _boxed(column.header, width, "b", r"\raggedleft" if column.numeric else r"\raggedright")
        for column, width in zip(columns, widths, strict=True)
    )
    return [*lines, " & ".join(headers) + r" \\"]


def _tabulars(columns: Sequence[Column]) -> Iterator[tuple[str, int]]:
    """Each fits a page, and comes with its height in lines."""
    stacked = _total([_natural(column, False) for column in columns]) > WIDTH
    widths = _widths(columns, stacked)
    kinds = "".join("r" if column.numeric else "l" for column in columns)
    top = [rf"\begin{{tabular}}{{@{{}}{kinds}@{{}}}}", r"\toprule", *_head(columns, widths)]
    pages: list[list[str]] = [[]]
    used = [0]
    for row in zip(*(column.entries for column in columns), strict=True):
        places = list(zip(row, columns, widths, strict=True))
        lines = max(math.ceil(_width(entry.text) / width) for entry, _, width in places)
        lines = max(lines, 2 if stacked and any(entry.interval for entry in row) else 1)
        if used[-1] and used[-1] + lines > _MOST_LINES:
            pages, used = [*pages, []], [*used, 0]
        pages[-1].append(" & ".join(_cell(*place, stacked) for place in places) + r" \\")
        used[-1] += lines
    for rows, lines in zip(pages, used, strict=True):
        text = "\n".join([*top, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])
        yield text, lines + _LINES_OF_HEAD


def as_latex(columns: Sequence[Column]) -> str:
    """A table for `\\input`, inside a table environment or outside one."""
    kept = [column for column in columns if column.header not in ASIDES]
    pages: list[list[str]] = [[]]
    used = 0
    for text, lines in (each for block in _blocks(kept) if block for each in _tabulars(block)):
        if used and used + lines > _MOST_LINES + _LINES_OF_HEAD:
            pages, used = [*pages, []], 0
        pages[-1].append(text)
        used += lines
    start, parts = f"{{\\footnotesize\\setlength{{\\tabcolsep}}{{{_GAP / 2:g}pt}}\\noindent\n", []
    for number, page in enumerate(pages):
        if number:
            parts.append(_NEW_PAGE % ("" if number % _MOST_FLOATS else r"\noexpand\clearpage"))
        parts.append(start + "\n\n\\medskip\\noindent\n".join(page) + "}%")
    return "\n".join(parts) + "\n"
