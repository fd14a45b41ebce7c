"""A dataset of the Hugging Face hub, or a folder, as the `datasets` library reads it.

One with images gives arrays of pixels. Any other is a table, which may have columns of text.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.columns import Inputs
from fl_dp.data.encoding import pictures
from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.reading import cells
from fl_dp.data.source import Source
from fl_dp.data.stages import Evidence, Prepared, Raw, Sides
from fl_dp.errors import FlDpError, UnavailableError, first_line, require

_CENTRE, _SCALE = 127.5, 64.0  # of a pixel from 0 to 255; constants, so that they read no row
_HELD_OUT = "test", "validation"  # in order of preference
_UNREADABLE = "unreadable images"  # the key in a table's `attrs` of their faults, by row
_SAVED = "dataset_dict.json", "state.json"  # one of these is in a folder of `save_to_disk`


@dataclass(frozen=True, kw_only=True)
class HuggingFace(Source):
    """The dataset at `path`, which is a folder or else a name on the hub."""

    subset: str | None = None  # the configuration, for a dataset that has several
    revision: str | None = None
    train_split: str = "train"
    test_split: str | None = "auto"  # None holds out a share of the training split
    image: str | None = "auto"  # the column of images that are the inputs; None makes it a table
    image_shape: tuple[int, int, int] | None = None  # (channels, height, width)

    def __post_init__(self) -> None:
        super().__post_init__()
        if shape := self.image_shape:
            valid = shape[0] in (1, 3) and all(1 <= side <= 2048 for side in shape[1:])
            advice = "give 1 or 3 channels, then the height and the width, as in [3,32,32]."
            require(valid, "dataset.image_shape", list(shape), advice)
        advice = "that split is trained on; use null to hold out a share of it."
        require(self.test_split != self.train_split, "dataset.test_split", self.test_split, advice)

    def read(self) -> pd.DataFrame:
        return self.read_all().frame

    def read_all(self) -> Raw:
        # A folder's rows may be private, so no copy of them stays in the library's own cache.
        with TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            splits = self._splits(cache)
            chosen = self._chosen_splits(list(splits))
            parts = [splits[name] for name in chosen]
            advice = "that split has other columns or classes than the one that is trained on."
            alike = parts[-1].features == parts[0].features
            require(alike, "dataset.test_split", chosen[-1], advice)
            rows = _library().concatenate_datasets(parts)
            image_column = self._image_column(rows.features)
            frame = _table(rows, image_column)
            first_held_out = len(parts[0]) if len(parts) > 1 else None
            if first_held_out is not None:
                note = f"trains on the split {chosen[0]}, and holds out {chosen[1]}"
                frame.attrs["notes"].append(note)
                self.require_own_split()
            if image_column is None:
                return Raw(frame, first_held_out=first_held_out)
            pixels, unreadable, notes = _pixels(rows, image_column, self.image_shape)
        frame.attrs["notes"] += notes
        frame.attrs[_UNREADABLE] = unreadable
        digest = hashlib.sha256(pixels.data)
        digest.update(repr((pixels.shape, list(unreadable))).encode())
        return Raw(frame, pixels, digest.hexdigest(), first_held_out)

    def _splits(self, cache: str) -> Mapping[str, Any]:
        """Load the dataset's splits by name. `cache` takes the library's copy of a folder."""
        require(self.path, "dataset.path", "null", "name a dataset on the hub, or a folder.")
        datasets, folder = _library(), Path(str(self.path)).expanduser()
        advice = (
            "there is no such folder. In a study's file, write a name on the hub as "
            "hf://datasets/OWNER/NAME."
        )
        is_local = folder.exists() or folder.is_absolute() or str(self.path).startswith(".")
        require(folder.is_dir() or not is_local, "dataset.path", self.path, advice)
        try:
            if not is_local:
                splits = datasets.load_dataset(self.path, self.subset, revision=self.revision)
            elif any((folder / name).exists() for name in _SAVED):
                splits = datasets.load_from_disk(str(folder))
            else:
                splits = datasets.load_dataset(str(folder.resolve()), self.subset, cache_dir=cache)
        except Exception as error:  # the library's readers and its client each have their own
            fault = "cannot be read" if is_local else "is no folder, and cannot be had from the hub"
            cause = first_line(error.__cause__ or error)
            raise UnavailableError(f"dataset.path={self.path} {fault}: {cause}") from error
        return splits if isinstance(splits, Mapping) else {self.train_split: splits}

    def _chosen_splits(self, names: list[str]) -> list[str]:
        """Name the split that trains, and then any that is held out."""
        names = list(map(str, names))
        train = cells.find(self.train_split, names, "dataset.train_split", "split")
        if self.test_split == "auto":
            return [train, *[name for name in _HELD_OUT if name in names and name != train][:1]]
        if self.test_split is None:
            return [train]
        return [train, cells.find(self.test_split, names, "dataset.test_split", "split")]

    def _image_column(self, features: Mapping[str, Any]) -> str | None:
        names = [name for name, kind in features.items() if isinstance(kind, _library().Image)]
        if self.image is None or (self.image == "auto" and not names):
            advice = "no column of images is read."
            require(not self.image_shape, "dataset.image_shape", self.image_shape, advice)
            return None
        if self.image != "auto":
            return cells.find(self.image, names, "dataset.image", "column of images")
        advice = f"name one of its columns of images: {', '.join(names)}."
        require(len(names) == 1, "dataset.image", "auto", advice)
        return names[0]

    def completed(self, table: Prepared) -> Raw:
        """Check the split and the images. In a release, a row without an image loses its target."""
        raw, frame, target = table.raw, table.frame, table.roles.target
        if raw.first_held_out is not None:
            advice = "the dataset has its own test split; set dataset.test_split=null."
            require(not table.schema.folds, "dataset.folds", table.schema.folds, advice)
            if frame[target].iloc[raw.first_held_out :].isna().all():
                table.doubt(
                    "The split that is held out has no labels. Name another in "
                    "dataset.test_split, such as validation, or set that to null."
                )
        if raw.inputs is None:
            return raw
        advice = "in a release no image may decide the shape of the others; give it, as [3,32,32]."
        require(self.image_shape or not table.sealed, "dataset.image_shape", "null", advice)
        if not (unreadable := frame.attrs[_UNREADABLE]):
            return raw
        table.doubt(
            f"{len(unreadable):,} image(s) cannot be read: {next(iter(unreadable.values()))}."
        )
        labels = cells.cleared(frame[target], frame.index.isin(unreadable))
        return raw._replace(frame=frame.assign(**{target: labels}))

    def find_inputs(self, table: Prepared, screened: dict[str, str], private: bool) -> Inputs:
        if table.raw.inputs is None:
            return super().find_inputs(table, screened, private)
        schema, advice = table.schema, "the images are the only inputs, unless dataset.image=null."
        others = {"features": self.features, "text": schema.text, "images": schema.images}
        for name, value in others.items():
            require(not value, f"dataset.{name}", value, advice)
        return Inputs([], {}, Declarations(self.by_column(table.frame, "bounds"), {}, {}))

    def find_encoding(
        self, table: Prepared, columns: list[str], sides: Sides, evidence: Evidence
    ) -> tuple[Encoding, dict[str, str]]:
        if table.raw.inputs is None:
            return super().find_encoding(table, columns, sides, evidence)
        unused = [name for name in table.frame if name not in table.roles.columns]
        block = Block(table.raw.inputs.shape[1:], _CENTRE, _SCALE)
        return Encoding(block=block), dict.fromkeys(unused, "the images are the only inputs")


def _library() -> Any:
    """Import `datasets`, which takes a second, or say how to install it."""
    try:
        import datasets
    except ModuleNotFoundError as error:
        raise UnavailableError(
            "dataset=huggingface needs datasets, which comes with the extra fl-dp[huggingface]."
        ) from error
    return datasets


def _table(rows: Any, image_column: str | None) -> pd.DataFrame:
    """Make a table of the columns that have a plain value or a class in each cell."""
    datasets, columns, notes = _library(), {}, []
    for name, kind in rows.features.items():
        if isinstance(kind, datasets.ClassLabel):
            names = _distinct(kind.names)
            if names != kind.names:
                notes.append(f"{name}: classes whose names read alike also have their numbers")
            # The number -1 stands for no label, and maps to a missing value.
            columns[name] = _cells(rows, name).map(dict(enumerate(names))).astype("str")
        elif isinstance(kind, datasets.Value) and "binary" not in kind.dtype:
            columns[name] = _cells(rows, name)
        elif name != image_column:
            notes.append(f"left out {name}: its cells are no plain values ({type(kind).__name__})")
    frame = pd.DataFrame(columns, index=range(len(rows)))
    frame.attrs["notes"] = notes
    return frame


def _cells(rows: Any, column: str) -> pd.Series:
    # Without the option, one empty cell would turn a column of integers into floats.
    arrow = rows.select_columns(column).with_format("arrow")[:]
    return arrow.to_pandas(integer_object_nulls=True, ignore_metadata=True)[column]


def _distinct(names: list[str]) -> list[str]:
    """Add its number to each class's name that would read as another's, or as a missing value.

    Cells are compared without their case, and FEMNIST has the classes "A" and "a".
    """
    counts = Counter(map(cells.name, names))
    return [
        name if cells.name(name) and counts[cells.name(name)] == 1 else f"{name} ({number})"
        for number, name in enumerate(names)
    ]


def _pixels(
    rows: Any, column: str, shape: tuple[int, int, int] | None
) -> tuple[np.ndarray, dict[int, str], list[str]]:
    """Decode a column's images to one shape, which by default is that of the first.

    Return them as (rows, channels, height, width), with the fault of each row that stays black
    because its image cannot be read, and with notes for the user.
    """
    undecoded = rows.select_columns(column).cast_column(column, _library().Image(decode=False))
    images = (image for batch in undecoded.iter(1000) for image in batch[column])
    pixels = np.zeros((len(rows), *shape), np.uint8) if shape else None
    unreadable, converted = {}, 0
    for place, image in enumerate(images):
        try:
            file = image and (image["bytes"] or image["path"])
            picture = pictures.grey_or_colour(file or b"", f"that of row {place}")
        except pictures.UnreadableImageError as error:
            unreadable[place] = str(error)
            continue
        own_shape = len(picture.getbands()), picture.height, picture.width
        if pixels is None:
            pixels = np.zeros((len(rows), *own_shape), np.uint8)
        channels, height, width = pixels.shape[1:]
        if own_shape != (channels, height, width):
            picture = picture.convert("L" if channels == 1 else "RGB").resize((width, height))
            converted += 1
        pixels[place] = np.atleast_3d(picture).transpose(2, 0, 1)
    if pixels is None:
        raise FlDpError(f"The column {column} has no image that can be read.")
    if shape or not converted:
        return pixels, unreadable, []
    note = f"{converted:,} image(s) are converted to the first one's shape; see dataset.image_shape"
    return pixels, unreadable, [note]
