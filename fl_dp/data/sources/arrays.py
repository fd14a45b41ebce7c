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

from fl_dp.data.columns import Inputs
from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.reading import cells
from fl_dp.data.sources.two_files import TwoFiles
from fl_dp.data.stages import Evidence, Prepared, Raw, Sides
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
        target = cells.fold(self.target)
        bounds = {name: ends for name, ends in self.bounds.items() if cells.fold(name) != target}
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
        """Return the arrays by name, as they were given from Python or saved in an .npz file."""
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
        inputs = arrays.pop(name)
        _require_rows_of_numbers(inputs, name)
        for setting, wanted in self._needed(list(arrays)):
            column = cells.find(wanted, list(arrays), setting, "array")
            if (shape := arrays[column].shape) not in ((len(inputs),), (len(inputs), 1)):
                raise FlDpError(
                    f"The array {column!r} has the shape {shape}. It needs one value for each of "
                    f"the {len(inputs):,} rows of {name!r}."
                )
        one_each = {n: a.ravel() for n, a in arrays.items() if a.size == len(inputs) and a.ndim}
        frame = pd.DataFrame({n: _as_column(array) for n, array in one_each.items()})
        frame.attrs["notes"] = [
            f"left out {other}: its shape is {array.shape}, and not one value for each row"
            for other, array in arrays.items()
            if other not in one_each
        ]
        digest = hashlib.sha256(np.ascontiguousarray(inputs).data)
        digest.update(repr((inputs.shape, inputs.dtype)).encode())
        return Raw(frame, inputs, digest.hexdigest())

    def _needed(self, names: list[str]) -> list[tuple[str, Any]]:
        """Return the arrays that must have a value for each row, each with the setting that names
        it."""
        needed = [("dataset.target", self.target)]
        needed += [("dataset.protected", name) for name in self.protected_among(names)]
        if _CLIENTS in map(cells.fold, names):
            needed.append(("partition.column", _CLIENTS))
        return needed

    def protected_among(self, columns: list[str]) -> tuple[Any, ...]:
        optional = self.protected == _GROUPS and self.privileged is None
        absent = optional and _GROUPS not in map(cells.fold, columns)
        return () if absent else super().protected_among(columns)

    def find_clients(self, named: object, frame: pd.DataFrame) -> str:
        return cells.find(named, list(frame), "partition.column", "array with a value a row named")

    def completed(self, table: Prepared) -> Raw:
        """In a release, a row with NaN or infinity loses its inputs and target, and so is blank."""
        inputs, target = table.raw.inputs, table.roles.target
        with np.errstate(over="ignore"):
            broken = ~np.isfinite(inputs.astype(np.float32)).reshape(len(inputs), -1).all(axis=1)
        if not broken.any():
            return table.raw
        table.doubt(
            f"dataset.inputs={self.inputs}: {broken.sum():,} row(s), such as row "
            f"{broken.argmax()}, hold NaN or infinity."
        )
        inputs = inputs.copy()
        inputs[broken] = 0
        frame = table.frame.copy()
        frame[target] = cells.cleared(frame[target], broken)
        return table.raw._replace(frame=frame, inputs=inputs)

    def find_inputs(self, table: Prepared, screened: dict[str, str], private: bool) -> Inputs:
        return Inputs([], {}, Declarations(self.by_column(table.frame, "bounds"), {}, {}))

    def find_encoding(
        self, table: Prepared, columns: list[str], sides: Sides, evidence: Evidence
    ) -> tuple[Encoding, dict[str, str]]:
        schema, roles = table.schema, table.roles
        advice = "it is for a table; an array of images takes encoder=pretrained."
        require(not (schema.text or schema.images), "dataset.text or dataset.images", "set", advice)
        block = Block(table.raw.inputs.shape[1:], self.centre, self.scale)
        used = {roles.target, roles.clients, *roles.protected}
        unused = [name for name in table.frame if name not in used and not self.published]
        reason = "name it in dataset.protected or partition.column to use it"
        return Encoding(block=block), dict.fromkeys(unused, reason)


def _require_rows_of_numbers(inputs: np.ndarray, name: str) -> None:
    advice = f"it holds {inputs.dtype.name}, and a model takes numbers."
    require(inputs.dtype.kind in "biuf", "dataset.inputs", name, advice)
    advice = f"its shape is {inputs.shape}; give (rows, ...), with at least one number in a row."
    require(inputs.ndim > 1 and inputs.size, "dataset.inputs", name, advice)


def _as_column(array: np.ndarray) -> np.ndarray:
    """Convert an array for pandas, which takes neither bytes as text nor the other byte order."""
    native = array.astype(array.dtype.newbyteorder("="))
    return np.char.decode(native, "utf-8", "replace") if native.dtype.kind == "S" else native
