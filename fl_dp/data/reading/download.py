"""Public datasets: fetched once, checked and cached, or read from `dataset.path`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fl_dp.cache import cache_folder
from fl_dp.errors import UnavailableError

T = TypeVar("T")


@dataclass(frozen=True)
class Remote:
    name: str  # the dataset's
    file: str
    url: str
    sha256: str | None  # or another checksum, as in "md5:..."
    one_of_several: bool = False

    def read(self, path: str | None, parse: Callable[[Path], T]) -> T:
        found = Path(path).expanduser() if path else self._fetch()
        try:
            return parse(found)
        except Exception as error:  # each format's library has its own kinds of error
            if not path:
                found.unlink()
            raise self._unavailable(f"{found} cannot be read: {error}") from error

    def _fetch(self) -> Path:
        import pooch

        pooch.get_logger().setLevel("WARNING")
        cache = cache_folder()
        columns = (*Progress.get_default_columns(), DownloadColumn())
        quiet = not sys.stderr.isatty()
        with Progress(*columns, console=Console(stderr=True), transient=True, disable=quiet) as bar:
            downloader = pooch.HTTPDownloader(progressbar=_Bar(bar, self.file), timeout=30)
            try:
                return Path(
                    pooch.retrieve(self.url, self.sha256, self.file, cache, None, downloader)
                )
            except ValueError as error:
                raise self._unavailable("the download has the wrong checksum") from error
            except OSError as error:
                raise self._unavailable(f"the download failed ({type(error).__name__})") from error

    def _unavailable(self, cause: str) -> UnavailableError:
        others = ", and the dataset's others beside it," * self.one_of_several
        return UnavailableError(
            f"dataset={self.name}: {cause}. Get the file from {self.url}{others} and run with "
            f"dataset={self.name} dataset.path={'FOLDER' if self.one_of_several else 'FILE'}."
        )


def read_each(remotes: Sequence[Remote], path: str | None, parse: Callable[[Path], T]) -> list[T]:
    """A dataset of several files. `path` is the folder that has them all."""
    folder = Path(path).expanduser() if path else None
    return [
        replace(remote, one_of_several=True).read(
            str(named_in(folder, remote.file)) if folder else None, parse
        )
        for remote in remotes
    ]


def named_in(folder: Path, name: str) -> Path:
    """The file of that name, which may have been compressed or unpacked since."""
    return min(folder.glob(f"{name.removesuffix('.gz')}*"), default=folder / name)


class _Bar:
    """A Rich bar with the methods that Pooch calls."""

    def __init__(self, progress: Progress, name: str) -> None:
        self.total, self._progress, self._task = 0, progress, progress.add_task(name)

    def update(self, size: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.stop_task(self._task)
