"""What the user sees before and during training."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from fl_dp.runner.findings import Finding
from fl_dp.terminal import say, warn

T = TypeVar("T")


def show(findings: Iterable[Finding]) -> None:
    """Print what loading found, the notes first and then the warnings."""
    for text, kind in sorted(findings, key=lambda finding: finding.kind != "note"):
        if kind == "note":
            say(text)
        else:
            warn(text, kept=kind == "warning")


@contextmanager
def progress(file: Path, total: int, jobs: int) -> Iterator[None]:
    """Draw a bar that follows the length of `file`, on a terminal or in a notebook only."""
    from rich.console import Console

    console = Console()
    if not (sys.stdout.isatty() or console.is_jupyter):
        yield
        return
    from rich.progress import Progress

    stop = threading.Event()
    with Progress(console=console, transient=True, speed_estimate_period=300) as bar:
        noun = "jobs" if jobs > 1 else "job"
        task = bar.add_task(f"Training {jobs:,} {noun}", total=total)

        def follow() -> None:
            while not stop.wait(0.25):
                if file.exists():
                    bar.update(task, completed=min(file.stat().st_size, total))

        threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            stop.set()


def tracked(items: Sequence[T], description: str) -> Iterable[T]:
    """Iterate over items with a bar on a terminal or in a notebook. Elsewhere, print one line."""
    from rich.console import Console
    from rich.progress import track

    if items and (sys.stdout.isatty() or Console().is_jupyter):
        return track(items, description, transient=True)
    if items:
        say(f"{description}.")
    return items
