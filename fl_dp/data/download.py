"""Public datasets: fetched once, checked and cached, or read from `dataset.path`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fl_dp.cache import cache_folder
from fl_dp.errors import UnavailableError


@dataclass(frozen=True)
class Remote:
    name: str  # the dataset's
    file: str
    url: str
    sha256: str | None

    def read(self, path: str | None, parse: Callable[[Path], pd.DataFrame]) -> pd.DataFrame:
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
        return UnavailableError(
            f"dataset={self.name}: {cause}. Get the file from {self.url} and run with "
            f"dataset={self.name} dataset.path=FILE."
        )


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
