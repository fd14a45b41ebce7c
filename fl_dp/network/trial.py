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

_AUTHORITY, _DAYS = "fl_dp trial authority", 365
_PEM = serialization.Encoding.PEM


def make_trial(
    out: Path, tables: Mapping[str, Path], address: str, limits: dict[str, Any], columns: list[str]
) -> None:
    """`out` gets a folder for the coordinator, and one for each site in `sites`. The authority's
    key is not kept, so nobody can add a site later."""
    require_free(out)
    host, _, port = address.rpartition(":")
    require(host and port.isdigit(), "--address", address, "give HOST:PORT.")
    require(
        0 < limits["epsilon"] < float("inf"),
        "--epsilon",
        limits["epsilon"],
        "give a positive number.",
    )
    require(0 < limits["delta"] < 1, "--delta", limits["delta"], "give a number between 0 and 1.")
    offered = {}
    for name, path in tables.items():
        advice = "a name has letters, digits, dots and dashes; give one as NAME=FILE."
        require(re.match(SITE_NAME, name), "site", name, advice)
        offered[name] = list(
            map(str, Table(path=str(path), target=0, columns=tuple(columns) or None).read())
        )
    signer, masks = (
        ec.generate_private_key(ec.SECP256R1()),
        {n: x25519.X25519PrivateKey.generate() for n in tables},
    )
    authority = _certificate(_AUTHORITY, signer, signer, x509.BasicConstraints(True, 0))

    def folder_for(folder: Path, name: str, *extensions: x509.ExtensionType) -> dict[str, Any]:
        folder.mkdir(mode=0o700, parents=True)
        _write_key(folder / "key.pem", key := ec.generate_private_key(ec.SECP256R1()))
        (folder / "certificate.pem").write_bytes(_certificate(name, key, signer, *extensions))
        (folder / "authority.pem").write_bytes(authority)
        return {"address": address} | {k: f"{k}.pem" for k in ("authority", "certificate", "key")}

    serving = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    own = folder_for(out / "coordinator", "coordinator", serving, _alternative_name(host))
    _write_yaml(out / "coordinator" / "coordinator.yaml", own | {"sites": list(tables)})
    public = {name: key.public_key().public_bytes_raw().hex() for name, key in masks.items()}
    for name, path in tables.items():
        folder = out / "sites" / name
        own = folder_for(folder, name, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))
        _write_key(folder / "mask_key.pem", masks[name])
        start_ledger(folder / "ledger.db")
        table = {"path": str(path.resolve())} | ({"columns": columns} if columns else {})
        content = {"name": name, "table": table, "limits": limits | {"columns": offered[name]}}
        content |= {"ledger": "ledger.db", **own, "mask_key": "mask_key.pem"}
        _write_yaml(
            folder / "site.yaml",
            content | {"peers": {k: v for k, v in public.items() if k != name}},
        )


def _alternative_name(host: str) -> x509.SubjectAlternativeName:
    try:
        return x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host.strip("[]")))])
    except ValueError:
        return x509.SubjectAlternativeName([x509.DNSName(host)])


def _certificate(name: str, key: Any, signer: Any, *extensions: x509.ExtensionType) -> bytes:
    names = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, n)]) for n in (_AUTHORITY, name))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    issuer, subject = names
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + _DAYS * day)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _write_key(path: Path, key: Any) -> None:
    with private_file(path) as file:
        file.write(
            key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )


def _write_yaml(path: Path, content: Mapping[str, Any]) -> None:
    """Text is quoted throughout, since a key such as 12e3 would be read as a number."""

    class Quoting(yaml.SafeDumper):
        def choose_scalar_style(self) -> str:
            text: Any = self.event
            plain = self.simple_key_context and text.value[:1].isalpha()
            return '"' if text.tag.endswith(":str") and not plain else super().choose_scalar_style()

    text = yaml.dump(
        content,
        None,
        Quoting,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=None,
        width=100,
    )
    path.write_text(text, encoding="utf-8")
