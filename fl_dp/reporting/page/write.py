"""Write a report's files: one self-contained page, and each figure and table by itself."""

import base64
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from fl_dp.config.report_options import ReportOptions
from fl_dp.errors import FlDpError
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.page.saving import drawn, save
from fl_dp.reporting.tables.columns import Column, Notation, columns_of, label_count
from fl_dp.reporting.tables.latex import as_latex
from fl_dp.spreadsheet import write_csv

_PAGE, _WORD = "index.html", "tables.docx"
# The page links to one of each table's and figure's files, and the other lies beside it.
_SUFFIXES = {"csv": ("csv", "tex"), "pdf": ("pdf", "png"), "docx": ("docx",)}
_SIGNATURE = " · fl_dp</title>"  # which every page that fl_dp wrote has


@dataclass(frozen=True, repr=False)
class Report:
    """A report that has been written: the path of its page, and its tables and figures."""

    page: Path
    tables: dict[str, pd.DataFrame]  # by the names of their files
    figures: dict[str, Figure]
    files: list[Path]  # all that lie beside the page

    def __repr__(self) -> str:
        tables = ", ".join(self.tables)
        figures = ", ".join(self.figures) or "none"
        return f"<Report at {self.page}. Tables: {tables}. Figures: {figures}>"


def write_page(
    title: str, sections: Sequence[Section], folder: Path, options: ReportOptions
) -> Report:
    """Write index.html to a folder, with the files of every table and figure beside it.

    They replace an earlier report there, and no other file.
    """
    parts = [part for section in sections for part in section.parts]
    tables = [part for part in parts if isinstance(part, Table)]
    charts = [part for part in parts if isinstance(part, Chart)]
    names = [f"{table.name}.{suffix}" for table in tables for suffix in _SUFFIXES["csv"]]
    names += [f"{chart.name}.{suffix}" for chart in charts for suffix in _SUFFIXES["pdf"]]
    if options.word:
        names.append(_WORD)
    earlier = _earlier_report(folder)
    _refuse_to_overwrite(folder, [name for name in (_PAGE, *names) if name not in earlier])
    folder.mkdir(parents=True, exist_ok=True)

    figures = {chart.name: drawn(chart) for chart in charts}
    # The folder changes only at the end, so an interruption leaves the earlier report whole.
    with TemporaryDirectory() as temporary:
        draft = Path(temporary)
        columns = _write_tables(tables, draft, options)
        save(figures, draft)
        images = {name: _in_base64(draft / f"{name}.png") for name in figures}
        lead = next((chart for chart in charts if chart.leads), None)
        page = _template().render(
            title=title,
            sections=sections,
            lead=lead,
            columns=columns,
            images=images,
            word=options.word,
        )
        (draft / _PAGE).write_text(page, encoding="utf-8")
        for name in earlier - {_PAGE}:
            (folder / name).unlink(missing_ok=True)
        for name in (_PAGE, *names):  # The page comes first, since it says which files are ours.
            shutil.copyfile(draft / name, folder / name)
    frames = {table.name: table.frame for table in tables}
    return Report(folder / _PAGE, frames, figures, [folder / name for name in names])


def _write_tables(
    tables: list[Table], folder: Path, options: ReportOptions
) -> dict[str, list[Column]]:
    """Write each table's files, and return its columns as the page shows them, by its name."""
    notation = Notation(options.ends, options.digits)
    columns = {table.name: columns_of(table, notation) for table in tables}
    for table in tables:
        write_csv(table.frame, folder / f"{table.name}.csv")
        (folder / f"{table.name}.tex").write_text(as_latex(columns[table.name]), encoding="utf-8")
    if options.word:
        from fl_dp.reporting.tables.word import write_word

        with_ends = notation._replace(ends=True)
        for_word = {table.name: (table.caption, columns_of(table, with_ends)) for table in tables}
        write_word(for_word, folder / _WORD)
    return columns


def _in_base64(file: Path) -> str:
    """Read a picture in the form in which a page holds it."""
    return base64.b64encode(file.read_bytes()).decode()


def _template() -> jinja2.Template:
    """Load the page's template."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fl_dp.reporting.page", "."), autoescape=True, trim_blocks=True
    )
    return templates.get_template("page.html", globals={"label_count": label_count})


def _earlier_report(folder: Path) -> set[str]:
    """Name the files of the report that is in a folder: its page, and all that the page lists."""
    page = folder / _PAGE
    if not page.is_file() or _SIGNATURE not in (text := page.read_text("utf-8", "replace")):
        return set()
    listed = re.findall(rf"<code>(\w+)\.({'|'.join(_SUFFIXES)})</code>", text)
    return {_PAGE} | {f"{name}.{suffix}" for name, kind in listed for suffix in _SUFFIXES[kind]}


def _refuse_to_overwrite(folder: Path, names: list[str]) -> None:
    """Refuse to go on if the folder has a file with any of these names."""
    if taken := [name for name in names if (folder / name).exists()]:
        raise FlDpError(
            f"The report would overwrite {folder / taken[0]}, which is no part of an earlier "
            "report. Move that file, or choose another folder with --out."
        )
