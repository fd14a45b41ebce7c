"""The parts that a report is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Chart:
    """A figure, which is drawn only when the report is written."""

    name: str  # the name of its files, without the suffix
    caption: str
    draw: Callable[[], Figure]
    leads: bool = False  # whether it asks to be the one figure of the page's first screen


@dataclass(frozen=True)
class Note:
    """A paragraph that starts with some words in bold."""

    heading: str
    text: str
    leads: bool = False  # whether it asks for the first screen, which takes one from each section


@dataclass(frozen=True)
class Terms:
    """The meanings of some terms, in small print."""

    meanings: dict[str, str]


@dataclass(frozen=True)
class Table:
    """A table, which is written to the page, to a CSV file and to a LaTeX file."""

    name: str  # the name of its files, without the suffix
    caption: str
    frame: pd.DataFrame  # what the CSV file has
    shown: pd.DataFrame | None = None  # what the page and LaTeX have, if that is different
    bold: frozenset[tuple[int, str]] = frozenset()  # the (row, column) of each bold entry shown
    prose: bool = False  # whether a narrow page sets each row as a paragraph
    unfolded: bool = False  # whether the page shows its rows at once, however many they are
    ends: bool = False  # whether its intervals are always written as "(0.81 to 0.83)"


Part = str | Note | Terms | Chart | Table  # a string is a plain paragraph


@dataclass(frozen=True)
class Section:
    """A titled part of the page."""

    title: str
    parts: list[Part] = field(default_factory=list)
    folded: bool = False  # whether the page shows only its title until it is clicked
    missing: list[str] = field(default_factory=list)  # the names of jobs that it needs and lacks
