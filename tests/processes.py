"""Start fl_dp and real servers, on 127.0.0.1 only, and end what was started."""

import atexit
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# Below those that the system hands out, and from another start in each of pytest's workers.
_PORTS = iter(range(10_000 + os.getpid() % 400 * 50, 32_768))


@cache
def warm_python():
    """A program to use in place of `python`, which starts with the heavy libraries loaded.

    Use sys.executable in a test of what is imported, of signals, or of a process's limits.
    """
    if sys.platform != "linux":
        return sys.executable
    folder = Path(tempfile.mkdtemp())  # a socket's path must be short
    script, address, program = Path(__file__).with_name("warm.py"), folder / "at", folder / "python"
    call = shlex.join(map(str, (sys.executable, "-IS", script, "call", address)))
    program.write_text(f'#!/bin/sh\nexec {call} "$@"\n')
    program.chmod(0o700)
    server = subprocess.Popen(
        [sys.executable, "-P", script, "serve", address, program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": ""},
    )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"listening\n"
    return str(program)


def python(*arguments):
    """Run a script or a module in a process of its own, to its end."""
    line = [warm_python(), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300)


def command(*arguments):
    return python("-m", "fl_dp", *arguments)


@contextmanager
def started(module, *arguments, cold=False, **environment):
    """A process with a group of its own, which is killed on the way out.

    A test that signals it, other than to kill it with all its children, needs a `cold` one.
    """
    process = subprocess.Popen(
        [sys.executable if cold else warm_python(), "-m", module, *map(str, arguments)],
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
