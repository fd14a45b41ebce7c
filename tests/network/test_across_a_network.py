"""A whole study as a consortium would run it, with every party on a host of its own."""

import re
import sys
from pathlib import Path

import pytest
import yaml
from sklearn.metrics import roc_auc_score

import fl_dp
from fl_dp.network.command_line import COMMANDS
from tests.network.consortium import Consortium
from tests.network.ends import write_file
from tests.network.hosts import network
from tests.network.sites import STUDY, table
from tests.processes import wait_until

SITES = "north", "south", "east", "west"
# West is alone with the proxy in a second subnet, so it has no other way to the coordinator.
ADDRESSES = {"north": "10.0.0.11", "south": "10.0.0.12", "east": "10.0.0.13", "west": "10.0.1.14"}
HUB, PROXY, PROXY_FOR_WEST = "10.0.0.1", "10.0.0.2", "10.0.1.2"
PROXY_SETTINGS = f"Port 3128\nListen {PROXY_FOR_WEST}\nConnectPort 9092\nBasicAuth west hush\n"
ROUND_TRIP = """
import socket, sys, time
for _ in range(2):  # the first also waits for ARP
    began = time.monotonic()
    socket.socket().connect_ex((sys.argv[1], 1))
print(time.monotonic() - began)
"""


def log(name):
    return Path(f"{name}.log").read_text()


def prepare_parties(capfd):
    """Have each party make its keys, and each site check and approve the study."""
    consortium = Consortium(capfd)
    consortium.address = f"{HUB}:9092"
    consortium.keys("authority ca")
    consortium.certify("coordinator", "--coordinator hub.test")
    for site in SITES:
        consortium.add_site(site)
    assert len(set(consortium.sites_fingerprints())) == 1
    write_file("coordinator", listen="0.0.0.0:9092")
    write_file("west", proxy=f"http://west:hush@{PROXY_FOR_WEST}:3128")

    Path("study.yaml").write_text(yaml.safe_dump(STUDY | {"trust": "secure_sum", "rounds": 5}))
    limits = {"epsilon": 5, "delta": 1e-4, "trust": ["secure_sum"]}
    for seed, site in enumerate(SITES):
        table(1000, seed).to_csv(f"{site}/table.csv", index=False)
        file = write_file(
            site,
            server_name="hub.test",
            table={"path": "table.csv", "unit": "row"},
            limits=limits | {"columns": ["x", "ward", "sex", "ill"]},
            ledger="ledger.db",
        )
        for options in ("--new-ledger", "--check study.yaml", "--approve study.yaml"):
            COMMANDS["site"]([str(file), *options.split()])


@pytest.mark.slow
def test_four_sites_with_their_own_keys_train_over_slow_links_and_a_proxy(capfd):
    fl_dp_command = sys.executable, "-m", "fl_dp"
    with network("tinyproxy") as net:
        prepare_parties(capfd)
        net.add_host("hub", f"{HUB}/24")
        net.add_host("proxy", f"{PROXY}/24", f"{PROXY_FOR_WEST}/24")
        Path("proxy.conf").write_text(PROXY_SETTINGS)
        net.start("proxy", "proxy", "tinyproxy", "-d", "-c", "proxy.conf")
        for site, address in ADDRESSES.items():
            net.add_host(site, f"{address}/24", delay_ms=50)
            neighbour = PROXY_FOR_WEST if site == "west" else HUB
            net.start(site, "ping", sys.executable, "-c", ROUND_TRIP, neighbour).wait(30)
            assert float(log("ping")) > 0.095

        study = "coordinate", "study.yaml", "--network", "coordinator/party.yaml"
        coordinator = net.start("hub", "hub", *fl_dp_command, *study)
        sites = [
            net.start(site, site, *fl_dp_command, "site", f"{site}/party.yaml") for site in SITES
        ]
        wait_until(lambda: any(party.poll() is not None for party in (coordinator, *sites)), 400)
        assert coordinator.poll() == 0, "".join(map(log, ("hub", *SITES)))
        for site in SITES:
            wait_until(lambda site=site: f"{site} has spent ε = 2 of 5" in log(site), 30)
        assert all(site.poll() is None for site in sites)  # they stay up for the next study

    assert f"CONNECT {HUB}:9092" in log("proxy")
    run = re.search(r"The run (\w+) has finished", log("hub"))[1]
    new_rows = table(2000, seed=99)
    risks = fl_dp.load_model(run).predict_proba(new_rows)[:, 1]
    assert roc_auc_score(new_rows["ill"], risks) > 0.8
