"""A column of free text or of images, as a block of inputs that a fixed encoder gives."""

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
    """Its inputs are (vector − centre) / scale, and zeros for an empty cell."""

    column: str  # empty where the rows are arrays
    encoder: dict[str, Any] = field(hash=False)  # as `encoders` describes it
    centre: tuple[float, ...]
    scale: float

    @property
    def width(self) -> int:
        return len(self.centre)

    @property
    def encoder_name(self) -> str:
        own = self.encoder
        return f"{own['name']} at {own['revision'][:12]}" if "name" in own else "hashing of words"

    def standardised(self, vectors: np.ndarray) -> np.ndarray:
        inputs = (vectors - np.array(self.centre, np.float32)) / np.float32(self.scale)
        return inputs * vectors.any(axis=1, keepdims=True)

    def inputs(self, items: Sequence[Any]) -> np.ndarray:
        return self.standardised(vectors_of(self.encoder, items, self.column or "the inputs"))


def items_in(column: pd.Series, encoder: dict[str, Any], folder: Path = Path()) -> list[str]:
    """Each cell's text, or the path of its image, which may be relative to `folder`."""
    texts = [text if cells.name(text) else "" for text in cells.each(column, cells.text)]
    if encoder["kind"] != "image":
        return texts
    paths = [text and str(folder / Path(text.replace("\\", "/")).expanduser()) for text in texts]
    if absent := [path for path in paths if path and not Path(path).is_file()]:
        raise FlDpError(
            f"{column.name}: {len(absent):,} image(s) are missing, such as {absent[0]}."
        )
    return paths


def vectors_of(encoder: dict[str, Any], items: Sequence[Any], name: str) -> np.ndarray:
    try:
        return encode(encoder, items)
    except (ImportError, OSError, ValueError) as error:
        by = encoder.get("name", "hashing")
        raise FlDpError(f"{name} cannot be encoded by {by}: {first_line(error)}") from error


def latest_revision(name: str) -> str:
    """The commit of a model on the Hugging Face hub, so that a run names what it really used."""
    try:
        return Path(library("transformers.utils").cached_file(name, "config.json")).parent.name
    except (ImportError, OSError, ValueError) as error:
        raise FlDpError(
            f"encoder.name={name} is no folder, and cannot be had from the hub: {first_line(error)}"
        ) from error
