"""What a party's YAML file says about the network and its keys. Paths are relative to the file."""

from pathlib import Path
from typing import Annotated, Self

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from fl_dp.config.parsing.plain_yaml import PlainLoader
from fl_dp.errors import FlDpError

SITE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


def _relative_to_file(path: Path, info: ValidationInfo) -> Path:
    """Resolve a path from the folder of the YAML file, which is the validation's context."""
    return Path(str(info.context)) / path.expanduser()


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


RelativePath = Annotated[Path, AfterValidator(_relative_to_file)]
ExistingFile = Annotated[RelativePath, AfterValidator(_existing)]
SiteName = Annotated[str, Field(pattern=SITE_NAME)]


class Section(BaseModel):
    """A mapping in one of the files. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Endpoint(Section):
    """What the coordinator and a site both need to connect: an address, and files for TLS."""

    address: Annotated[str, Field(pattern=r"^[\w.:\[\]-]+:\d+$")]  # of the coordinator
    authority: ExistingFile  # the certificate that vouches for both ends
    certificate: ExistingFile
    key: ExistingFile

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

    sites: Annotated[list[SiteName], Field(min_length=1)]


class SiteEndpoint(Endpoint):
    """A site's name, and its keys for a secure sum."""

    name: SiteName
    mask_key: ExistingFile | None = None
    peers: dict[SiteName, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}  # public mask keys
