"""What a site's YAML file says about its table, its limits and its ledger."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fl_dp.data.settings import Value
from fl_dp.network.endpoint import ExistingFile, RelativePath, Section, SiteEndpoint


class TableFile(Section):
    """Where a site's table is and how it is read. The keys mean what they do under `dataset`."""

    path: ExistingFile
    columns: tuple[str, ...] | None = None
    encoding: str = "utf-8-sig"
    sheet: int | str | None = None
    missing: dict[str, tuple[Value, ...]] | tuple[Value, ...] | None = None
    decimal: Literal["point", "comma"] = "point"
    date_order: Literal["dmy", "mdy"] | None = None
    person: str | None = None
    unit: Literal["auto", "row"] = "auto"

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments with which a `Table` source reads the file."""
        arguments = self.model_dump(include={"columns", "encoding", "sheet", "missing"})
        return arguments | {"path": str(self.path)}


class Limits(Section):
    """What a site allows: the most that it ever spends, and the columns and trust it accepts."""

    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    columns: Annotated[list[str], Field(min_length=1)]
    trust: list[Literal["local", "secure_sum"]] = ["local"]
    colluders: Annotated[int, Field(ge=1)] = 1  # how many a secure sum must withstand


class SiteFile(SiteEndpoint):
    """A site's whole file."""

    table: TableFile
    limits: Limits
    ledger: RelativePath
