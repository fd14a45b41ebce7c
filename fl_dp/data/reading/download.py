"""Public datasets: fetched once, checked and cached, or read from `dataset.path`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fl_dp.cache import cache_folder
from fl_dp.errors import StoppedError, UnavailableError

T = TypeVar("T")


@dataclass(frozen=True)
class Remote:
    """One file of a public dataset, with its address and the means to check it."""

    name: str  # of the dataset
    file: str
    url: str
    sha256: str | None  # or another checksum, as in "md5:..."
    one_of_several: bool = False
    rows: int | None = None  # checked in place of a checksum, where none is published

    def read(self, path: str | None, parse: Callable[[Path], T]) -> T:
        """Parse the user's copy at `path`, or else the cached download. A failure says where to get
        the file."""
        file = Path(path).expanduser() if path else self._fetch()
        try:
            return parse(file)
        except MemoryError as error:
            cause = f"there is too little memory to read {file}"
            raise StoppedError(
                f"dataset={self.name}: {cause}. Free some, and try again."
            ) from error
        except Exception as error:  # each format's library has its own kinds of error
            if not path and not self.sha256:  # nothing says that the download was whole
                file.unlink()
            raise self._unavailable(f"{file} cannot be read: {error}") from error

    def require_whole(self, path: str | None, rows: int) -> None:
        """Refuse a download with the wrong number of rows. A parser calls this. A file that the
        user names may have any number."""
        if not path and rows != self.rows:
            raise ValueError(f"expected {self.rows:,} rows, and found {rows:,}")

    def _fetch(self) -> Path:
        import pooch

        pooch.get_logger().setLevel("WARNING")
        try:
            return Path(
                pooch.retrieve(self.url, self.sha256, self.file, cache_folder(), None, self._get)
            )
        except UnavailableError:
            raise
        except OSError as error:
            raise self._unavailable(f"it cannot be kept in {cache_folder()} ({error})") from error
        except ValueError as error:
            raise self._unavailable("the download has the wrong checksum") from error

    def _get(self, url: str, draft: str, pooch: Any) -> None:
        """Download the file for Pooch. Errors are translated here, since a bad proxy raises
        ValueError, as a wrong checksum does later."""
        from pooch import HTTPDownloader

        columns = (*Progress.get_default_columns(), DownloadColumn())
        quiet = not sys.stderr.isatty()
        with Progress(*columns, console=Console(stderr=True), transient=True, disable=quiet) as bar:
            try:
                HTTPDownloader(progressbar=_Bar(bar, self.file), timeout=30)(url, draft, pooch)
            except (OSError, ValueError) as error:  # its text may hold a proxy's password
                cause = f"the download failed ({type(error).__name__})"
                raise self._unavailable(f"{cause}; check the network, proxy and disk") from error
        with Path(draft).open("rb") as file:
            if file.read(200).lstrip().lower().startswith((b"<!doctype html", b"<html")):
                raise self._unavailable("a web page came in its place, perhaps from a proxy")

    def _unavailable(self, cause: str) -> UnavailableError:
        others = ", and the dataset's others beside it," if self.one_of_several else ""
        return UnavailableError(
            f"dataset={self.name}: {cause}. Get the file from {self.url}{others} and run with "
            f"dataset={self.name} dataset.path={'FOLDER' if self.one_of_several else 'FILE'}."
        )


def read_each(remotes: Sequence[Remote], path: str | None, parse: Callable[[Path], T]) -> list[T]:
    """Parse each file of a dataset that has several. `path` is the folder that has them all."""
    folder = Path(path).expanduser() if path else None
    return [
        replace(remote, one_of_several=True).read(
            str(named_in(folder, remote.file)) if folder else None, parse
        )
        for remote in remotes
    ]


def named_in(folder: Path, name: str) -> Path:
    """Return the file of that name in a folder, which may have been compressed or unpacked
    since."""
    return min(folder.glob(f"{name.removesuffix('.gz')}*"), default=folder / name)


class _Bar:
    """A Rich bar with the methods that Pooch calls."""

    def __init__(self, progress: Progress, name: str) -> None:
        self.total = 0
        self._progress = progress
        self._task = progress.add_task(name)

    def update(self, size: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.stop_task(self._task)
