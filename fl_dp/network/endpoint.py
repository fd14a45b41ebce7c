"""What a party's YAML file says about the network and its keys. Paths are relative to the file."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import unquote

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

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


def checked_host(host: str) -> str:
    """Return a host's name or IP address in its usual form, or raise a `ValueError`."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", host, re.ASCII):
        raise ValueError("give a host's name or IP address, without a port")
    return host.lower()


def host_and_port(address: str) -> tuple[str, int]:
    """Split HOST:PORT, in which an IPv6 address has brackets, or raise a `ValueError`."""
    parts = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", address)
    if parts and 0 < int(parts[3]) < 2**16:
        with suppress(ValueError):
            return checked_host(parts[1] or parts[2]), int(parts[3])
    raise ValueError("give HOST:PORT, with a port from 1 to 65535")


def _checked_address(address: str) -> str:
    host_and_port(address)
    return address


def _checked_proxy(url: str) -> str:
    parts = re.fullmatch(r"http://(?:([^@/?#\[\]\s]+)@)?([^@/]+)/?", url)
    if not parts:
        raise ValueError("give http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")
    if "@" in unquote(parts[1] or ""):
        raise ValueError("gRPC cannot send a user or a password that has an @")
    host_and_port(parts[2])
    return url


Address = Annotated[str, AfterValidator(_checked_address)]
RelativePath = Annotated[Path, AfterValidator(_relative_to_file)]
ExistingFile = Annotated[RelativePath, AfterValidator(_existing)]
SiteName = Annotated[str, Field(pattern=SITE_NAME)]


class Section(BaseModel):
    """A mapping in one of the files. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Endpoint(Section):
    """What the coordinator and a site both need to connect: an address, and files for TLS."""

    address: Address  # of the coordinator, as the sites dial it
    authority: ExistingFile  # the certificates that may vouch for the other end
    certificate: ExistingFile  # its own, and then those of any intermediate authorities
    key: ExistingFile
    # The seconds for which the other end may leave a ping unanswered, before it counts as gone.
    timeout: Annotated[float, Field(ge=1, le=86_400)] = 120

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
    listen: Address | None = None

    @property
    def listen_address(self) -> str:
        """The address on this machine to listen on, by default the one that the sites dial."""
        return self.listen or self.address


class SiteEndpoint(Endpoint):
    """A site's name, its way to the coordinator, and its keys for a secure sum."""

    name: SiteName
    server_name: Annotated[str, AfterValidator(checked_host)] | None = None
    proxy: Annotated[str, AfterValidator(_checked_proxy)] | None = Field(None, repr=False)
    mask_key: ExistingFile | None = None
    peers: dict[SiteName, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}  # public mask keys

    @field_validator("peers")
    @classmethod
    def _other_sites(cls, peers: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        """Leave out the site itself, so that all the sites can be given the same list."""
        if len(set(peers.values())) < len(peers):
            raise ValueError("two sites have the same key, so their masks could cancel")
        return {name: key for name, key in peers.items() if name != info.data.get("name")}

    @property
    def expected_name(self) -> str:
        """The name that the coordinator's certificate must have, by default the host dialled."""
        return self.server_name or host_and_port(self.address)[0]
