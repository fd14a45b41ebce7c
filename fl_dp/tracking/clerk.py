"""The clerk: a process that makes a command's calls to MLflow, on another core.

Importing MLflow takes as long as all the rest of a small job. The clerk does that while the command
reads its table and trains. Python's API and the workers have no clerk, and call MLflow themselves.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from fl_dp.errors import FlDpError


class _Place(Protocol):
    """A store, of which the clerk needs to know only whether it is a file."""

    @property
    def file(self) -> object: ...


Place = TypeVar("Place", bound=_Place)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Clerk(NamedTuple):
    process: BaseProcess
    line: Connection


_clerk: _Clerk | None = None
_one_call = threading.Lock()


def import_client() -> None:
    """Import MLflow's client and prepare its tables' classes, which takes seconds."""
    import_module("mlflow.store.tracking.sqlalchemy_store")
    import_module("sqlalchemy.orm").configure_mappers()


def start_clerk() -> None:
    """Start the clerk, unless MLflow is imported already. No thread may have been started yet."""
    global _clerk
    if "mlflow" not in sys.modules:
        import_module("pandas")  # which both need, and a forked process then shares
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()  # so that the line ends when the clerk does
        _clerk = _Clerk(process, ours)


def by_clerk(
    function: Callable[Concatenate[Place, Arguments], Result],
) -> Callable[Concatenate[Place, Arguments], Result]:
    """Let the clerk run a function of a SQLite store, which must take and return plain values.

    Any other store is left to the command itself, whose environment may have its password.
    """

    @wraps(function)
    def call(store: Place, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        if store.file and (answer := _ask(call, (store, *arguments), named)):
            result, error = answer
            if error:
                raise error
            return result
        return function(store, *arguments, **named)

    return call


def _ask(*request: object) -> tuple[Any, Exception | None] | None:
    """Return the clerk's result and error, or None if there is no clerk or it has been killed."""
    global _clerk
    with _one_call:
        clerk, _clerk = _clerk, None
        if clerk is None:
            return None
        try:
            clerk.line.send(request)
            answer = clerk.line.recv()
        except (EOFError, ConnectionError):
            return None
        except BaseException:  # after Ctrl-C, its late answer would be taken for the next call's
            clerk.process.kill()
            raise
        _clerk = clerk
        return answer


def _serve(line: Connection) -> None:
    """Answer calls until the command ends, however it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.disable()  # the libraries' objects are never garbage
    import_client()
    gc.freeze()
    gc.enable()
    while True:
        function, arguments, named = line.recv()
        try:
            line.send((function(*arguments, **named), None))
        except (FlDpError, OSError) as error:
            line.send((None, error))
        except Exception as error:  # to unpickle MLflow's own, the command would have to import it
            line.send((None, RuntimeError(str(error).strip() or repr(error))))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    wait([parent.sentinel])
    os._exit(1)
