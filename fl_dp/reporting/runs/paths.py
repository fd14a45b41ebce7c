"""Takes the folders out of absolute paths, so that a report can be shared without them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from fl_dp.tracking.runs import StoredRun

# The folders of a path that starts a word, on Unix or on Windows. An address on the web has none.
_FOLDERS = re.compile(r"(?<![^\s'\"`=,(\[])(?:/|[A-Za-z]:\\)(?:[^\s/\\,'\"]+[/\\])+")


class ShortPaths:
    """Shortens the absolute paths in some runs, and in any text about them."""

    def __init__(self, runs: Iterable[StoredRun]) -> None:
        values = {text for run in runs for text in run.params.values()}
        paths = [text for text in values if text.startswith("/") or PurePath(text).is_absolute()]
        # The longest come first, so that a path is not cut at another one that it begins with.
        self._endings = _distinct_endings(sorted(paths, key=len, reverse=True))

    def text(self, text: str) -> str:
        """Shorten each path in a text. Only the runs' own paths may have spaces in them."""
        if "/" not in text and "\\" not in text:
            return text
        for path, ending in self._endings.items():
            text = text.replace(path, ending)
        return _FOLDERS.sub("", text)

    def run(self, run: StoredRun) -> StoredRun:
        """Shorten each path in a run's name, settings and tags."""
        params = {key: self.text(text) for key, text in run.params.items()}
        tags = {key: self.text(text) for key, text in run.tags.items()}
        return replace(run, name=self.text(run.name), params=params, tags=tags)


def _distinct_endings(paths: Sequence[str]) -> dict[str, str]:
    """Find for each path the shortest ending that no other has. A pattern keeps its folder."""
    parts = {path: PurePath(path).parts[1:] for path in paths}
    endings = Counter(
        names[-count:] for names in parts.values() for count in range(1, len(names) + 1)
    )
    shortest = {}
    for path, names in parts.items():
        count = 2 if "*" in path else 1
        while count < len(names) and endings[names[-count:]] > 1:
            count += 1
        if names:
            shortest[path] = "/".join(names[-count:])
    return shortest
