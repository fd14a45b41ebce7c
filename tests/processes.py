"""Start fl_dp and real servers, on 127.0.0.1 only, and end what was started."""

import io
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pytest

from fl_dp import cli

# Below those that the system hands out, and from another start in each of pytest's workers.
_PORTS = iter(range(10_000 + os.getpid() % 400 * 50, 32_768))


def command(*arguments):
    """Run the command line in a new process, whose start alone takes seconds."""
    line = [sys.executable, "-m", "fl_dp", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=300)


def in_process(monkeypatch, *arguments):
    """Run the command line in this process, and return its exit status."""
    monkeypatch.setattr(sys, "argv", ["fl-dp", *arguments])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.gc, "set_threshold", lambda _: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    try:
        cli.main()
    except SystemExit as stop:
        return stop.code
    return 0


def command_here(*arguments):
    """As `command`, but in this process and so without a clerk. The modules that it imports from
    the working folder are forgotten afterwards."""
    output, errors, imported = io.StringIO(), io.StringIO(), set(sys.modules)
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output), redirect_stderr(errors):
        status = in_process(patch, *map(str, arguments))
    for name in sys.modules.keys() - imported:
        if Path(f"{name}.py").exists():
            del sys.modules[name]
    return subprocess.CompletedProcess(arguments, status or 0, output.getvalue(), errors.getvalue())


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
