"""Write a report's files: one self-contained page, and each figure and table by itself."""

import base64
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.panels import STYLE
from fl_dp.reporting.tables.columns import columns_of
from fl_dp.reporting.tables.latex import as_latex
from fl_dp.spreadsheet import write_csv

_TABLE_SUFFIXES = "csv", "tex"
_FIGURE_SUFFIXES = "pdf", "png"


@dataclass(frozen=True, repr=False)
class Report:
    """A report that has been written: the path of its page, and its tables and figures."""

    page: Path
    tables: dict[str, pd.DataFrame]  # by the names of their files
    figures: dict[str, Figure]

    @property
    def files(self) -> list[Path]:
        """The paths of the tables' and figures' files, which lie beside the page."""
        names = [f"{name}.{suffix}" for name in self.tables for suffix in _TABLE_SUFFIXES]
        names += [f"{name}.{suffix}" for name in self.figures for suffix in _FIGURE_SUFFIXES]
        return [self.page.with_name(name) for name in names]

    def __repr__(self) -> str:
        tables = ", ".join(self.tables)
        figures = ", ".join(self.figures) or "none"
        return f"<Report at {self.page}. Tables: {tables}. Figures: {figures}>"


def write_page(title: str, sections: Sequence[Section], folder: Path) -> Report:
    """Write index.html to a folder, with the files of every table and figure beside it."""
    _remove_last_report(folder)
    report = Report(folder / "index.html", tables={}, figures={})
    columns = {}  # each table as the page shows it
    images = {}  # each figure's PNG in base64, so that the page needs no other file
    for part in (part for section in sections for part in section.parts):
        if isinstance(part, Table):
            report.tables[part.name] = part.frame
            columns[part.name] = columns_of(part)
            write_csv(part.frame, folder / f"{part.name}.csv")
            (folder / f"{part.name}.tex").write_text(as_latex(columns[part.name]), encoding="utf-8")
        elif isinstance(part, Chart):
            report.figures[part.name] = _save(part, folder)
            picture = (folder / f"{part.name}.png").read_bytes()
            images[part.name] = base64.b64encode(picture).decode()
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fl_dp.reporting.page", "."), autoescape=True, trim_blocks=True
    )
    template = templates.get_template("page.html")
    text = template.render(title=title, sections=sections, columns=columns, images=images)
    report.page.write_text(text, encoding="utf-8")
    return report


def _remove_last_report(folder: Path) -> None:
    """Delete the files that an earlier page lists, so that none passes for part of the new one."""
    if (page := folder / "index.html").exists():
        listed = re.findall(r"<code>(\w+)\.(csv|pdf)</code>", page.read_text("utf-8", "replace"))
        for name, kind in listed:
            for suffix in _TABLE_SUFFIXES if kind == "csv" else _FIGURE_SUFFIXES:
                (folder / f"{name}.{suffix}").unlink(missing_ok=True)


def _save(chart: Chart, folder: Path) -> Figure:
    """Draw a chart, and save it as PNG and as PDF."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure = chart.draw()
        figure.savefig(folder / f"{chart.name}.png", dpi=200)
        figure.set_layout_engine("none")  # laying it out is half of the time, so do it once
        figure.savefig(folder / f"{chart.name}.pdf")
    return figure
