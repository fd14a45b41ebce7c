"""What the user sees before and during training."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fl_dp.data.checks import about_people
from fl_dp.data.dataset import POSITIVE, Dataset
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.terminal import say

_MOST_LISTED = 12


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more


def _shares(names: Sequence[str], indices: np.ndarray, marked: int | None, mark: str) -> str:
    shares = np.bincount(indices, minlength=len(names)) / len(indices)
    return _some(
        [
            f"{name} {share:.1%}{f' ({mark})' if index == marked else ''}"
            for index, (name, share) in enumerate(zip(names, shares, strict=True))
        ]
    )


def describe_validation(data: Dataset, charged: bool) -> None:
    say(
        f"  {data.validation_rows:,} of the training rows are set aside for validation. They are "
        "the server's, and ε does not cover them"
        + ", but for the stored thresholds, which are chosen under DP"
        * charged
    )


def describe_estimate(epsilon: float, delta: float) -> None:
    say(
        f"  ranges and categories are estimated from the held-out rows, at ε = {epsilon:g} and "
        f"δ = {delta:g}. No client has those rows, so training keeps its whole budget"
    )


def describe(name: str, data: Dataset, synthetic: bool) -> None:
    columns = len({feature.column for feature in data.encoding.features})
    inputs = f"{columns:,} columns as {data.width:,} features"
    if block := data.encoding.block:
        inputs = f"each is an array of {' × '.join(map(str, block.shape))}"
    say(
        f"{name}{' (synthetic data)' if synthetic else ''}: {len(data.train):,} training and "
        f"{len(data.held_out):,} held-out rows; {inputs}"
    )
    positive = POSITIVE if len(data.classes) == 2 or data.groups else None
    say(f"  classes: {_shares(data.classes, data.held_out.labels, positive, 'positive')}")
    if data.favourable != POSITIVE:
        say(f"  favourable: {data.classes[data.favourable]}")
    if data.person:
        say(f"  {about_people(data)}")
    if data.groups:
        say(
            f"  groups: {_shares(data.groups, data.held_out.groups, data.privileged, 'privileged')}"
        )
        sizes = GroupSizes.of(data.groups, data.held_out.groups, data.held_out.labels)
        if small := sizes.too_small():
            say(f"  too few held-out rows to judge: {_some(small)}")
    by_reason = defaultdict(list)
    for column, reason in data.left_out.items():
        by_reason[reason].append(column)
    for reason, left_out in by_reason.items():
        say(f"  left out {', '.join(left_out)}: {reason}")
    for note in data.notes:
        say(f"  {note}")


@contextmanager
def progress(file: Path, total: int, jobs: int) -> Iterator[None]:
    """A bar that follows the length of `file`. It is drawn on a terminal or in a notebook only."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console()
    if not (sys.stdout.isatty() or console.is_jupyter):
        yield
        return
    stop = threading.Event()
    with Progress(console=console, transient=True, speed_estimate_period=300) as bar:
        task = bar.add_task(f"Training {jobs:,} job{'s' * (jobs > 1)}", total=total)

        def follow() -> None:
            while not stop.wait(0.25):
                if file.exists():
                    bar.update(task, completed=min(file.stat().st_size, total))

        threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            stop.set()
