"""A user's arrays: inputs of any shape, with labels and, if there are any, groups and clients."""

import hashlib
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.reading import cells
from fl_dp.data.sources.two_files import TwoFiles
from fl_dp.data.stages import Chosen, Encoded, Raw
from fl_dp.errors import FlDpError, require

_GROUPS, _CLIENTS = "groups", "clients"


@dataclass(frozen=True, kw_only=True)
class Arrays(TwoFiles):
    """Every array but the inputs that has one value for each row is a column of its table."""

    inputs: str = "inputs"
    frame: Any = None  # the arrays by name, if they are given from Python

    centre: ClassVar[float] = 0.0
    scale: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        advice = "it takes a dict of arrays; for a DataFrame, use dataset=table."
        require(self.frame is None or isinstance(self.frame, Mapping), "dataset", "arrays", advice)
        bounds = {
            k: own for k, own in self.bounds.items() if cells.fold(k) != cells.fold(self.target)
        }
        for name, value in {"features": self.features, "drop": self.drop, "bounds": bounds}.items():
            require(not value, f"dataset.{name}", value, "arrays are used whole, as they are.")

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str | None:
        names = list(frame) if isinstance(frame := settings.get("frame"), Mapping) else []
        with suppress(OSError, zipfile.BadZipFile):  # reading it will say what is wrong
            if not names and settings.get("path"):
                with zipfile.ZipFile(Path(str(settings["path"])).expanduser()) as archive:
                    names = [Path(name).stem for name in archive.namelist()]
        return _CLIENTS if _CLIENTS in map(cells.fold, names) else None

    def arrays(self) -> Mapping[str, np.ndarray]:
        if self.frame is not None:
            return self.frame
        require(self.path, "dataset.path", "null", "name a .npz file.")
        path = Path(str(self.path)).expanduser()
        require(path.exists(), "dataset.path", self.path, "there is no such file.")
        advice = "that is no .npz file; write one with np.savez(FILE, inputs=..., labels=...)."
        require(zipfile.is_zipfile(path), "dataset.path", self.path, advice)
        try:
            with np.load(path) as archive:
                return {name: np.asarray(array) for name, array in archive.items()}
        except (ValueError, OSError, zipfile.BadZipFile) as error:
            raise FlDpError(
                f"dataset.path={self.path} cannot be read: {error}. Its arrays must hold numbers "
                "or text, as `.astype(str)` gives, and not Python objects."
            ) from error

    def read_with_inputs(self) -> Raw:
        arrays = dict(self.arrays())
        name = cells.find(self.inputs, list(arrays), "dataset.inputs", "array")
        inputs = _checked(arrays.pop(name), name)
        for setting, wanted in self._needed(list(arrays)):
            found = cells.find(wanted, list(arrays), setting, "array")
            if (shape := arrays[found].shape) not in ((len(inputs),), (len(inputs), 1)):
                raise FlDpError(
                    f"The array {found!r} has the shape {shape}. It needs one value for each of "
                    f"the {len(inputs):,} rows of {name!r}."
                )
        one_each = {n: a.ravel() for n, a in arrays.items() if a.size == len(inputs) and a.ndim}
        frame = pd.DataFrame({n: _values(array) for n, array in one_each.items()})
        frame.attrs["notes"] = [
            f"left out {other}: its shape is {array.shape}, and not one value for each row"
            for other, array in arrays.items()
            if other not in one_each
        ]
        digest = hashlib.sha256(np.ascontiguousarray(inputs).data)
        digest.update(repr((inputs.shape, inputs.dtype)).encode())
        return Raw(frame, inputs, digest.hexdigest())

    def _needed(self, names: list[str]) -> list[tuple[str, Any]]:
        """The arrays that must fit the inputs, with the setting that asks for each."""
        protected = [("dataset.protected", name) for name in self.protected_among(names)]
        clients = [("partition.column", _CLIENTS)] * (_CLIENTS in map(cells.fold, names))
        return [("dataset.target", self.target), *protected, *clients]

    def protected_among(self, columns: list[str]) -> tuple[Any, ...]:
        optional = self.protected == _GROUPS and self.privileged is None
        absent = optional and _GROUPS not in map(cells.fold, columns)
        return () if absent else super().protected_among(columns)

    def find_clients(self, named: object, frame: pd.DataFrame) -> str:
        return cells.find(named, list(frame), "partition.column", "array with a value a row named")

    def inputs_among(
        self, frame: pd.DataFrame, *_: Any
    ) -> tuple[list[str], dict[str, str], Declarations]:
        return [], {}, Declarations(self.by_column(frame, "bounds"), {}, {})

    def encode_rows(self, rows: Chosen, schema: Schema) -> Encoded:
        advice = "it is for a table; an array of images takes encoder=pretrained."
        require(not (schema.text or schema.images), "dataset.text or dataset.images", "set", advice)
        inputs, places = rows.raw.inputs, rows.raw.frame.index.to_numpy()
        encoding = Encoding(block=Block(inputs.shape[1:], self.centre, self.scale))
        train, test = (encoding.of_array(inputs[places[some]]) for some in (rows.train, rows.test))
        used = {rows.roles.target, rows.roles.clients, *rows.roles.protected}
        reason = "name it in dataset.protected or partition.column to use it"
        unused = [name for name in rows.raw.frame if name not in used and not self.published]
        return Encoded(encoding, train, test, dict.fromkeys(unused, reason))


def _checked(inputs: np.ndarray, name: str) -> np.ndarray:
    advice = f"it holds {inputs.dtype.name}, and a model takes numbers."
    require(inputs.dtype.kind in "biuf", "dataset.inputs", name, advice)
    advice = f"its shape is {inputs.shape}; give (rows, ...), with at least one number in a row."
    require(inputs.ndim > 1 and inputs.size, "dataset.inputs", name, advice)
    with np.errstate(over="ignore"):
        finite = np.isfinite(inputs.astype(np.float32)).reshape(len(inputs), -1).all(axis=1)
    advice = f"{np.sum(~finite):,} row(s), such as row {finite.argmin()}, hold NaN or infinity."
    require(finite.all(), "dataset.inputs", name, advice)
    return inputs


def _values(array: np.ndarray) -> np.ndarray:
    """pandas takes neither bytes as text nor the other byte order."""
    native = array.astype(array.dtype.newbyteorder("="))
    return np.char.decode(native) if native.dtype.kind == "S" else native
