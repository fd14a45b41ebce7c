"""Draws figures and saves them, on all the cores. Saving is most of a report's time."""

import atexit
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp

import matplotlib
from fontTools import subset
from joblib import cpu_count
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from fl_dp.forks import can_fork, in_forks
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import STYLE

_MOST_PROCESSES = 8
_DPI = 200
_COMPRESSION = 3  # of a PNG. The default of 6 saves a tenth of the size, and takes twice as long.
_USUAL, _SMALL = "DejaVu Sans", "FlDpSans"  # The font's licence asks that a copy be renamed.
_LETTERS = [*range(0x20, 0x7F), *map(ord, "εαδσβρλΔ−–…±≤≥×∞")]
_NAME_RECORDS = 1, 4, 6, 16  # those of a TrueType font that hold its family's name


@contextmanager
def _styled() -> Iterator[None]:
    """Apply the style of a report's figures, within the `with` block."""
    style = STYLE | {"font.family": _families()}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        yield


def _families() -> list[str]:
    """Name the fonts of a figure: the small copy, and the whole font for any other letter.

    Each PDF embeds the letters that it uses, and Matplotlib reads the whole font again to cut them
    out. The small copy halves the time of a PDF. A user who has configured another font keeps it.
    """
    usual = font_manager.findfont(font_manager.FontProperties())
    if font_manager.get_font(usual).family_name != _USUAL:
        return matplotlib.rcParams["font.family"]
    _add_small_copy(str(usual))
    return [_SMALL, _USUAL]


@cache
def _add_small_copy(file: str) -> None:
    """Give Matplotlib a copy of a font with only the usual letters, until this process ends."""
    options = subset.Options(notdef_outline=True, name_IDs=["*"], legacy_kern=True)
    # OpenType's tables of layout take most of the time, and the plain table of kerning will do.
    options.drop_tables += ["FFTM", "MATH", "GDEF", "GPOS", "GSUB"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=_LETTERS)
    copy = Path(mkdtemp()) / f"{_SMALL}.ttf"
    atexit.register(shutil.rmtree, copy.parent, ignore_errors=True)
    with subset.load_font(file, options) as font:
        subsetter.subset(font)
        for record in font["name"].names:
            if record.nameID in _NAME_RECORDS:
                record.string = _SMALL
        font.save(copy)
    font_manager.fontManager.addfont(copy)


def drawn(chart: Chart) -> Figure:
    """Draw a chart in the report's style."""
    with _styled():
        return chart.draw()


def save(figures: Mapping[str, Figure], folder: Path) -> None:
    """Save each figure as PNG and PDF under its name, in forked processes where that helps."""
    largest_first = sorted(figures.items(), key=lambda named: -len(named[1].axes))
    count = min(cpu_count(), len(figures), _MOST_PROCESSES) if can_fork() else 1
    saved = in_forks(partial(_save, folder), largest_first, count) if count > 1 else []
    for named in largest_first:
        if named[0] not in saved:  # there was no fork, or it was killed
            _save(folder, named)


def _save(folder: Path, named: tuple[str, Figure]) -> str:
    """Save one figure, and return its name."""
    name, figure = named
    with _styled():
        _lay_out_once(figure)
        options = {"compress_level": _COMPRESSION}
        figure.savefig(folder / f"{name}.png", dpi=_DPI, pil_kwargs=options)
        figure.savefig(folder / f"{name}.pdf")
    return name


def _lay_out_once(figure: Figure) -> None:
    """Fix a figure's layout. With an engine, each file would have it laid out and drawn again."""
    screen_dpi = figure.dpi
    # The layout is made on the PNG's own canvas, which then need not measure each text again.
    figure.set_dpi(_DPI)
    FigureCanvasAgg(figure)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    figure.set_dpi(screen_dpi)
