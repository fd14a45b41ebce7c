"""A user's images, in a folder for each class."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fl_dp.data.source import Source
from fl_dp.data.stages import Prepared, Raw
from fl_dp.errors import require

_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".jp2", ".png", ".apng"}
_SUFFIXES |= {".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"}
# The names of the folders of a split, which may stand beside another word, as in `seg_train`.
_SIDES = {
    "training": "train(ing)?",
    "validation": "val|valid|validation|dev",
    "test": "test(ing)?",
}
_ADVICE = "name a folder that has a folder of images for each class."


@dataclass(frozen=True, kw_only=True)
class Images(Source):
    """A table with the columns `class` and `image`. Hidden files and folders are passed over.

    Where the classes' folders lie within folders such as `train` and `test`, those give the split.
    """

    def read(self) -> pd.DataFrame:
        return self.read_all().frame

    def read_all(self) -> Raw:
        folder = Path(str(self.path)).expanduser()
        require(self.path and folder.is_dir(), "dataset.path", self.path, _ADVICE)
        files = [file.relative_to(folder) for file in sorted(folder.glob("*/**/*"))]
        files = [f for f in files if not any(p.startswith((".", "__MACOSX")) for p in f.parts)]
        images = [file for file in files if file.suffix.lower() in _SUFFIXES]
        others = [f for f in files if f.suffix.lower() not in _SUFFIXES and (folder / f).is_file()]
        notes = [_about_others(others)] if others else []

        sides = {top: _side_named(top) for top in dict.fromkeys(file.parts[0] for file in images)}
        if _is_split(images, sides):
            return self._with_own_split(images, sides, notes)
        return Raw(self._table(images, 0, notes))

    def _with_own_split(
        self, images: list[Path], sides: dict[str, str | None], notes: list[str]
    ) -> Raw:
        """Hold out the test folder, or else the validation folder, and train on the other sides."""
        by_side: dict[str | None, list[Path]] = {side: [] for side in (*_SIDES, None)}
        for file in images:
            by_side[sides[file.parts[0]] if len(file.parts) > 2 else None].append(file)
        if stray := by_side[None]:
            notes.append(
                f"passed over {len(stray):,} image(s), such as {stray[0].as_posix()}, that are in "
                "no class's folder of the split"
            )
        training, held_out = by_side["training"] + by_side["validation"], by_side["test"]
        if not held_out:
            training, held_out = by_side["training"], by_side["validation"]
        if not held_out:
            return Raw(self._table(training, 1, notes))
        self.require_own_split()
        test = _listing(held_out, 1)
        test.attrs["notes"] = [
            f"trains on {_folders(training)}, and holds out {_folders(held_out)}"
        ]
        return Raw(self._table(training, 1, notes)).before(Raw(test))

    def _table(self, images: list[Path], depth: int, notes: list[str]) -> pd.DataFrame:
        """List the images that train, which need several classes, with the notes for the user."""
        classes = {file.parts[depth] for file in images}
        advice = f"{_ADVICE} fl_dp {notes[0]}." if notes else _ADVICE
        require(len(classes) > 1, "dataset.path", self.path, advice)
        frame = _listing(images, depth)
        frame.attrs["notes"] = notes
        return frame

    def completed(self, table: Prepared) -> Raw:
        folds, advice = table.schema.folds, "the folder has its own split; name its training part."
        require(not folds or table.raw.first_held_out is None, "dataset.folds", folds, advice)
        return table.raw


def _listing(images: list[Path], depth: int) -> pd.DataFrame:
    """List images, each with the name of its folder at this depth as its class."""
    return pd.DataFrame([{"class": file.parts[depth], "image": file.as_posix()} for file in images])


def _side_named(folder: str) -> str | None:
    """Return the side of a split that a folder's name stands for, if any."""
    words = re.findall("[a-z]+", folder.lower())
    for side, pattern in _SIDES.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return side
    return None


def _is_split(images: list[Path], sides: dict[str, str | None]) -> bool:
    """Whether the top folders are the sides of a split, though a class may be called `train`."""
    named = set(sides.values())
    if "training" not in named:
        return False
    if None not in named:
        return True
    has_classes = any(len(f.parts) > 2 for f in images if sides[f.parts[0]] == "training")
    return has_classes and bool(named & {"validation", "test"})


def _folders(images: list[Path]) -> str:
    return " and ".join(dict.fromkeys(f"{file.parts[0]}/" for file in images))


def _about_others(files: list[Path]) -> str:
    counts = Counter(file.suffix.lower() or "without an ending" for file in files)
    listed = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(5))
    return f"passed over files that are of no known format of images: {listed}"
