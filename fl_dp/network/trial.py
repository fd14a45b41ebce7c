"""Certificates, keys and YAML files with which one person can try a study on real sites."""

import datetime
import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fl_dp.data.sources.table import Table
from fl_dp.errors import require
from fl_dp.exporting.folder import require_free
from fl_dp.network.files import SITE_NAME
from fl_dp.network.spending import start_ledger
from fl_dp.tracking.secret import private_file

_AUTHORITY = "fl_dp trial authority"
_VALID_DAYS = 365
_PEM = serialization.Encoding.PEM


def make_trial(
    out: Path, tables: Mapping[str, Path], address: str, limits: dict[str, Any], columns: list[str]
) -> None:
    """Write a folder for the coordinator in `out`, and one for each site in `out/sites`.

    `tables` maps each site's name to its file, and `columns` names the columns of files without a
    header. Every site gets the same `limits`, and offers all its columns. The authority's key is
    not kept, so nobody can add a site later.
    """
    require_free(out)
    host, _, port = address.rpartition(":")
    require(host and port.isdigit(), "--address", address, "give HOST:PORT.")
    epsilon, delta = limits["epsilon"], limits["delta"]
    require(0 < epsilon < float("inf"), "--epsilon", epsilon, "give a positive number.")
    require(0 < delta < 1, "--delta", delta, "give a number between 0 and 1.")
    offered_columns = {}
    for name, path in tables.items():
        advice = "a name has letters, digits, dots and dashes; give one as NAME=FILE."
        require(re.match(SITE_NAME, name), "site", name, advice)
        frame = Table(path=str(path), target=0, columns=tuple(columns) or None).read()
        offered_columns[name] = [str(column) for column in frame]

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
    endpoint = make_endpoint(out / "coordinator", "coordinator", as_server, _alternative_name(host))
    _write_yaml(out / "coordinator" / "coordinator.yaml", endpoint | {"sites": list(tables)})

    as_client = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    mask_keys = {name: x25519.X25519PrivateKey.generate() for name in tables}
    public_keys = {
        name: key.public_key().public_bytes_raw().hex() for name, key in mask_keys.items()
    }
    for name, path in tables.items():
        folder = out / "sites" / name
        endpoint = make_endpoint(folder, name, as_client)
        _write_key(folder / "mask_key.pem", mask_keys[name])
        start_ledger(folder / "ledger.db")
        table: dict[str, Any] = {"path": str(path.resolve())}
        if columns:
            table["columns"] = columns
        content = {
            "name": name,
            "table": table,
            "limits": limits | {"columns": offered_columns[name]},
            "ledger": "ledger.db",
            **endpoint,
            "mask_key": "mask_key.pem",
            "peers": {peer: key for peer, key in public_keys.items() if peer != name},
        }
        _write_yaml(folder / "site.yaml", content)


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


def _write_yaml(path: Path, content: Mapping[str, Any]) -> None:
    """Write a YAML file in which all text is quoted, except the names of its settings.

    Without quotes, a hexadecimal key such as 12e3 would be read back as a number.
    """

    class Quoting(yaml.SafeDumper):
        def choose_scalar_style(self) -> str:
            event: Any = self.event
            plain = self.simple_key_context and event.value[:1].isalpha()
            if event.tag.endswith(":str") and not plain:
                return '"'
            return super().choose_scalar_style()

    text = yaml.dump(
        content,
        Dumper=Quoting,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=None,
        width=100,
    )
    path.write_text(text, encoding="utf-8")
