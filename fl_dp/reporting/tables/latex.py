"""Tables as LaTeX that fits an article's text, and needs no package but booktabs.

Widths are estimated from above, so no TeX is needed here. A table that is too wide first gets each
interval below its mean, then wraps its text, and last goes on in further tabulars. Users' text
stays text.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from fl_dp.reporting.tables.columns import ASIDES, Column, Entry, label_count

# Every length is in points.
WIDTH = 345.0  # the text of LaTeX's article
_EM = 8.5  # an em of \footnotesize in a 10 pt article
_INTERVAL_SCALE = 0.94  # the width of \scriptsize, in which a stacked interval is set, over that
_COLUMN_GAP = 6.0
_RIGHT_MARGIN = 4.0
_INTERVAL_GAP = 3.0  # between a mean and the interval beside it
_LEAST_TEXT_WIDTH = 50.0  # A column of text is not squeezed below this.
_LONGEST_WORD = 60.0  # A longer word in a header is broken, and does not widen its column.

_MOST_LINES = 40  # the lines of rows that fit a page
_LINES_OF_HEAD = 8  # the lines that a tabular's rules and headers are taken to need
_MOST_FLOATS = 12  # how many floats may wait for their page, well within LaTeX's limit
# A float cannot break across pages. So within one, this ends it and begins another of its kind.
_NEW_PAGE = (
    r"\ifcsname @captype\endcsname\edef\fldpnext{\noexpand\end{\csname @currenvir\endcsname}%s"
    r"\noexpand\begin{\csname @currenvir\endcsname}\noexpand\centering}"
    r"\else\def\fldpnext{\par\medskip}\fi\fldpnext"
)
_CONTINUED = "\\textit{Continued}\\par\\nobreak\\smallskip\\noindent\n"
# The width of each character in ems, rounded up.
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


def _with_minus_signs(text: str) -> str:
    """Turn each hyphen that starts a number into a minus sign, and collapse the white space."""
    return re.sub(r"(?<![^ \[(])-(?=\d)", "−", " ".join(text.split()))


def _width(text: str, bold: bool = False) -> float:
    """Estimate a text's width from above. A character of unknown width counts as a wide one."""
    ems = sum(_EMS.get(character, 1.05) for character in _with_minus_signs(text))
    return _EM * (1.16 if bold else 1.0) * ems


def _escaped(text: str) -> str:
    """Write a text so that LaTeX prints it as it is."""
    return _with_minus_signs(text).translate(_ESCAPES)


def _words(text: str) -> list[str]:
    """Split a text where a line may break, which is at spaces and after hyphens."""
    return re.findall(r"[^\s-]+-?", text) or [""]


def _natural_width(column: Column, stacked: bool) -> float:
    """Find the width at which none of a column's entries wraps, though its header may.

    With `stacked`, each interval stands below its mean, and not beside it.
    """

    def entry_width(entry: Entry) -> float:
        mean = _width(entry.text, entry.bold)
        interval = _width(entry.interval)
        if stacked or not interval:
            return max(mean, _INTERVAL_SCALE * interval)
        return mean + interval + _INTERVAL_GAP

    longest_word = max(map(_width, _words(f"{column.header} {column.group}")))
    return max([min(longest_word, _LONGEST_WORD), *map(entry_width, column.entries)])


def _least_width(column: Column) -> float:
    """Find the width to which a column can be squeezed. Text may wrap, and numbers may not."""
    natural = _natural_width(column, stacked=True)
    return natural if column.numeric else min(natural, _LEAST_TEXT_WIDTH)


def _table_width(widths: Sequence[float]) -> float:
    """Add up the widths of columns, the gaps between them, and the margin."""
    return sum(widths) + _COLUMN_GAP * (len(widths) - 1) + _RIGHT_MARGIN


def _least_table_width(columns: Sequence[Column]) -> float:
    """Find the width of a table whose columns are all squeezed as far as they go."""
    return _table_width([_least_width(column) for column in columns])


def _column_widths(columns: Sequence[Column], stacked: bool) -> list[float]:
    """Give each column its natural width if they all fit, and otherwise share out the room.

    Each then gets its least width, and a share of the rest that grows with the square root of what
    it still lacks.
    """
    natural_widths = [_natural_width(column, stacked) for column in columns]
    if _table_width(natural_widths) <= WIDTH:
        return natural_widths
    least_widths = [_least_width(column) for column in columns]
    ranges = list(zip(least_widths, natural_widths, strict=True))
    shares = [math.sqrt(natural - least) for least, natural in ranges]
    room_per_share = (WIDTH - _table_width(least_widths)) / (sum(shares) or 1)
    return [
        min(least + room_per_share * share, natural)
        for (least, natural), share in zip(ranges, shares, strict=True)
    ]


def _identifying_columns(columns: list[Column]) -> list[Column]:
    """Pick the columns that say which row is which, for each further tabular to repeat.

    Where they leave no room for another column, the last are dropped. The note stays, since it may
    say that an ε is nominal.
    """
    count = label_count(columns)
    kept = [
        column for column in columns[:count] if column.header not in ("seeds", "splits", "ε spent")
    ]
    while _least_table_width(kept) > WIDTH - _LONGEST_WORD - 2 * _COLUMN_GAP:
        droppable = [column for column in kept if column.header != "note"]
        kept.remove(droppable[-1])
    return kept


def _blocks(columns: list[Column]) -> Iterator[list[Column]]:
    """Cut the columns into blocks that fit the width. Each repeats those that identify a row."""
    identifying = _identifying_columns(columns)
    block: list[Column] = []
    for column in columns:
        if block and _least_table_width([*block, column]) > WIDTH:
            yield block
            block = list(identifying)
        block.append(column)
    if block:
        yield block


def _boxed(text: str, width: float, position: str, align: str) -> str:
    """Write a text, in a parbox if it is too wide. A word wider than the box may break anywhere."""
    if _width(text) <= width:
        return _escaped(text)
    words = []
    for word in text.split():
        if all(_width(part) <= width for part in _words(word)) and "--" not in word:
            words.append(_escaped(word))
        else:
            words.append(r"\allowbreak{}".join(letter.translate(_ESCAPES) for letter in word))
    return rf"\parbox[{position}]{{{width:.1f}pt}}{{{align} \strut {' '.join(words)}\strut}}"


def _cell(entry: Entry, column: Column, width: float, stacked: bool) -> str:
    """Write one entry, with its interval beside its mean or, if `stacked`, below it."""
    if not column.numeric:
        text = _boxed(entry.text, width, "t", r"\raggedright")
    else:
        text = rf"\textbf{{{_escaped(entry.text)}}}" if entry.bold else _escaped(entry.text)
    if entry.interval and stacked:
        below = rf"\scriptsize {_escaped(entry.interval)}"
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\[-2pt]{below}\end{{tabular}}"
    return f"{text} {_escaped(entry.interval)}".strip()


def _head(columns: Sequence[Column], widths: Sequence[float]) -> list[str]:
    """Write the line of headers, below a line of the groups' headers if there are any."""
    sized = list(zip(columns, widths, strict=True))
    group_headers = []
    rules = []
    first = 1  # the number of the group's first column
    for group, members in groupby(sized, lambda pair: pair[0].group):
        spanned = [width for _, width in members]
        text = _boxed(group, _table_width(spanned) - _RIGHT_MARGIN, "b", r"\centering")
        group_headers.append(rf"\multicolumn{{{len(spanned)}}}{{@{{}}c@{{}}}}{{{text}}}")
        if group:
            rules.append(rf"\cmidrule(l){{{first}-{first + len(spanned) - 1}}}")
        first += len(spanned)
    headers = [
        _boxed(column.header, width, "b", r"\raggedleft" if column.numeric else r"\raggedright")
        for column, width in sized
    ]
    if not rules:
        return [_row(headers)]
    return [_row(group_headers), "".join(rules), _row(headers)]


def _row(cells: Iterable[str]) -> str:
    """Join cells into one row of a tabular."""
    return " & ".join(cells) + r" \\"


class _Piece(NamedTuple):
    """Some LaTeX that a page break must not cut, with its height in lines."""

    text: str
    lines: int


def _pages(pieces: Iterable[_Piece], most_lines: int) -> list[list[_Piece]]:
    """Fill one page after another. There is always a first page, even if it is empty."""
    pages: list[list[_Piece]] = [[]]
    used = 0
    for piece in pieces:
        if used and used + piece.lines > most_lines:
            pages.append([])
            used = 0
        pages[-1].append(piece)
        used += piece.lines
    return pages


def _body(columns: Sequence[Column], widths: Sequence[float], stacked: bool) -> Iterator[_Piece]:
    """Write each row of entries, and estimate how many lines it wraps to."""
    for entries in zip(*(column.entries for column in columns), strict=True):
        cells = []
        lines = 1
        for entry, column, width in zip(entries, columns, widths, strict=True):
            cells.append(_cell(entry, column, width, stacked))
            lines = max(lines, math.ceil(_width(entry.text) / width))
            if stacked and entry.interval:
                lines = max(lines, 2)
        yield _Piece(_row(cells), lines)


def _tabulars(columns: Sequence[Column]) -> Iterator[_Piece]:
    """Write a block of columns as one tabular for each page that its rows need."""
    stacked = _table_width([_natural_width(column, stacked=False) for column in columns]) > WIDTH
    widths = _column_widths(columns, stacked)
    alignments = "".join("r" if column.numeric else "l" for column in columns)
    top = [rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}", r"\toprule", *_head(columns, widths)]
    for rows in _pages(_body(columns, widths, stacked), _MOST_LINES):
        texts = [row.text for row in rows]
        tabular = "\n".join([*top, r"\midrule", *texts, r"\bottomrule", r"\end{tabular}"])
        yield _Piece(tabular, sum(row.lines for row in rows) + _LINES_OF_HEAD)


def as_latex(columns: Sequence[Column]) -> str:
    """Write a table for `\\input`, which works inside a table environment and outside one.

    A long one goes on in further floats, each marked as continued. So its caption belongs first.
    """
    kept = [column for column in columns if column.header not in ASIDES]
    tabulars = (tabular for block in _blocks(kept) for tabular in _tabulars(block))
    start = f"{{\\footnotesize\\setlength{{\\tabcolsep}}{{{_COLUMN_GAP / 2:g}pt}}\\noindent\n"
    parts = []
    for number, page in enumerate(_pages(tabulars, _MOST_LINES + _LINES_OF_HEAD)):
        if number:
            parts.append(_NEW_PAGE % ("" if number % _MOST_FLOATS else r"\noexpand\clearpage"))
        texts = (tabular.text for tabular in page)
        continued = _CONTINUED if number else ""
        parts.append(start + continued + "\n\n\\medskip\\noindent\n".join(texts) + "}%")
    return "\n".join(parts) + "\n"
