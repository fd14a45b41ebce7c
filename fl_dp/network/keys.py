"""Makes a party's keys and its request, an authority, and the certificates that it signs.

A private key is written once, into its owner's folder, and is never replaced. All that passes
between the parties is public, and is checked by a fingerprint that they compare by another channel.

The authority decides who may connect, and nothing more. A secure sum rests on the mask keys, which
it neither sees nor signs: the sites compare `sites_fingerprint` among themselves.
"""

import hashlib
import ipaddress
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import (
    CertificatePublicKeyTypes,
    PrivateKeyTypes,
)
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fl_dp.errors import FlDpError, require
from fl_dp.network.certificates import (
    common_name,
    content_of,
    date_fault,
    host_names,
    read_certificates,
    read_key,
)
from fl_dp.network.endpoint import SITE_NAME, checked_host

# The files in a party's folder. The authority's own has the last two.
KEY, MASK_KEY, REQUEST, CERTIFICATE = "key.pem", "mask_key.pem", "request.pem", "certificate.pem"
AUTHORITY, AUTHORITY_KEY = "authority.pem", "authority_key.pem"

CERTIFICATE_DAYS, AUTHORITY_DAYS = 365, 3650
_CLOCK_SLACK = timedelta(days=1)  # a certificate starts this early, for machines that are behind

SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@dataclass(frozen=True)
class Party:
    """Whom a certificate is for: a site by its name, or the coordinator by its hosts."""

    name: str
    hosts: frozenset[str] = frozenset()  # only the coordinator has any

    @classmethod
    def site(cls, name: str) -> Self:
        """Return the site of this name, which must be one that a site can have."""
        advice = "a name has up to 64 letters, digits, dots and dashes."
        require(re.fullmatch(SITE_NAME, name), "--site", name, advice)
        return cls(name)

    @classmethod
    def coordinator(cls, hosts: Sequence[str]) -> Self:
        """Return the coordinator that goes by these host names or IP addresses."""
        checked = set()
        for host in hosts:
            try:
                checked.add(checked_host(host))
            except ValueError as error:
                raise FlDpError(f"--coordinator={host}: {error}.") from None
        return cls("coordinator", frozenset(checked))

    @classmethod
    def named_in(cls, signed: x509.Certificate | x509.CertificateSigningRequest) -> Self:
        """Return the party that a certificate or a request names."""
        hosts = frozenset(host.lower() for host in host_names(signed))
        return cls("coordinator" if hosts else common_name(signed.subject), hosts)

    def __str__(self) -> str:
        if self.hosts:
            return f"the coordinator at {', '.join(sorted(self.hosts))}"
        return f"the site {self.name}"

    def extensions(self) -> list[x509.ExtensionType]:
        """Return the extensions that let the coordinator only listen, and a site only call."""
        if not self.hosts:
            return [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])]
        return [
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName(map(_alternative_name, sorted(self.hosts))),
        ]


def make_request(folder: Path, party: Party) -> x509.CertificateSigningRequest:
    """Write a request for a certificate into a party's folder, with any keys that it lacks.

    The keys that are there are kept, so the same call asks for a renewal.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write_key_unless_there(folder / KEY, _new_signing_key)
    if not party.hosts:
        _write_key_unless_there(folder / MASK_KEY, X25519PrivateKey.generate)
    builder = x509.CertificateSigningRequestBuilder(_subject(party.name))
    for extension in party.extensions():
        builder = builder.add_extension(extension, critical=False)
    request = builder.sign(_read_signing_key(folder / KEY), SHA256())
    if (folder / REQUEST).exists():
        read_request(folder / REQUEST)  # nothing but a request is ever replaced
    (folder / REQUEST).write_bytes(request.public_bytes(Encoding.PEM))
    return request


def read_request(path: Path) -> x509.CertificateSigningRequest:
    """Read a request, and check that the holder of its key has signed it."""
    pem = content_of(path)
    try:
        request = x509.load_pem_x509_csr(pem)
    except ValueError:
        raise FlDpError(f"{path} is not a request for a certificate, in PEM.") from None
    if not request.is_signature_valid:
        raise FlDpError(f"{path} has been changed since it was made. Ask for it again.")
    return request


@dataclass(frozen=True)
class Authority:
    """A key that signs the parties' certificates, with its own certificate."""

    key: SigningKey
    certificate: x509.Certificate

    @classmethod
    def new(cls, name: str, days: int = AUTHORITY_DAYS) -> Self:
        """Make an authority that can sign for parties, but not for further authorities."""
        require(0 < len(name.encode()) <= 64, "--name", name, "give up to 64 letters.")
        key = _new_signing_key()
        builder = (
            _begin_certificate(_subject(name), _subject(name), key.public_key(), _end_after(days))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
        )
        return cls(key, builder.sign(key, SHA256()))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the authority that `write` has put in a folder."""
        key, path = _read_signing_key(folder / AUTHORITY_KEY), folder / AUTHORITY
        certificate = read_certificates(content_of(path), path)[0]
        if certificate.public_key() != key.public_key():
            raise FlDpError(f"{path} is not the certificate of {folder / AUTHORITY_KEY}.")
        if fault := date_fault(certificate):
            raise FlDpError(f"{path} {fault}. Check the clock, or make a new authority.")
        return cls(key, certificate)

    def write(self, folder: Path) -> None:
        """Write the key and the certificate into a folder that has neither."""
        for path in (folder / AUTHORITY_KEY, folder / AUTHORITY):
            if path.exists():
                raise FlDpError(f"{path} exists already. Give a new folder for a new authority.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_key(folder / AUTHORITY_KEY, self.key)
        write_certificate(folder / AUTHORITY, self.certificate)

    def sign(
        self, request: x509.CertificateSigningRequest, party: Party, days: int = CERTIFICATE_DAYS
    ) -> x509.Certificate:
        """Issue a certificate for a request, which must be for the party that the signer means.

        Only the key is taken from the request. The certificate does not outlast the authority.
        """
        if (asking := Party.named_in(request)) != party:
            raise FlDpError(f"The request is for {asking}, and not for {party}.")
        end = min(_end_after(days), self.certificate.not_valid_after_utc)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = (
            _begin_certificate(
                self.certificate.subject, _subject(party.name), request.public_key(), end
            )
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
        )
        for extension in (issuer, *party.extensions()):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self.key, SHA256())


def write_certificate(path: Path, certificate: x509.Certificate) -> None:
    """Write a certificate to a new file, so that a wrong path can destroy nothing."""
    with path.open("xb") as file:
        file.write(certificate.public_bytes(Encoding.PEM))


def public_mask_key(path: Path) -> str:
    """Return the public half of a site's mask key in hexadecimal, as `peers` lists it."""
    key = read_key(content_of(path), path)
    if not isinstance(key, X25519PrivateKey):
        raise FlDpError(f"{path} is not a mask key, which is of the kind X25519.")
    return key.public_key().public_bytes_raw().hex()


def key_fingerprint(signed: x509.Certificate | x509.CertificateSigningRequest) -> str:
    """Return the SHA-256 of the public key in a certificate or a request, which renewal keeps."""
    key = signed.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return _fingerprint(key)


def sites_fingerprint(mask_keys: Mapping[str, str]) -> str:
    """Return the SHA-256 of all the sites' names and public mask keys.

    Each site takes its own entry from its private key. So if all of them get the same fingerprint,
    every site has the true key of every other, whoever carried those keys between them.
    """
    return _fingerprint(json.dumps(["fl_dp sites", mask_keys], sort_keys=True).encode())


def is_same_fingerprint(typed: str, fingerprint: str) -> bool:
    """Whether two whole fingerprints are equal, whatever their case, spaces, colons and dashes."""
    return re.sub(r"[\s:-]", "", typed).lower() == fingerprint.replace("-", "")


def _fingerprint(content: bytes) -> str:
    """Hash with all of SHA-256, and group the digits so that they can be read aloud."""
    return hashlib.sha256(content).digest().hex("-", 4)


def _new_signing_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _read_signing_key(path: Path) -> SigningKey:
    key = read_key(content_of(path), path)
    if not isinstance(key, SigningKey):
        raise FlDpError(f"{path} is not a key for TLS, which is of the kind ECDSA or RSA.")
    return key


def _write_key_unless_there(path: Path, generate: Callable[[], PrivateKeyTypes]) -> None:
    if not path.exists():
        _write_key(path, generate())


def _write_key(path: Path, key: PrivateKeyTypes) -> None:
    """Write a private key, unencrypted, to a new file that only its owner can read."""
    with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.flush()
        os.fsync(file.fileno())


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _end_after(days: int) -> datetime:
    require(1 <= days <= 36_500, "--days", days, "give a number from 1 to 36500.")
    return datetime.now(UTC) + timedelta(days)


def _begin_certificate(
    issuer: x509.Name, subject: x509.Name, key: CertificatePublicKeyTypes, end: datetime
) -> x509.CertificateBuilder:
    """Fill in what the certificates of authorities and of parties have in common."""
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _CLOCK_SLACK)
        .not_valid_after(end)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _key_usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )
