"""Runs an engine's check in a process of its own, and remembers how it went on each kind of GPU.

A faulty kernel can crash or hang its process, or leave CUDA unusable there.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from fl_dp.cache import keep, recall
from fl_dp.errors import first_line
from fl_dp.identity import digest

_MOST_SECONDS = 600
# Failures that say that the machine is busy, and nothing about the engine.
_TRANSIENT = re.compile(r"out of memory|OutOfMemory|ALLOC_FAILED|busy or unavailable|status -9\b")


class Verdict(NamedTuple):
    """How an engine's check went."""

    failure: str  # empty if it passed
    steps_a_second: float = 0.0


def run_check(engine: str, device: str) -> Verdict:
    """Check an engine in a new process. A crash or a hang is a verdict too."""
    command = [sys.executable, "-m", "fl_dp.engines.check", engine, device]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Verdict(f"it did not end within {_MOST_SECONDS} s")
    if done.returncode:
        last_words = "".join(done.stderr.strip().splitlines()[-1:])[:300]
        return Verdict(f"it crashed with status {done.returncode}. {last_words}".strip())
    return Verdict(*json.loads(done.stdout.splitlines()[-1]))


def on_gpu(engine: str, device: str, again: bool = False) -> Verdict:
    """Return an engine's verdict on a GPU, and check it if none is cached or if `again` is set.

    A cached verdict counts only for the same model of GPU, libraries, and source code.
    """
    try:
        key = digest(engine, _gpu_model(device), _versions(), _source())
    except (RuntimeError, AssertionError) as error:  # such as a driver that is too old
        return Verdict(first_line(error))
    name = f"checks/{key}"
    if not again:
        if kept := recall(name):
            return Verdict(*json.loads(kept))
        print(f"Checking engine={engine} on {device}. This is done once.", flush=True)
    verdict = run_check(engine, device)
    if not _TRANSIENT.search(verdict.failure):
        keep(name, json.dumps(verdict).encode())
    return verdict


def _gpu_model(device: str) -> str:
    import torch

    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"


def _versions() -> list[str]:
    """Return the versions of PyTorch and, if it is installed, of Triton."""
    versions = [version("torch")]
    with suppress(PackageNotFoundError):
        versions.append(version("triton"))
    return versions


def _source() -> list[str]:
    """Return the code of the engines with their check, and of the models and losses they run."""
    package = Path(__file__).parent.parent
    files = [file for folder in ("engines", "models") for file in (package / folder).rglob("*.py")]
    return [file.read_text("utf-8") for file in sorted(files)]
