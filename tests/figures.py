"""What would spoil a figure in a manuscript."""

import re
from itertools import combinations

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.legend import Legend
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

from fl_dp.reporting.figures.panels import STYLE

PAGE = 550 / 72.27  # inches: the height of an article's text
# How settings are typed: an assignment, a pattern of files, a dotted key, or one of our options.
SPELLING = re.compile(
    r"\w=\w|\*\.|\b(dataset|training|privacy|partition|algorithm)\.\w"
    r"|\b(fed(avg|prox|adam)|dpsgd|iid|dirichlet|secure_sum|output_paper|clip_only|acs_income)"
)


def _outlines(figure):
    """Of each text that is drawn, turned as the text is and a little smaller."""
    drawn, draw = [], Text.draw

    def note(text, renderer):
        if text.get_visible() and text.get_text().strip():
            box, angle = text.get_window_extent(renderer), text.get_rotation()
            text.set_rotation(0)
            width, height = text.get_window_extent(renderer).size - 2
            text.set_rotation(angle)
            turn = Affine2D().translate(-0.5, -0.5).scale(width, 0.8 * height).rotate_deg(angle)
            outline = Path.unit_rectangle().transformed(turn.translate(*box.get_points().mean(0)))
            drawn.append((text, outline))

    with rc_context(STYLE):
        canvas = FigureCanvasAgg(figure)
        figure.set_layout_engine("constrained")  # a test may have skipped the rendering
        canvas.draw()
        Text.draw = note
        try:
            canvas.draw()
        finally:
            Text.draw = draw
    return list(dict(drawn).items())


def _unnamed_colours(figure):
    """Where lines need telling apart, those that no legend has. Grey ones may be guides."""
    keys = [each for legend in figure.findobj(Legend) for each in legend.legend_handles]
    named = {to_hex(key.get_color()) for key in keys if hasattr(key, "get_marker")}
    drawn = {to_hex(line.get_color()) for axes in figure.axes for line in axes.lines}
    coloured = {each for each in drawn if len({each[1:3], each[3:5], each[5:]}) > 1}
    return sorted(coloured - named) if named or len(coloured) > 1 else []


def faults(figure):
    outlines = _outlines(figure)
    found = [
        f"{a.get_text()!r} overprints {b.get_text()!r}"
        for (a, first), (b, second) in combinations(outlines, 2)
        if first.intersects_path(second)
    ]
    for text, outline in outlines:
        if np.any((outline.vertices < -2) | (outline.vertices > figure.bbox.size + 2)):
            found.append(f"{text.get_text()!r} is cut off")
        if SPELLING.search(text.get_text()):
            found.append(f"{text.get_text()!r} has a setting's spelling")
    found += [f"no legend has {colour}" for colour in _unnamed_colours(figure)]
    return found + ["it is taller than a page"] * bool(figure.get_figheight() > PAGE)


def spoilt(report):
    """The faults of each of a report's figures that has any."""
    assert report.figures
    return {name: found for name, each in report.figures.items() if (found := faults(each))}
