"""The CPU time of a step of DP-SGD on a transformer with low-rank adapters, and that of Opacus.

    python -m benchmarks.finetuning [tokens in a row] [rows in a batch] [the module's import path]

Every step takes the same rows, so both sides do the same work. They take turns on one thread, and
each keeps its best time. The default module downloads all-MiniLM-L6-v2.
"""

import ctypes
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import ClientStep, Lane
from fl_dp.engines.select import Placement, Request, make_engine
from fl_dp.errors import first_line
from fl_dp.models.custom import Custom, Wrapped, trainable
from fl_dp.streams import Streams

_TURNS = 5
_RATE, _CLIP_NORM, _NOISE_MULTIPLIER = 0.01, 1.0, 1.0
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # options of glibc's allocator


def invented_rows(count: int, tokens: int) -> Split:
    """Draw rows of ids, of which the last quarter is padding, with one of two labels."""
    generator = np.random.default_rng(0)
    ids = generator.integers(1000, 20_000, (count, tokens)).astype(np.float32)
    ids[:, 3 * tokens // 4 :] = 0
    return Split(ids, generator.integers(0, 2, count), np.full(count, -1))


def our_step(model: Wrapped, rows: Split) -> Callable[[], object]:
    """Return a function that takes one step on the engine that a run would get."""
    engine_name = Request.of(model, "auto", "cpu", False).cpu_engine
    engine = make_engine(Placement(engine_name, "cpu"), Dataset(rows, rows, ("a", "b")), model)
    schedule = Schedule(len(rows), 1.0, 1, _CLIP_NORM, _NOISE_MULTIPLIER)
    start = engine.put(model.initial(Streams(0)))
    lane = Lane(start, np.arange(len(rows)), schedule, Streams(0), ClientStep(_RATE, l2=0.0))
    return partial(engine.train, [lane])


def opacus_step(model: Wrapped, rows: Split, mode: str) -> Callable[[], object]:
    """Return a function that takes one step in one of Opacus's modes."""
    ids, labels = torch.tensor(rows.features), torch.tensor(rows.labels)
    module, loss = model.module(), nn.CrossEntropyLoss()
    module, optimizer, *ghost_loss, _ = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(trainable(module), _RATE),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(ids, labels), len(rows)),
        noise_multiplier=_NOISE_MULTIPLIER,
        max_grad_norm=_CLIP_NORM,
        grad_sample_mode=mode,
    )
    criterion = ghost_loss[0] if ghost_loss else loss

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        criterion(module(ids), labels).backward()
        optimizer.step()

    return step


def seconds(step: Callable[[], object]) -> float:
    """Return the CPU time of one step."""
    start = time.process_time()
    step()
    return time.process_time() - start


def main() -> None:
    """Print each side's time for a step."""
    tokens = int(sys.argv[1]) if sys.argv[1:] else 64
    count = int(sys.argv[2]) if sys.argv[2:] else 32
    sys.path.append(str(Path(__file__).parents[1] / "examples" / "finetuning"))
    factory = resolve_name(sys.argv[3] if sys.argv[3:] else "adapted.Adapted")
    if sys.platform == "linux":  # spare Opacus the page faults of returning its memory in each step
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    model, rows = Custom(factory, {}).build(tokens, 2), invented_rows(count, tokens)
    steps = {"fl_dp": our_step(model, rows)}
    for mode in ("hooks", "functorch", "ew", "ghost"):
        try:
            (step := opacus_step(model, rows, mode))()
            steps[f"Opacus, {mode}"] = step
        except Exception as error:  # a mode may raise anything for a module that it cannot run
            print(f"Opacus, {mode}: {first_line(error)}")
    turns = [[seconds(step) for step in steps.values()] for _ in range(_TURNS)]
    ours, *theirs = best = np.min(turns, axis=0)
    print(f"CPU seconds for a step of {count} rows of {tokens} tokens, {model.size:,} weights:")
    for name, time_taken in zip(steps, best, strict=True):
        print(f"{name:18} {time_taken:.3f}")
    print(f"fl_dp is {min(theirs) / ours:.2f} times as fast as Opacus's best mode.")


if __name__ == "__main__":
    main()
