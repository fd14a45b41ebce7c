"""All the parties' keys and certificates at once, for a trial by one person."""

import datetime
import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fl_dp.errors import require
from fl_dp.tracking.secret import private_file

_AUTHORITY = "fl_dp trial authority"
_VALID_DAYS = 365
_PEM = serialization.Encoding.PEM


def make_keys(
    coordinator: Path, sites: Mapping[str, Path], address: str
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Create each party's folder with its keys, and return the settings that name them.

    They are the coordinator's, and each site's by its name.
    """
    host, _, port = address.rpartition(":")
    require(host and port.isdigit(), "--address", address, "give HOST:PORT.")
    signer = ec.generate_private_key(ec.SECP256R1())
    authority = _certificate(
        _AUTHORITY, signer, signer, x509.BasicConstraints(ca=True, path_length=0)
    )

    def make_endpoint(folder: Path, name: str, *extensions: x509.ExtensionType) -> dict[str, Any]:
        """Create a folder with a key and certificates, and return the settings that name them."""
        folder.mkdir(mode=0o700, parents=True)
        key = ec.generate_private_key(ec.SECP256R1())
        _write_key(folder / "key.pem", key)
        (folder / "certificate.pem").write_bytes(_certificate(name, key, signer, *extensions))
        (folder / "authority.pem").write_bytes(authority)
        return {
            "address": address,
            "authority": "authority.pem",
            "certificate": "certificate.pem",
            "key": "key.pem",
        }

    as_server = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    of_coordinator = make_endpoint(coordinator, "coordinator", as_server, _alternative_name(host))
    as_client = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    mask_keys = {name: x25519.X25519PrivateKey.generate() for name in sites}
    public = {name: key.public_key().public_bytes_raw().hex() for name, key in mask_keys.items()}
    of_sites = {}
    for name, folder in sites.items():
        of_sites[name] = make_endpoint(folder, name, as_client) | {
            "mask_key": "mask_key.pem",
            "peers": {peer: key for peer, key in public.items() if peer != name},
        }
        _write_key(folder / "mask_key.pem", mask_keys[name])
    return of_coordinator | {"sites": list(sites)}, of_sites


def _alternative_name(host: str) -> x509.SubjectAlternativeName:
    """Make the extension that ties the coordinator's certificate to its address or host name."""
    try:
        return x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host.strip("[]")))])
    except ValueError:
        return x509.SubjectAlternativeName([x509.DNSName(host)])


def _certificate(name: str, key: Any, signer: Any, *extensions: x509.ExtensionType) -> bytes:
    """Issue a certificate for `name` and its `key`, signed by the authority, as PEM."""
    issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _AUTHORITY)])
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + _VALID_DAYS * day)
    )
    for extension in extensions:
        critical = isinstance(extension, x509.BasicConstraints)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _write_key(path: Path, key: Any) -> None:
    """Write a private key, unencrypted, to a file that only its owner can read."""
    with private_file(path) as file:
        file.write(
            key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
