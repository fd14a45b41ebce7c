"""The YAML files of a site and of the coordinator. Paths in them are relative to the file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from fl_dp.config.parsing.plain_yaml import PlainLoader
from fl_dp.data.settings import Value
from fl_dp.errors import FlDpError

SITE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


def _relative_to_file(path: Path, info: ValidationInfo) -> Path:
    """Resolve a path from the folder of the YAML file, which is the validation's context."""
    return Path(str(info.context)) / path.expanduser()


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


_RelativePath = Annotated[Path, AfterValidator(_relative_to_file)]
_ExistingFile = Annotated[_RelativePath, AfterValidator(_existing)]
_SiteName = Annotated[str, Field(pattern=SITE_NAME)]


class _Section(BaseModel):
    """A mapping in one of the files. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Endpoint(_Section):
    """What the coordinator and a site both need to connect: an address, and files for TLS."""

    address: Annotated[str, Field(pattern=r"^[\w.:\[\]-]+:\d+$")]  # of the coordinator
    authority: _ExistingFile  # the certificate that vouches for both ends
    certificate: _ExistingFile
    key: _ExistingFile

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate a YAML file. Any fault raises an `FlDpError` that names the file."""
        try:
            with path.open("rb") as content:
                return cls.model_validate(yaml.load(content, PlainLoader), context=path.parent)
        except (OSError, yaml.YAMLError) as error:
            raise FlDpError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors()
            )
            raise FlDpError(f"{path}: {' '.join(faults)}") from error


class CoordinatorFile(Endpoint):
    """The coordinator's file, which names the sites that may connect."""

    sites: Annotated[list[_SiteName], Field(min_length=1)]


class TableFile(_Section):
    """Where a site's table is and how it is read. The keys mean what they do under `dataset`."""

    path: _ExistingFile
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


class Limits(_Section):
    """What a site allows: the most that it ever spends, and the columns and trust it accepts."""

    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    columns: Annotated[list[str], Field(min_length=1)]
    trust: list[Literal["local", "secure_sum"]] = ["local"]
    colluders: Annotated[int, Field(ge=1)] = 1  # how many a secure sum must withstand


class SiteFile(Endpoint):
    """A site's file: its name, table, limits and ledger, and the keys for a secure sum."""

    name: _SiteName
    table: TableFile
    limits: Limits
    ledger: _RelativePath
    mask_key: _ExistingFile | None = None
    peers: dict[_SiteName, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}  # public mask keys
