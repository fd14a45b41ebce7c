"""All the parties' keys and certificates at once, for a trial by one person."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_dp.errors import FlDpError
from fl_dp.network import keys
from fl_dp.network.endpoint import host_and_port


def make_keys(
    coordinator: Path, sites: Mapping[str, Path], address: str
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Create each party's folder with its keys, and return the settings that name them.

    They are the coordinator's, and each site's by its name. The authority's key is not kept.
    """
    try:
        host, _ = host_and_port(address)
    except ValueError as error:
        raise FlDpError(f"--address={address}: {error}.") from None
    authority = keys.Authority.new("fl_dp trial authority")
    parties = {folder: keys.Party.site(name) for name, folder in sites.items()}
    parties[coordinator] = keys.Party.coordinator([host])
    for folder, party in parties.items():
        certificate = authority.sign(keys.make_request(folder, party), party)
        keys.write_certificate(folder / keys.CERTIFICATE, certificate)
        keys.write_certificate(folder / keys.AUTHORITY, authority.certificate)

    endpoint = {
        "address": address,
        "authority": keys.AUTHORITY,
        "certificate": keys.CERTIFICATE,
        "key": keys.KEY,
    }
    public = {name: keys.public_mask_key(folder / keys.MASK_KEY) for name, folder in sites.items()}
    site_settings = {}
    for name in sites:
        peers = {peer: key for peer, key in public.items() if peer != name}
        site_settings[name] = endpoint | {"mask_key": keys.MASK_KEY, "peers": peers}
    return endpoint | {"sites": list(sites)}, site_settings
