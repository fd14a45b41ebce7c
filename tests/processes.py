"""Start fl_dp and real servers, on 127.0.0.1 only, and end what was started."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

# Below those that the system hands out, and from another start in each of pytest's workers.
_PORTS = iter(range(10_000 + os.getpid() % 400 * 50, 32_768))


def command(*arguments):
    line = [sys.executable, "-m", "fl_dp", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=300)


@contextmanager
def started(module, *arguments, **environment):
    """A process with a group of its own, which is killed on the way out."""
    process = subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        env=os.environ | environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    """A port that stays free for the seconds that a server needs to start."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if found := condition():
                return found
        time.sleep(0.1)
    raise TimeoutError(condition)


def listening(port):
    wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() or True)
