"""A column of free text or of images, as a block of inputs that a fixed encoder gives."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.encoding.encoders import encode, probe
from fl_dp.data.encoding.pretrained import library
from fl_dp.data.encoding.sparse import Features, RaggedRows
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, first_line

# How far a probe's vector, of length 1, may move by the rounding of another device or library.
_MOST_DRIFT = 0.02


@dataclass(frozen=True)
class Embedding:
    """An encoded column. Its inputs are (vector − centre) / scale, and zeros for an empty cell.

    Token ids stay as they are, with a centre of 0 and a scale of 1.
    """

    column: str  # empty where the rows are arrays
    encoder: dict[str, Any] = field(hash=False)  # as `encoders` describes it
    centre: tuple[float, ...]
    scale: float
    probe: tuple[float, ...] = ()  # what `encoders.probe` gave in training; version 1 has none

    @property
    def width(self) -> int:
        """The number of inputs that it gives."""
        return len(self.centre)

    @property
    def gives_ids(self) -> bool:
        """Whether its inputs are a text's token ids, and not a vector."""
        return self.encoder["kind"] == "tokens"

    @property
    def encoder_name(self) -> str:
        """The encoder's name and revision, as the user is shown them."""
        if "name" not in self.encoder:
            return "hashing of words"
        name = f"{self.encoder['name']} at {self.encoder['revision'][:12]}"
        return f"the tokenizer of {name}" if self.gives_ids else name

    def standardised(self, vectors: Features) -> Features:
        """Centre and scale the encoder's vectors. Those of empty cells stay zero."""
        centre, scale = np.array(self.centre, np.float32), np.float32(self.scale)
        if isinstance(vectors, RaggedRows):
            filled = (np.diff(vectors.terms.indptr) > 0).astype(np.float32)
            terms = (vectors.terms / scale).astype(np.float32)
            return RaggedRows(terms, filled[:, None], -centre[None] / scale)
        dense = np.asarray(vectors)
        return (dense - centre) / scale * dense.any(axis=1, keepdims=True)

    def inputs(self, items: Sequence[Any]) -> Features:
        """Encode texts, or images' paths or arrays, as (items, width)."""
        self.require_same_encoder()
        with explained(self.encoder, self.column):
            return self.standardised(encode(self.encoder, items))

    def require_same_encoder(self) -> None:
        """Refuse an encoder that no longer gives the vectors on which the model was trained."""
        if not self.probe:
            return
        with explained(self.encoder, self.column):
            if not is_same_probe(probe(self.encoder), np.array(self.probe)):
                raise FlDpError(
                    "the encoder has changed since the model was trained. Restore its files and "
                    "libraries, or train again with rerun=true"
                )


def is_same_probe(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two vectors of the probe came from one encoder."""
    return first.shape == second.shape and bool(np.linalg.norm(first - second) <= _MOST_DRIFT)


def probe_of(encoder: dict[str, Any]) -> np.ndarray:
    """Return the probe's vector, and refuse an encoder that gives another one each time."""
    if not is_same_probe(vector := probe(encoder), probe(encoder)):
        raise FlDpError("its vectors are random, and differ at each call. Name another encoder")
    return vector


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


@contextmanager
def explained(encoder: dict[str, Any], column: str) -> Iterator[None]:
    """Turn an error in encoding a column into one line for the user."""
    try:
        yield
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        name, by = column or "the inputs", encoder.get("name", "hashing")
        raise FlDpError(f"{name} cannot be encoded by {by}: {_reason(error)}.") from error


def _reason(error: Exception) -> str:
    if isinstance(error, FlDpError):
        return str(error)
    if isinstance(error, ImportError):  # its later lines say what to install
        return " ".join(str(error).split()).rstrip(".")
    if "trust_remote_code" in str(error):
        return "it needs code that comes with its checkpoint, which is never run"
    return first_line(error).rstrip(".")


def latest_revision(name: str) -> str:
    """Return a model's commit on the Hugging Face hub, so that a run names what it really used."""
    try:
        return Path(library("transformers.utils").cached_file(name, "config.json")).parent.name
    except (ImportError, OSError, ValueError) as error:
        raise FlDpError(
            f"encoder.name={name} is no folder, and cannot be had from the hub: {_reason(error)}."
        ) from error
