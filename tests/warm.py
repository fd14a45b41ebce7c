"""A Python interpreter that has the heavy libraries loaded when it starts.

    python warm.py serve SOCKET PROGRAM      serves, until its input ends
    python warm.py call SOCKET ARGUMENT...   stands for `python ARGUMENT...`

Loading MLflow, PyTorch and the rest takes most of a small command's time. The server loads them
once and forks for each call. The fork takes the caller's arguments, folder, environment and
streams, and imports fl_dp anew. It ends when the caller does, but gets none of its signals.
"""

import atexit
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from copy import copy
from importlib import import_module

LIBRARIES = (
    *("pandas", "pyarrow.parquet", "pyarrow.csv", "scipy.optimize", "scipy.signal", "scipy.stats"),
    *("dp_accounting", "joblib", "pydantic", "hydra", "matplotlib.figure", "rich.progress"),
    *("mlflow.store.tracking.sqlalchemy_store", "torch._dynamo", "torch.export.pt2_archive"),
    "torch._export.serde.serialize",
)
# fl_dp takes other paths where these are loaded, so they seem not to be until they are imported.
HIDDEN = "mlflow", "torch"
# The packages that `-m` runs in a fork. Others get a new interpreter, since they may rely on the
# caller's process id, as submitit does, or on its other open files, as joblib does.
FORKED = "fl_dp", "mlflow", "uvicorn", "dask"
_MOST_BYTES = 1 << 20  # of a request


def call(address, arguments):
    """Have a fork run a script or a module, and return its exit status."""
    first, *rest = arguments
    if first.startswith("-") and not (first == "-m" and rest[0].partition(".")[0] in FORKED):
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(address)
        request = arguments, os.path.realpath("."), dict(os.environ)
        socket.send_fds(line, [marshal.dumps(request)], [0, 1, 2])
        return int(line.recv(16))


class Hidden:
    """Takes a library out of sys.modules, and is the finder and loader that puts it back."""

    def __init__(self, library):
        names = [name for name in sys.modules if name.partition(".")[0] == library]
        self._library, self._modules = library, {name: sys.modules.pop(name) for name in names}
        self._spec = self._modules[library].__spec__

    def find_spec(self, name, *_):
        if name != self._library:
            return None
        spec = copy(self._spec)
        spec.loader = self
        return spec

    def create_module(self, _):
        return None

    def exec_module(self, _):
        sys.modules.update(self._modules)


def _load_libraries():
    gc.disable()
    for name in LIBRARIES:
        import_module(name)
    import_module("sqlalchemy.orm").configure_mappers()
    import_module("numba").njit(lambda: 0)()  # its first call loads its tables of types
    sys.meta_path[:0] = [Hidden(library) for library in HIDDEN]
    gc.freeze()
    gc.enable()


def serve(address, program):
    """`program` makes calls to this server. A fork starts its own Pythons through it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.bind(address)
        server.listen()
        print("listening", flush=True)
        _load_libraries()
        signal.signal(signal.SIGCHLD, lambda *_: _reap())
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
            with server.accept()[0] as line:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    server.close()
                    try:
                        _attend(line, program)
                    finally:
                        os._exit(0)


def _reap():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _attend(line, program):
    """Run a request in a fork, and send back its exit status. Kill it if the caller ends first."""
    request, streams, *_ = socket.recv_fds(line, _MOST_BYTES, 3)
    if not (fork := os.fork()):
        os.setsid()
        line.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os._exit(_run(program, *marshal.loads(request)))
    if line in select.select([line, os.pidfd_open(fork)], [], [])[0]:
        os.killpg(fork, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    line.send(b"%d" % (status if status >= 0 else 128 - status))


def _run(program, arguments, folder, environment):
    """Do what the interpreter does with these arguments, and return the exit status."""
    sys.executable, sys.orig_argv = program, [program, *arguments]
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    status = 0
    try:
        _run_as_main(*arguments)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


def _run_as_main(first, *rest):
    if first == "-m":
        sys.path.insert(0, os.path.realpath("."))
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.realpath(f"{first}/.."))
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _, role, address, *others = sys.argv
    sys.exit(serve(address, *others) if role == "serve" else call(address, others))
