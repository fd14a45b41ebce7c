"""Where a run came from: its command, the user's commit and files, and the libraries' versions.

| Artifact | Holds |
|---|---|
| origin.json | The command, the commit, the versions, and the names of the user's files |
| code/ | The user's modules, each at its place under an entry of `sys.path` |
| conf/ | The user's YAML files, each at its place under `--config-dir` |

Nothing here imports a stored module.
"""

import json
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from fl_dp import __version__
from fl_dp.errors import FlDpError
from fl_dp.tracking.formats import FORMAT, check_format
from fl_dp.tracking.store import Store, hide_passwords

CODE, CONF = "code", "conf"

_FILE = "origin.json"
_PROGRAM_TAG = "mlflow.source.name"
_COMMIT_TAG = "mlflow.source.git.commit"
_OUR_NAMES = "fl_dp", "fl-dp"
# The libraries that decide a run's numbers: by reading rows, drawing noise, accounting or training.
_LIBRARIES = (
    *("numpy", "scipy", "pandas", "numba", "torch", "triton", "opacus", "dp-accounting"),
    *("randomgen", "scikit-learn", "transformers", "sentence-transformers"),
)
# A launcher's environment and its lines of shell are where people put tokens.
_PRIVATE_SETTING = re.compile(r"\+*hydra\.(job\.env_set|launcher\.setup)\b")
_PASSWORD_OPTION = re.compile(r"([?&]\w*(?:password|passwd|pwd|token)=)[^&\s'\"]*", re.I)


@dataclass(frozen=True)
class Origin:
    """How a job was started, and the content of the user's files that it needs."""

    program: str = ""  # "fl_dp", or the name of the script that called it
    command: str = ""
    commit: str = ""  # as `commit_in` gives it
    modules: Mapping[str, bytes] = field(default_factory=dict)
    options: Mapping[str, bytes] = field(default_factory=dict)  # the YAML files

    @classmethod
    def of_this_process(
        cls, commit: str, modules: Mapping[str, bytes], options: Mapping[str, bytes]
    ) -> "Origin":
        """Note how this process was started.

        Another program's arguments are left out, since they may hold a secret seed or a token.
        """
        names = [Path(argument).stem for argument in sys.orig_argv]
        is_ours = _main_package() == "fl_dp" or Path(sys.argv[0]).stem in _OUR_NAMES
        start = next((place for place, name in enumerate(names) if name in _OUR_NAMES), None)
        if is_ours and start is not None:
            arguments = map(_without_secrets, sys.orig_argv[start + 1 :])
            command = shlex.join(["python", "-m", "fl_dp", *arguments])
            return cls("fl_dp", command, commit, modules, options)
        if package := _main_package():
            return cls(package, f"python -m {package}", commit, modules, options)
        script = Path(sys.argv[0]).name
        if script in ("", "-", "-c"):
            return cls("python", "python", commit, modules, options)
        return cls(script, shlex.join(["python", script]), commit, modules, options)

    @property
    def tags(self) -> dict[str, str]:
        """The tags that fill the Source and Version columns of MLflow's UI."""
        tags = {_PROGRAM_TAG: self.program, "mlflow.source.type": "LOCAL"}
        if self.commit:
            tags[_COMMIT_TAG] = self.commit.removesuffix("-dirty")
        return tags

    def write(self, folder: Path) -> None:
        """Add the files to a run's artifacts. The versions are this process's, which trained."""
        content = {
            "format": FORMAT,
            "command": self.command,
            "commit": self.commit or None,
            "versions": versions(),
            CODE: list(self.modules),
            CONF: list(self.options),
        }
        (folder / _FILE).write_text(json.dumps(content, indent=1), encoding="utf-8")
        write_files(folder / CODE, self.modules)
        write_files(folder / CONF, self.options)


def _main_package() -> str:
    """Return the name that followed `python -m`, or "" if Python was started otherwise."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec.name.removesuffix(".__main__") if spec else ""


def _without_secrets(argument: str) -> str:
    key, _, _ = argument.partition("=")
    return f"{key}=***" if _PRIVATE_SETTING.match(key) else without_passwords(argument)


def without_passwords(text: str) -> str:
    """Hide the password of every URL in the text, also where it is one of the URL's options."""
    return _PASSWORD_OPTION.sub(r"\1***", hide_passwords(text))


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files at their places under a folder, which is made only if there are any."""
    for place, content in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_bytes(content)


def commit_in(folder: Path) -> str:
    """Return the commit of the git checkout that a folder lies in, or "" if it lies in none.

    It ends in "-dirty" if a tracked file has changed since.
    """
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


@cache
def versions() -> dict[str, str]:
    """Return the versions of Python, of fl_dp, and of the installed libraries that train."""
    installed = {"python": platform.python_version(), "fl-dp": __version__}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            # Parsing all of a library's metadata would take ten times as long.
            metadata = distribution(name).read_text("METADATA") or ""
            line = re.search(r"^Version: *(\S+)", metadata, re.M)
            installed[name] = line[1] if line else distribution(name).version
    return installed


def read_origin(store: Store, run_id: str) -> tuple[Origin, dict[str, str]]:
    """Read a finished run's origin, and the versions that trained it.

    Both are empty for a run of a release that stored neither.
    """
    try:
        with store.artifact(run_id, _FILE) as file:
            text = file.read_bytes()
    except FlDpError:
        return Origin(), {}
    try:
        content = json.loads(text)
        check_format(content["format"], f"The run {run_id}")
        origin = Origin(
            command=content["command"],
            commit=content["commit"] or "",
            modules=_read_files(store, run_id, CODE, content[CODE]),
            options=_read_files(store, run_id, CONF, content[CONF]),
        )
        return origin, content["versions"]
    except (OSError, ValueError, KeyError) as error:
        raise FlDpError(f"The files of the run {run_id} are damaged: {error}") from error


def _read_files(store: Store, run_id: str, name: str, places: list[str]) -> dict[str, bytes]:
    if not places:
        return {}
    for place in map(Path, places):
        if place.anchor or ".." in place.parts:
            raise ValueError(f"{place} lies outside {name}/.")
    with store.artifact(run_id, name) as folder:
        return {place: (folder / place).read_bytes() for place in places}
