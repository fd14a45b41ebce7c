"""Parties that make their own keys with the command `keys`."""

import re
import shutil
from pathlib import Path

import yaml

from fl_dp.network import keys_command
from tests.network.ends import write_file
from tests.processes import free_port

TLS_FILES = {"authority": "authority.pem", "certificate": "certificate.pem", "key": "key.pem"}


def fingerprint(printed, whose):
    return re.search(rf"{whose} fingerprint: (\S+)", printed)[1]


class Consortium:
    """Takes the steps of the manual, with a folder for each party."""

    def __init__(self, capfd):
        self._capfd, self.peers = capfd, {}
        self.address = f"127.0.0.1:{free_port()}"

    def keys(self, line):
        self._capfd.readouterr()
        keys_command.main(line.split())
        return self._capfd.readouterr().out

    def certify(self, folder, party, more=""):
        printed = self.keys(f"request {folder} {party}")
        told = fingerprint(printed, "request's")
        self.keys(
            f"sign {folder}/request.pem {party} --fingerprint {told} --authority ca "
            f"--out signed.pem {more}"
        )
        Path("signed.pem").replace(f"{folder}/certificate.pem")
        shutil.copy("ca/authority.pem", folder)
        return printed

    def add_site(self, name):
        self.peers |= yaml.safe_load(self.certify(name, f"--site {name}").splitlines()[-1])
        write_file(name, name=name, address=self.address, mask_key="mask_key.pem", **TLS_FILES)
        for site in self.peers:
            write_file(site, peers=self.peers)
        write_file("coordinator", address=self.address, sites=list(self.peers), **TLS_FILES)

    def sites_fingerprints(self):
        return [fingerprint(self.keys(f"show {site}/party.yaml"), "sites'") for site in self.peers]
