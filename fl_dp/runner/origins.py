"""Gathers what a sweep's runs store of where they came from."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from fl_dp.config.composing.user_files import option_files
from fl_dp.config.jobs.setup import Setup
from fl_dp.runner.stored import user_files
from fl_dp.tracking.origin import Origin, commit_in, without_passwords


class Origins:
    """The origins of one sweep's jobs. The files are read once, when the jobs get their ids."""

    def __init__(self) -> None:
        self._known: dict[object, Origin] = {}
        self._option_files = cache(option_files)
        self._commit_in = cache(commit_in)

    def of(self, setup: Setup, code: str) -> Origin:
        """Return the origin of a job whose code has the digest `code`."""
        options = setup.names | {"task": setup.schema.task}
        key = code, setup.composer, *options.items()
        if key not in self._known:
            yaml_files: dict[str, Path] = {}
            for group, option in options.items():
                yaml_files |= self._option_files(setup.composer, group, option)
            modules = user_files(setup)
            folder = next((file.parent for file in modules.values()), Path.cwd())
            self._known[key] = Origin.of_this_process(
                self._commit_in(folder),
                modules={place: file.read_bytes() for place, file in modules.items()},
                options=_without_passwords(yaml_files),
            )
        return self._known[key]


def _without_passwords(files: Mapping[str, Path]) -> dict[str, bytes]:
    return {
        place: without_passwords(file.read_text(encoding="utf-8")).encode()
        for place, file in files.items()
    }
