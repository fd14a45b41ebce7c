"""Write model.pt2 in a second process, which gets PyTorch ready while the release is trained.

Loading PyTorch and its exporter takes seconds, and exporting dense layers after that takes a
twentieth of one. Training such a model on a CPU needs no PyTorch, so the two can overlap.
"""

import gc
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fl_dp.errors import FallbackWarning

# Gives the bytes of model.pt2, from a stored model's description and its weights.
ProgramWriter = Callable[[dict[str, Any], dict[str, np.ndarray]], bytes]


def in_this_process(stored: dict[str, Any], state: dict[str, np.ndarray]) -> bytes:
    """Return the bytes of model.pt2, loading PyTorch here."""
    from fl_dp.exporting.program import exported_program

    return exported_program(stored, state)


@contextmanager
def started_early() -> Iterator[ProgramWriter]:
    """Start the process, unless PyTorch is loaded here, and give a writer for one program.

    A user's module is always exported here, where its class can be found.
    """
    if "torch" in sys.modules:
        yield in_this_process
        return
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    ) as process:

        def write(stored: dict[str, Any], state: dict[str, np.ndarray]) -> bytes:
            if "sizes" in stored["model"]:
                program, errors = process.communicate(pickle.dumps((stored, state)))
                if not process.returncode:
                    return program
                reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
                message = (
                    f"A second process failed to write model.pt2 ({reason}), so this one does."
                )
                warnings.warn(message, FallbackWarning, stacklevel=1)
            return in_this_process(stored, state)

        try:
            yield write
        finally:
            process.kill()


def _serve() -> None:
    """Export a small layer to load all that this takes, and then the model that is sent."""
    gc.disable()  # this process is short, and makes little but PyTorch's own objects
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # so that nothing which a library prints ends up in the program
        from fl_dp.exporting.program import exported_program, warm_up

        warm_up()
        output.write(exported_program(*pickle.load(sys.stdin.buffer)))
    os._exit(0)  # unloading PyTorch would take half a second


if __name__ == "__main__":
    _serve()
