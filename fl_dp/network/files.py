"""What a site's YAML file says about its table, its limits and its ledger."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from fl_dp.data.mapping import ColumnMap
from fl_dp.data.settings import Value
from fl_dp.errors import FlDpError
from fl_dp.network.endpoint import ExistingFile, RelativePath, Section, SiteEndpoint


class TableFile(Section):
    """Where a site's table is and how it is read. Most keys mean what they do under `dataset`."""

    path: ExistingFile
    columns: tuple[str, ...] | None = None
    encoding: str = "utf-8-sig"
    sheet: int | str | None = None
    missing: dict[str, tuple[Value, ...]] | tuple[Value, ...] | None = None
    decimal: Literal["point", "comma"] = "point"
    date_order: Literal["dmy", "mdy"] | None = None
    # One of these two says what ε protects.
    person: str | None = None
    unit: Literal["row"] | None = None
    map: dict[str, ColumnMap] = Field(default_factory=dict)  # by the study's name for the column

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments with which a `Table` source reads the file."""
        arguments = self.model_dump(include={"columns", "encoding", "sheet", "missing"})
        return arguments | {"path": str(self.path)}

    @property
    def decimal_mark(self) -> str:
        """The character before a number's decimals."""
        return {"point": ".", "comma": ","}[self.decimal]

    @property
    def as_approved(self) -> str:
        """A digest of the file and of how it is read. An approval holds while that is the same."""
        with self.path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256")
        digest.update(repr(self.model_dump(exclude={"path"})).encode())
        return digest.hexdigest()


class Limits(Section):
    """What a site allows: the most that it ever spends, and the columns and trust it accepts."""

    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    columns: tuple[str, ...] = ()  # under the study's names
    trust: tuple[Literal["local", "secure_sum"], ...] = ("local",)
    colluders: Annotated[int, Field(ge=1)] = 1  # how many a secure sum must withstand


class SiteFile(SiteEndpoint):
    """A site's whole file."""

    table: TableFile
    limits: Limits
    ledger: RelativePath

    _path: Path

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate the file, and remember where it lies."""
        file = super().read(path)
        file._path = path.resolve()
        return file

    def reread(self) -> Self:
        """The file as it is now, since its operator may edit it while the site is up."""
        return self.read(self._path)

    def require_unit(self) -> None:
        """Refuse a file that does not say what ε protects. No rule could guess that safely."""
        if bool(self.table.person) == bool(self.table.unit):
            raise FlDpError(
                f"{self._path} must say what ε protects, by one of two keys under `table`. Set "
                "`person: COLUMN` if a person can have several rows. Set `unit: row` if nobody "
                "has, since a person with k rows would then get kε."
            )
