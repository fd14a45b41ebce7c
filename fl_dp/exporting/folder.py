"""The exported folder: its files, which depend on the stored model alone, and their writing."""

import io
import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fl_dp.errors import FlDpError
from fl_dp.exporting.coefficients import coefficients_csv, curves_csv
from fl_dp.exporting.early_start import ProgramWriter, in_this_process
from fl_dp.exporting.inputs import describe_inputs
from fl_dp.exporting.r_script import fits_r, r_script
from fl_dp.exporting.readme import readme
from fl_dp.exporting.script import script_files

_MODEL = "model.pt2"
_STATEMENT = "privacy.md"
_UNFINISHED = ".unfinished-export-"  # starts the name of the folder in which the files are made


def model_files(
    stored: dict[str, Any],
    state: dict[str, np.ndarray],
    effects: bytes | None = None,
    write_program: ProgramWriter = in_this_process,
) -> dict[str, bytes]:
    """Return every file of an export but the privacy statement, by name.

    `effects` is the run's effects.csv, if it has one.
    """
    about = describe_inputs(stored)
    texts = {"encoding.json": json.dumps(about, indent=1, ensure_ascii=False), **script_files()}
    if len(about.get("layers", ())) == 1:
        texts["coefficients.csv"] = coefficients_csv(about, state, effects is not None)
    if any("knots" in feature for feature in about["features"]):
        texts["curves.csv"] = curves_csv(about, state)
    if fits_r(about):
        texts["score.R"] = r_script(about, state)
    files = {name: text.encode() for name, text in texts.items()}
    if effects is not None:
        files["effects.csv"] = effects
    if "layers" in about:
        files["weights.npz"] = _as_npz(state)
    files[_MODEL] = write_program(stored, state)
    return files | {"README.md": readme(about, files).encode()}


def _as_npz(state: dict[str, Any]) -> bytes:
    np.savez(file := io.BytesIO(), **state)
    return file.getvalue()


def require_free(out: Path) -> None:
    """Refuse an `out` that `write_folder` could not fill. It leaves nothing behind."""
    try:
        place = Path(os.path.realpath(out))
        if os.path.lexists(place) and set(place.iterdir()) - set(_leftovers(place)):
            raise FlDpError(f"--out {out} is not an empty folder; name a new one.")
        with TemporaryDirectory(prefix=_UNFINISHED, dir=_nearest(place)) as trial:
            Path(trial, place.relative_to(_nearest(place))).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FlDpError(
            f"--out {out} is not an empty folder that can be written ({error.strerror}); "
            "name a new one."
        ) from error


def write_folder(out: Path, files: dict[str, bytes]) -> None:
    """Write all the files or none. They are made in a hidden folder, which one rename publishes.

    A folder that cannot be replaced, such as the working one, takes a rename for each file. The
    statement comes first, so even a kill between two of those leaves no model without it.
    """
    require_free(out)
    place = Path(os.path.realpath(out))
    names = sorted(files, key=lambda name: (name == _MODEL, name != _STATEMENT))
    try:
        for leftover in _leftovers(place):
            shutil.rmtree(leftover)
        in_place = place.exists() and not _replaceable(place)
        beside = place if in_place else _nearest(place.parent)
        with TemporaryDirectory(prefix=_UNFINISHED, dir=beside) as hidden:
            (draft := Path(hidden, "draft")).mkdir()  # unlike `hidden`, with the usual permissions
            for name in names:
                with (draft / name).open("wb") as file:
                    file.write(files[name])
                    file.flush()
                    os.fsync(file.fileno())
            if in_place:
                _move_each([draft / name for name in names], place)
            else:
                if place.exists():
                    shutil.copymode(place, draft)
                place.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(place)
    except OSError as error:
        raise FlDpError(f"The export cannot be written to {out}: {error.strerror}.") from error


def _nearest(place: Path) -> Path:
    """Return the path itself if it exists, or else the nearest one above it that does."""
    return next(path for path in (place, *place.parents) if os.path.lexists(path))


def _leftovers(place: Path) -> list[Path]:
    """Return the hidden drafts that killed exports left in a folder."""
    return list(place.glob(f"{_UNFINISHED}*"))


def _replaceable(folder: Path) -> bool:
    """Whether a new folder can take an empty one's place, and nobody would see a difference."""
    if os.name != "posix" or os.path.ismount(folder) or folder.samefile("."):
        return False
    ours = (folder.stat().st_uid, folder.stat().st_gid) == (os.geteuid(), os.getegid())
    return ours and os.access(folder.parent, os.W_OK)


def _move_each(files: list[Path], folder: Path) -> None:
    """Move the files into a folder one by one, and take them all out again if one fails."""
    try:
        for file in files:
            file.rename(folder / file.name)
    except BaseException:
        for file in reversed(files):
            if not file.exists():
                (folder / file.name).unlink(missing_ok=True)
        raise
