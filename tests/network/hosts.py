"""Hosts in network namespaces, joined by a bridge that has no way out of them."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.processes import wait_until


@contextmanager
def network(*tools):
    """Give a new `Network` and take it down afterwards, or skip where none can be made."""
    for tool in ("ip", "vde_switch", "wirefilter", *tools):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    if os.geteuid() != 0 or not Path("/dev/net/tun").exists():
        pytest.skip("network namespaces with delay need root and /dev/net/tun")
    with ExitStack() as stack:
        yield Network(stack)


class Network:
    """The namespace `switch` holds the bridge, and the taps between which frames are delayed."""

    def __init__(self, stack):
        self._stack = stack
        # The path of a Unix socket must be short, which a test's own folder may not be.
        self._sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            self._add_namespace("switch")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"no network namespace can be made: {error.stderr}")
        self._add_bridge("lan")

    def add_host(self, host, *addresses, delay_ms=0):
        """Add a host, whose link delays each frame by `delay_ms` in either direction."""
        self._add_namespace(host)
        self.ip(
            "switch", f"link add name {host} type veth peer name eth0 netns {self._namespace(host)}"
        )
        for address in addresses:
            self.ip(host, f"address add {address} dev eth0")
        self.ip(host, "link set eth0 up")
        if not delay_ms:
            self.ip("switch", f"link set dev {host} master lan up")
            return

        near, far, socket = f"{host}-near", f"{host}-far", self._sockets / host
        self._add_bridge(f"{host}-link")
        self.ip("switch", f"link set dev {host} master {host}-link up")
        for tap, bridge in ((near, f"{host}-link"), (far, "lan")):
            self.ip("switch", f"tuntap add dev {tap} mode tap")
            self.ip("switch", f"link set dev {tap} master {bridge} up")
        self.start("switch", near, "vde_switch", "--hub", "--tap", near, "--sock", socket)
        wait_until((socket / "ctl").exists, 30)
        self.start("switch", far, "wirefilter", "-v", f"{socket}:tap://{far}", "-d", delay_ms)
        wait_until(lambda: "NO-CARRIER" not in self.ip("switch", "link"), 30)

    def ip(self, host, line):
        return _ip("-n", self._namespace(host), *line.split())

    def start(self, host, log, *command):
        """Start a process on a host, with its output in LOG.log. It ends with the network."""
        with Path(f"{log}.log").open("w") as output:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self._namespace(host), *map(str, command)],
                stdin=subprocess.PIPE,  # the programs of VDE end when their input does
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._stack.enter_context(process)
        self._stack.callback(_kill, process)
        return process

    def _namespace(self, host):
        return f"fl-dp-{os.getpid()}-{host}"

    def _add_namespace(self, host):
        _ip("netns", "add", self._namespace(host))
        self._stack.callback(_ip, "netns", "delete", self._namespace(host))
        self.ip(host, "link set lo up")

    def _add_bridge(self, name):
        self.ip("switch", f"link add name {name} up type bridge")


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


def _kill(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
