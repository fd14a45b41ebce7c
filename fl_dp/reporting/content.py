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


@dataclass(frozen=True)
class Section:
    """A titled part of the page. Each string among its parts is a paragraph."""

    title: str
    parts: list[str | Chart | Table] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # sentences for "What was found"
    folded: bool = False  # whether the page shows only its title until it is clicked
    missing: list[str] = field(default_factory=list)  # the names of jobs that it needs and lacks
