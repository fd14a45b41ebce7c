"""The parts that a report is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    frame: pd.DataFrame
    shown: pd.DataFrame | None = None  # for the page and LaTeX, if that differs from the CSV
    bold: frozenset[tuple[int, str]] = frozenset()  # by row and column of what is shown
    prose: bool = False  # whether a narrow page sets each row as a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[str | Chart | Table] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # sentences for "What was found"
    folded: bool = False  # whether the page shows only its title until it is clicked
    missing: list[str] = field(default_factory=list)  # the names of jobs that it needs and lacks
