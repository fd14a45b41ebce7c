"""The command `keys`, by which the parties make, sign and compare their keys."""

import argparse
from pathlib import Path

from pydantic import ConfigDict

from fl_dp.errors import FlDpError
from fl_dp.network import keys
from fl_dp.network.certificates import Credentials, common_name, host_names, read_certificates
from fl_dp.network.endpoint import Endpoint, SiteEndpoint, SiteName
from fl_dp.terminal import say, warn

_ABOUT = (
    "Keys and certificates for real sites. Each party runs `request`, the authority runs `sign`, "
    "and then all compare what `show` prints. To renew a certificate, run `request` and `sign` "
    "again, and replace the party's certificate.pem."
)


class _AnyParty(Endpoint):
    """The keys in either kind of file. Only a site's has a name."""

    model_config = ConfigDict(extra="ignore")

    name: SiteName | None = None


class _SiteKeys(SiteEndpoint):
    """The keys in a site's file, which can be shown before its table and ledger are there."""

    model_config = ConfigDict(extra="ignore")


def main(arguments: list[str]) -> None:
    """Run `fl-dp keys` with these arguments."""
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FlDpError(
            f"{error.filename or 'A file'} cannot be written: {error.strerror}."
        ) from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fl-dp keys", description=_ABOUT)
    steps = parser.add_subparsers(required=True, metavar="STEP")

    authority = steps.add_parser("authority", help="make the consortium's authority")
    authority.set_defaults(run=_authority)
    authority.add_argument("folder", type=Path, help="where its key and certificate go")
    authority.add_argument("--name", default="fl_dp consortium")
    _add_days(authority, keys.AUTHORITY_DAYS)

    request = steps.add_parser("request", help="make a party's keys, and ask for a certificate")
    request.set_defaults(run=_request)
    request.add_argument("folder", type=Path, help="the party's own; any keys in it are kept")
    _add_party(request)

    sign = steps.add_parser("sign", help="issue a certificate for a request")
    sign.set_defaults(run=_sign)
    sign.add_argument("request", type=Path)
    _add_party(sign)
    fingerprint_help = "the request's, as its maker has told it by another channel"
    sign.add_argument("--fingerprint", required=True, help=fingerprint_help)
    sign.add_argument("--authority", type=Path, metavar="DIR", required=True, help="its folder")
    sign.add_argument("--out", type=Path, metavar="FILE", required=True, help="a new file")
    _add_days(sign, keys.CERTIFICATE_DAYS)

    show = steps.add_parser("show", help="check a party's keys, and print the fingerprints")
    show.set_defaults(run=_show)
    show.add_argument("file", type=Path, help="a site's or the coordinator's YAML file")
    return parser


def _add_party(parser: argparse.ArgumentParser) -> None:
    party = parser.add_mutually_exclusive_group(required=True)
    party.add_argument("--site", metavar="NAME")
    hosts_help = "a name or IP address that the sites know it by; repeat it for more"
    party.add_argument("--coordinator", action="append", metavar="HOST", help=hosts_help)


def _add_days(parser: argparse.ArgumentParser, default: int) -> None:
    days_help = f"for which it is valid; by default {default}"
    parser.add_argument("--days", type=int, default=default, help=days_help)


def _party(options: argparse.Namespace) -> keys.Party:
    if options.coordinator:
        return keys.Party.coordinator(options.coordinator)
    return keys.Party.site(options.site)


def _authority(options: argparse.Namespace) -> None:
    authority = keys.Authority.new(options.name, options.days)
    authority.write(options.folder)
    say(f"Give every party {options.folder / keys.AUTHORITY}, and keep the key beside it secret.")
    say(f"The authority's fingerprint: {keys.key_fingerprint(authority.certificate)}")


def _request(options: argparse.Namespace) -> None:
    party, folder = _party(options), options.folder
    request = keys.make_request(folder, party)
    say(f"Send {folder / keys.REQUEST} to the authority, which will ask for its fingerprint.")
    say(f"The request's fingerprint: {keys.key_fingerprint(request)}")
    if not party.hosts:
        say("For a secure sum, every site needs this line under `peers` in its file:")
        say(f'  "{party.name}": "{keys.public_mask_key(folder / keys.MASK_KEY)}"')


def _sign(options: argparse.Namespace) -> None:
    party, request = _party(options), keys.read_request(options.request)
    # The true fingerprint is not shown, since copying it from here would check nothing.
    if not keys.is_same_fingerprint(options.fingerprint, keys.key_fingerprint(request)):
        raise FlDpError(
            f"{options.request} does not have that fingerprint. Ask {party} for all 64 digits "
            "again. If they are right, the request was replaced on its way."
        )
    certificate = keys.Authority.read(options.authority).sign(request, party, options.days)
    keys.write_certificate(options.out, certificate)
    say(
        f"Send {options.out} to {party}, as its {keys.CERTIFICATE}. It is valid until "
        f"{certificate.not_valid_after_utc:%Y-%m-%d}."
    )


def _show(options: argparse.Namespace) -> None:
    file: Endpoint = (party := _AnyParty.read(options.file))
    if party.name:
        file = _SiteKeys.read(options.file)
    credentials = Credentials.read(file)
    certificate = read_certificates(credentials.chain, file.certificate)[0]
    names = ", ".join([common_name(certificate.subject), *host_names(certificate)])
    say(f"The certificate is for {names}, until {certificate.not_valid_after_utc:%Y-%m-%d}.")
    say(f"  Its fingerprint: {keys.key_fingerprint(certificate)}")
    for authority in read_certificates(credentials.authorities, file.authority):
        name, end = common_name(authority.subject), authority.not_valid_after_utc
        say(f"It trusts the authority {name!r}, until {end:%Y-%m-%d}.")
        say(f"  The authority's fingerprint: {keys.key_fingerprint(authority)}")
    if isinstance(file, SiteEndpoint) and file.mask_key:
        mask_keys = file.peers | {file.name: keys.public_mask_key(file.mask_key)}
        say(f"It has the mask keys of {', '.join(sorted(mask_keys))}.")
        say(f"  The sites' fingerprint: {keys.sites_fingerprint(mask_keys)}")
        say("  Hear the same from each of these sites itself, and not through the coordinator.")
    if fault := credentials.date_fault():
        raise FlDpError(fault)
    warn(credentials.expiry_warning(), kept=False)
