"""A small copy of Matplotlib's font, with which a PDF is saved in half of the time.

Each PDF embeds the letters that it uses, and Matplotlib reads the whole font again to cut them out.
"""

import atexit
import shutil
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import matplotlib
from fontTools import subset
from matplotlib import font_manager

_USUAL, _SMALL = "DejaVu Sans", "FlDpSans"  # The font's licence asks that a copy be renamed.
_LETTERS = [*range(0x20, 0x7F), *map(ord, "εαδσβρλΔ−–…±≤≥×∞")]
_NAME_RECORDS = 1, 4, 6, 16  # those of a TrueType font that hold its family's name


def families() -> list[str]:
    """Name the fonts of a figure: the small copy, and the whole font for any other letter.

    A user who has configured another font keeps it.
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
