"""Reads a party's key and certificates, and says in plain words what is wrong with them."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import NameOID

from fl_dp.errors import FlDpError
from fl_dp.network.endpoint import Endpoint, SiteEndpoint

_NOTICE = timedelta(days=30)  # how long before a certificate expires its owner is warned


def content_of(path: Path) -> bytes:
    """Read a file. Any fault raises an `FlDpError` that names it."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise FlDpError(f"{path} cannot be read: {error.strerror}.") from error


def read_key(pem: bytes, source: Path) -> PrivateKeyTypes:
    """Parse a private key. `source` is the file that an error names."""
    try:
        return load_pem_private_key(pem, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise FlDpError(f"{source} is not a private key in PEM without a password.") from None


def read_certificates(pem: bytes, source: Path | str) -> list[x509.Certificate]:
    """Parse one or more certificates. `source` is what an error names."""
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError:
        raise FlDpError(f"{source} is not a certificate in PEM.") from None


def common_name(subject: x509.Name) -> str:
    """Return the common name of a certificate's subject, by which a site is known."""
    names = subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if names else ""


def host_names(signed: x509.Certificate | x509.CertificateSigningRequest) -> list[str]:
    """Return the host names and IP addresses that a certificate or a request is for."""
    try:
        names = signed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


def date_fault(certificate: x509.Certificate) -> str:
    """Return words such as "expired on ...", or none if the certificate is valid at present."""
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d at %H:%M} UTC"
    if now < certificate.not_valid_before_utc:
        return f"is not valid until {certificate.not_valid_before_utc:%Y-%m-%d at %H:%M} UTC"
    return ""


@dataclass(frozen=True)
class Credentials:
    """The contents of a party's three files for TLS."""

    file: Endpoint
    key: bytes = field(repr=False)
    chain: bytes  # its own certificate, and then those of any intermediate authorities
    authorities: bytes

    @classmethod
    def read(cls, file: Endpoint) -> Self:
        """Read the files, and raise an `FlDpError` if they do not belong together."""
        key, chain, authorities = map(content_of, (file.key, file.certificate, file.authority))
        read_certificates(authorities, file.authority)
        certificate = read_certificates(chain, file.certificate)[0]
        if certificate.public_key() != read_key(key, file.key).public_key():
            raise FlDpError(
                f"{file.certificate} does not start with a certificate for the key in {file.key}."
            )
        name = common_name(certificate.subject)
        if isinstance(file, SiteEndpoint) and name != file.name:
            raise FlDpError(
                f"{file.certificate} is for {name!r}, but the site's name is {file.name!r}. "
                "The certificate's common name must be the site's name."
            )
        return cls(file, key, chain, authorities)

    def date_fault(self) -> str:
        """Say which of the certificates is not valid at present, if any."""
        for path, certificate in self._needed():
            if fault := date_fault(certificate):
                name = common_name(certificate.subject)
                return (
                    f"The certificate of {name} in {path} {fault}. Check this machine's clock, "
                    "or have it renewed (see `fl-dp keys --help`)."
                )
        return ""

    def expiry_warning(self) -> str:
        """Say which of the certificates expires within a month, if any."""
        path, certificate = min(self._needed(), key=lambda pair: pair[1].not_valid_after_utc)
        end = certificate.not_valid_after_utc
        if end - datetime.now(UTC) > _NOTICE:
            return ""
        return (
            f"The certificate of {common_name(certificate.subject)} in {path} expires on "
            f"{end:%Y-%m-%d}. Have it renewed (see `fl-dp keys --help`)."
        )

    def _needed(self) -> list[tuple[Path, x509.Certificate]]:
        """List the certificates without which no connection can be made, each with its file.

        Of several authorities, only the one that lasts longest is sure to be needed.
        """
        file = self.file
        chain = read_certificates(self.chain, file.certificate)
        authorities = read_certificates(self.authorities, file.authority)
        valid = [authority for authority in authorities if not date_fault(authority)]
        longest = max(valid or authorities, key=lambda authority: authority.not_valid_after_utc)
        return [*((file.certificate, link) for link in chain), (file.authority, longest)]
