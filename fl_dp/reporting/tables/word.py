"""A report's tables as one document for Word."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from docx import Document
from docx.document import Document as WordDocument
from docx.enum.section import WD_ORIENT
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.shared import Pt

from fl_dp.reporting.tables.columns import ASIDES, Column, label_count
from fl_dp.reporting.text import joined

_MOST_COLUMNS = 9  # which fit across a landscape page
_UNPRINTABLE = dict.fromkeys(range(32), " ")  # Word's XML cannot hold most of these


def write_word(tables: Mapping[str, tuple[str, list[Column]]], path: Path) -> None:
    """Write tables, each given by its name as a caption and columns, on landscape pages."""
    document = Document()
    page = document.sections[0]
    page.orientation = WD_ORIENT.LANDSCAPE
    page.page_width, page.page_height = page.page_height, page.page_width
    document.styles["Normal"].font.size = Pt(9)
    for name, (caption, columns) in tables.items():
        document.add_paragraph(f"{name}. {caption}".translate(_UNPRINTABLE), "Caption")
        for block in _blocks([column for column in columns if column.header not in ASIDES]):
            _add_table(document, block)
            document.add_paragraph()
    document.save(str(path))


def _blocks(columns: list[Column]) -> list[list[Column]]:
    """Cut a wide table into several, each of which starts with the columns that label the rows."""
    if len(columns) <= _MOST_COLUMNS:
        return [columns] if columns else []
    count = min(label_count(columns), _MOST_COLUMNS // 2)
    step = _MOST_COLUMNS - count
    return [columns[:count] + columns[i : i + step] for i in range(count, len(columns), step)]


def _add_table(document: WordDocument, columns: Sequence[Column]) -> None:
    """Add one table, with its headers in bold and its numbers to the right."""
    table = document.add_table(0, len(columns), "Table Grid")
    rows = [[(joined(column.group, column.header), True) for column in columns]]
    for entries in zip(*(column.entries for column in columns), strict=True):
        rows.append([(joined(e.text, e.interval, separator=" "), e.bold) for e in entries])
    for row in rows:
        for cell, column, (text, bold) in zip(table.add_row().cells, columns, row, strict=True):
            paragraph = cell.paragraphs[0]
            paragraph.add_run(text.translate(_UNPRINTABLE)).bold = bold
            if column.numeric:
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
