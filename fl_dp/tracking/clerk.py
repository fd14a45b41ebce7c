"""The clerk: a process that makes a command's calls to MLflow, on another core.

Importing MLflow takes as long as all the rest of a small job. The clerk does that while the command
reads its table and trains. It also serves the command's forks, each on a line of its own. Python's
API and newly started workers have no clerk, and call MLflow themselves.
"""

import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from fl_dp.errors import FlDpError
from fl_dp.forks import follow_parent, ready


class _Place(Protocol):
    """A store, of which the clerk needs to know only whether it is a file."""

    @property
    def file(self) -> object: ...


Place = TypeVar("Place", bound=_Place)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Clerk(NamedTuple):
    process: BaseProcess
    door: Connection  # through which a fork hands in a line of its own
    line: Connection
    caller: int  # the id of the process whose line that is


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
        door, inside = multiprocessing.Pipe()
        process = multiprocessing.Process(target=_serve, args=(theirs, inside), daemon=True)
        process.start()
        theirs.close()  # so that both end when the clerk does
        inside.close()
        _clerk = _Clerk(process, door, ours, os.getpid())


def has_clerk() -> bool:
    """Say whether a clerk makes the calls of this process, and of any fork of it."""
    return _clerk is not None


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
            if clerk.caller != os.getpid():
                clerk = _with_own_line(clerk)
            clerk.line.send(request)
            answer = clerk.line.recv()
        except (EOFError, OSError):
            return None
        except BaseException:  # after Ctrl-C, its late answer would be taken for the next call's
            clerk.process.kill()
            raise
        _clerk = clerk
        return answer


def _with_own_line(clerk: _Clerk) -> _Clerk:
    """Open a line for this fork, so that no other process can get its answers."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        send_handle(clerk.door, theirs.fileno(), clerk.process.pid)
    return clerk._replace(line=ours, caller=os.getpid())


def _serve(line: Connection, door: Connection) -> None:
    """Answer calls until the command ends, however it does."""
    follow_parent()
    gc.disable()  # the libraries' objects are never garbage
    import_client()
    gc.freeze()
    gc.enable()
    # The command comes last, so that it sees whatever a killed fork had still asked for.
    lines = [door, line]
    while True:
        for calling in ready(lines):
            if calling is door:
                lines.insert(0, Connection(recv_handle(door)))
                break
            try:
                calling.send(_answer(*calling.recv()))
            except (EOFError, OSError):  # its caller has ended
                lines.remove(calling)


def _answer(function: Callable, arguments: tuple, named: dict) -> tuple[Any, Exception | None]:
    """Make a call, and return its result or its error."""
    try:
        return function(*arguments, **named), None
    except (FlDpError, OSError) as error:
        return None, error
    except Exception as error:  # to unpickle MLflow's own, the command would have to import it
        return None, RuntimeError(str(error).strip() or repr(error))
