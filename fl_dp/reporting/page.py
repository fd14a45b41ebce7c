"""Write a report's files: one self-contained page, and each figure and table by itself."""

import base64
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib

from fl_dp.reporting.parts import Chart, Section, Table
from fl_dp.reporting.plots import STYLE
from fl_dp.reporting.tables import shown, write_latex
from fl_dp.spreadsheet import write_csv


def write_page(title: str, sections: Sequence[Section], folder: Path) -> Path:
    _remove_last_report(folder)
    images = {}
    for part in (part for section in sections for part in section.parts):
        if isinstance(part, Table):
            write_csv(part.frame, folder / f"{part.name}.csv")
            write_latex(
                part.frame if part.shown is None else part.shown, folder / f"{part.name}.tex"
            )
        elif isinstance(part, Chart):
            images[part.name] = _save(part, folder)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("fl_dp.reporting", "."), autoescape=True, trim_blocks=True
    )
    pages.filters["shown"] = shown
    text = pages.get_template("page.html").render(title=title, sections=sections, images=images)
    (folder / "index.html").write_text(text, encoding="utf-8")
    return folder / "index.html"


def _remove_last_report(folder: Path) -> None:
    """Only the files that its page lists, so that none is left to pass for a part of this one."""
    if (page := folder / "index.html").exists():
        listed = re.findall(rb"<code>(\w+)\.(csv|pdf)</code></figcaption>", page.read_bytes())
        for name, kind in listed:
            for suffix in ("csv", "tex") if kind == b"csv" else ("pdf", "png"):
                (folder / f"{name.decode()}.{suffix}").unlink(missing_ok=True)


def _save(chart: Chart, folder: Path) -> dict[str, object]:
    picture = folder / f"{chart.name}.png"
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure = chart.draw()
        figure.savefig(picture, dpi=150)
        figure.set_layout_engine("none")  # laying it out is half of the time, so do it once
        figure.savefig(folder / f"{chart.name}.pdf")
    data = base64.b64encode(picture.read_bytes()).decode()
    return {"data": data, "width": round(figure.get_figwidth() * 100)}
