"""Both ends of the network in this process, and stand-ins for what lies between, on 127.0.0.1."""

import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

import yaml

from fl_dp.network.endpoint import CoordinatorFile, SiteEndpoint
from fl_dp.network.transport import GrpcLink, serve
from fl_dp.network.trial_keys import make_keys
from tests.processes import free_port, wait_until


def write_file(folder, **settings):
    """Write a party's YAML file, or change some of its settings."""
    path = Path(folder, "party.yaml")
    earlier = yaml.safe_load(path.read_text()) if path.exists() else {}
    path.write_text(yaml.safe_dump(earlier | settings, default_style='"'))
    return path


def make_parties(names="a", under="."):
    """Make the folders `coordinator`, `a` and so on as a trial does, and return the port."""
    port, folders = free_port(), {name: Path(under, name) for name in names}
    coordinator, sites = make_keys(Path(under, "coordinator"), folders, f"127.0.0.1:{port}")
    write_file(Path(under, "coordinator"), **coordinator)
    for name, settings in sites.items():
        write_file(folders[name], name=name, **settings)
    return port


def listening(**changes):
    return closing(GrpcLink(CoordinatorFile.read(write_file("coordinator", **changes))))


def site_file(name="a", **changes):
    return SiteEndpoint.read(write_file(name, **changes))


@contextmanager
def calling(file, answer=bytes.upper):
    """Run a site. It ends only once it has no connection, so close the link within this block."""
    stop = threading.Event()
    thread = threading.Thread(target=serve, args=(file, answer, stop.is_set), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(30)
    assert not thread.is_alive()


def asking(link, requests):
    """Start an exchange, and return its future. Closing the link ends it."""
    pool = ThreadPoolExecutor(1)
    replies = pool.submit(link.exchange, requests)
    pool.shutdown(wait=False)
    return replies


def assert_connects(file):
    with listening() as link, calling(file), closing(link):
        assert asking(link, {file.name: b"hello"}).result(30) == {file.name: b"HELLO"}


class Output:
    """All that has been printed so far, by any thread."""

    def __init__(self, capfd):
        self._capfd, self._text = capfd, ""

    @property
    def text(self):
        self._text += "".join(self._capfd.readouterr())
        return self._text

    def wait_for(self, words):
        with suppress(TimeoutError):
            wait_until(lambda: words in self.text, 30)
        assert words in self.text


class Relay(socketserver.ThreadingTCPServer):
    """A link to a port, which buffers without limit and passes on `rate` bytes a second each way.

    `vanish()` makes its present connections drop everything in silence, as a cut cable does.
    """

    daemon_threads, block_on_close = True, False

    def __init__(self, port, rate=float("inf")):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.arrivals, self._port, self._rate, self._vanished = [], port, rate, 0.0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def vanish(self):
        self._vanished = time.monotonic()

    def finish_request(self, near, _):
        self.arrivals.append(began := time.monotonic())
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as far,
        ):
            if not self.admits(near):
                return
            threads = []
            for source, sink in ((near, far), (far, near)):
                buffer = SimpleQueue()
                threads.append(threading.Thread(target=self._take, args=(source, buffer)))
                threads.append(threading.Thread(target=self._give, args=(buffer, sink, began)))
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def admits(self, near):
        return True

    def _take(self, source, buffer):
        with suppress(OSError):
            while data := source.recv(2**14):
                buffer.put(data)
        buffer.put(None)

    def _give(self, buffer, sink, began):
        with suppress(OSError):
            for data in iter(buffer.get, None):
                time.sleep(len(data) / self._rate)
                if began > self._vanished:
                    sink.sendall(data)
            if began > self._vanished:
                sink.shutdown(socket.SHUT_WR)


class Proxy(Relay):
    """Answers HTTP CONNECT with `status`. It tunnels to the one port, whatever it is asked for."""

    def __init__(self, port, status=200):
        self.heads, self._status = [], status
        super().__init__(port)

    def admits(self, near):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (more := near.recv(1)):
            head += more
        self.heads.append(head.decode())
        near.sendall(f"HTTP/1.1 {self._status} So it is\r\n\r\n".encode())
        return self._status == 200
