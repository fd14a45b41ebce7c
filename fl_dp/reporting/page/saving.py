"""Draws figures and saves them, on all the cores. Saving is most of a report's time."""

import atexit
import multiprocessing
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import matplotlib
from fontTools import subset
from joblib import cpu_count
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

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


@contextmanager
def saving(figures: Mapping[str, Figure], folder: Path) -> Iterator[None]:
    """Save each figure as PNG and PDF under its name. All are there when the `with` block ends.

    Forked processes start on them at once, and this one takes its share after the block. They need
    no imports and no copy of a figure, and never touch the store.
    """
    count = max(min(_processes(), len(figures)), 1)
    largest_first = sorted(figures.items(), key=lambda named: -len(named[1].axes))
    *forked_shares, own_share = (dict(largest_first[start::count]) for start in range(count))
    workers = []
    try:
        for share in forked_shares:
            forking = multiprocessing.get_context("fork")
            workers.append(forking.Process(target=_save, args=(share, folder)))
            with warnings.catch_warnings():
                # Python warns of any fork beside threads. Saving takes none of their locks.
                warnings.simplefilter("ignore", DeprecationWarning)
                workers[-1].start()
        yield
        _save(own_share, folder)
        for worker, share in zip(workers, forked_shares, strict=True):
            worker.join()
            if worker.exitcode:  # Saving its share here either works, or raises the real error.
                _save(share, folder)
    finally:
        for worker in workers:
            if worker.is_alive():
                worker.kill()
                worker.join()


def _processes() -> int:
    """Count the processes that may save figures. Only Linux forks safely, and a daemon may not."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(cpu_count(), _MOST_PROCESSES)


def _save(figures: Mapping[str, Figure], folder: Path) -> None:
    """Save figures one after another."""
    with _styled():
        for name, figure in figures.items():
            _lay_out_once(figure)
            options = {"compress_level": _COMPRESSION}
            figure.savefig(folder / f"{name}.png", dpi=_DPI, pil_kwargs=options)
            figure.savefig(folder / f"{name}.pdf")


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
