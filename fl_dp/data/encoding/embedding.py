"""A column of free text or of images, as a block of inputs that a fixed encoder gives."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.encoding.encoders import encode, library
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, first_line


@dataclass(frozen=True)
class Embedding:
    """An encoded column. Its inputs are (vector − centre) / scale, and zeros for an empty cell."""

    column: str  # empty where the rows are arrays
    encoder: dict[str, Any] = field(hash=False)  # as `encoders` describes it
    centre: tuple[float, ...]
    scale: float

    @property
    def width(self) -> int:
        """The number of inputs that it gives."""
        return len(self.centre)

    @property
    def encoder_name(self) -> str:
        """The encoder's name and revision, as the user is shown them."""
        if "name" not in self.encoder:
            return "hashing of words"
        return f"{self.encoder['name']} at {self.encoder['revision'][:12]}"

    def standardised(self, vectors: np.ndarray) -> np.ndarray:
        """Centre and scale the encoder's vectors. Those of empty cells stay zero."""
        inputs = (vectors - np.array(self.centre, np.float32)) / np.float32(self.scale)
        return inputs * vectors.any(axis=1, keepdims=True)

    def inputs(self, items: Sequence[Any]) -> np.ndarray:
        """Encode texts, or images' paths or arrays, as (items, width)."""
        return self.standardised(vectors_of(self.encoder, items, self.column or "the inputs"))


def items_in(column: pd.Series, encoder: dict[str, Any], folder: Path = Path()) -> list[str]:
    """Return each cell's text, or the path of its image, which may be relative to `folder`."""
    texts = [text if cells.name(text) else "" for text in cells.each(column, cells.text)]
    if encoder["kind"] != "image":
        return texts
    paths = [text and _image_path(text, folder) for text in texts]
    if absent := [path for path in paths if path and not os.path.isfile(path)]:  # noqa: PTH113
        raise FlDpError(
            f"{column.name}: {len(absent):,} image(s) are missing, such as {absent[0]}."
        )
    return paths


def image_folder(path: str | None) -> Path:
    """Return the folder to which a table's images are relative, given its `dataset.path`."""
    place = Path(path or ".").expanduser()
    return place if place.is_dir() else place.parent


def lacks_image(cell: object, folder: Path) -> bool:
    """Whether a cell names an image that is not there."""
    path = _image_path(cells.text(cell), folder)
    return bool(cells.name(cell)) and not os.path.isfile(path)  # noqa: PTH113


def _image_path(text: str, folder: Path) -> str:
    # Unlike those of `Path`, the functions of `os.path` raise no error, whatever a cell holds.
    return str(folder / os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111


def vectors_of(encoder: dict[str, Any], items: Sequence[Any], name: str) -> np.ndarray:
    """Encode the items of the column `name`, and turn a library's error into one for the user."""
    try:
        return encode(encoder, items)
    except (ImportError, OSError, ValueError) as error:
        by = encoder.get("name", "hashing")
        raise FlDpError(f"{name} cannot be encoded by {by}: {first_line(error)}") from error


def latest_revision(name: str) -> str:
    """Return a model's commit on the Hugging Face hub, so that a run names what it really used."""
    try:
        return Path(library("transformers.utils").cached_file(name, "config.json")).parent.name
    except (ImportError, OSError, ValueError) as error:
        raise FlDpError(
            f"encoder.name={name} is no folder, and cannot be had from the hub: {first_line(error)}"
        ) from error
