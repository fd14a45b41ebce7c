"""The YAML files of a site and of the coordinator. Paths in them are relative to the file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from fl_dp.config.parsing.plain_yaml import PlainLoader
from fl_dp.data.settings import Value
from fl_dp.errors import FlDpError

SITE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


def _beside(path: Path, info: ValidationInfo) -> Path:
    return Path(str(info.context)) / path.expanduser()


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


_Place = Annotated[Path, AfterValidator(_beside)]
_File = Annotated[_Place, AfterValidator(_existing)]
_Site = Annotated[str, Field(pattern=SITE_NAME)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Endpoint(_Section):
    address: Annotated[str, Field(pattern=r"^[\w.:\[\]-]+:\d+$")]  # of the coordinator
    authority: _File  # the certificate that vouches for both ends
    certificate: _File
    key: _File

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as content:
                return cls.model_validate(yaml.load(content, PlainLoader), context=path.parent)
        except (OSError, yaml.YAMLError) as error:
            raise FlDpError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
        except ValidationError as error:
            told = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
            raise FlDpError(f"{path}: {' '.join(told)}") from error


class CoordinatorFile(Endpoint):
    sites: Annotated[list[_Site], Field(min_length=1)]


class TableFile(_Section):
    """As the `dataset` settings of the same names."""

    path: _File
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
        given = self.model_dump(include={"columns", "encoding", "sheet", "missing"})
        return given | {"path": str(self.path)}


class Limits(_Section):
    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    columns: Annotated[list[str], Field(min_length=1)]
    trust: list[Literal["local", "secure_sum"]] = ["local"]
    colluders: Annotated[int, Field(ge=1)] = 1  # that a secure sum must withstand


class SiteFile(Endpoint):
    name: _Site
    table: TableFile
    limits: Limits
    ledger: _Place
    mask_key: _File | None = None
    peers: dict[_Site, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}  # public mask keys
