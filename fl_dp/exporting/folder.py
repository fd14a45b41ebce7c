"""The exported folder: its files, which depend on the stored model alone, and their writing."""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fl_dp.errors import FlDpError
from fl_dp.exporting.coefficients import coefficients_csv, curves_csv
from fl_dp.exporting.inputs import describe_inputs
from fl_dp.exporting.script import COPIED, script_files

_MODEL = "model.pt2"
_LIBRARIES = {
    "hashed": "scikit-learn",
    "text": "sentence-transformers",
    "image": "transformers with Pillow",
}
_UNFINISHED = ".unfinished-export-"  # starts the name of the folder in which the files are made


def model_files(
    stored: dict[str, Any], state: dict[str, np.ndarray], effects: bytes | None = None
) -> dict[str, bytes]:
    """Return every file of an export but the privacy statement, by name.

    `effects` is the run's effects.csv, if it has one.
    """
    from fl_dp.exporting.program import exported_program

    about = describe_inputs(stored)
    texts = {
        "encoding.json": json.dumps(about, indent=1, ensure_ascii=False),
        **script_files(),
    }
    if linear := len(stored["model"].get("sizes", ())) == 2:
        texts["coefficients.csv"] = coefficients_csv(about, state, effects is not None)
    if _has_curves(about):
        texts["curves.csv"] = curves_csv(about, state)
    texts["README.md"] = _readme(about, linear)
    if effects is not None:
        texts["effects.csv"] = effects.decode()
        texts["README.md"] += "- `effects.csv` has each term's effect, with a 95% interval.\n"
    files = {name: text.encode() for name, text in texts.items()}
    return files | {_MODEL: exported_program(stored, state)}


def _has_curves(about: dict[str, Any]) -> bool:
    return any("knots" in feature for feature in about["features"])


def _outputs(about: dict[str, Any]) -> str:
    """Say what score.py prints for a row."""
    if "times" in about:
        return "risk of the event by each of several times"
    if "quantity" in about:
        return "predicted value"
    if not about["classes"]:
        return "raw outputs"
    return "predicted class and probabilities" if about["probabilities"] else "predicted class"


def _readme(about: dict[str, Any], linear: bool) -> str:
    """Write README.md. Names stand in a code block, so that none is read as Markdown."""
    file, rows = "rows.csv", "has a header, and those columns, as raw cells"
    if "block" in about:
        file, rows = "rows.npy", "is an array of rows, each of `block.shape` in `encoding.json`"
    notes = [
        f"`{file}` {rows}.",
        f"The output has each row's {_outputs(about)}, in the same order.",
    ]
    if "block" not in about:
        notes.append(
            "Numbers and dates are read in the `notation` that `encoding.json` gives, unless you "
            "set `--decimal` or `--date-order`."
        )
    if "groups" in about:
        notes.append("Thresholds by group leave some rows to chance; `--seed 1` repeats a result.")
    if "groups" in about and "block" in about:
        notes.append("Give an `.npz` file: the rows as `inputs`, and each of `groups.columns`.")
    parts = *about["features"], *about.get("embeddings", ())
    columns = list(dict.fromkeys(part["column"] for part in parts if part["column"]))
    kinds = {entry["encoder"]["kind"] for entry in about.get("embeddings", ())}
    if kinds:
        needed = " and ".join(library for kind, library in _LIBRARIES.items() if kind in kinds)
        notes.append(f"Its encoders are in `encoding.json` and `encoders.py`, and need {needed}.")
    if "image" in kinds and "block" not in about:
        notes.append(f"An image's path is relative to `{file}`.")
    if any(entry["encoder"].get("local") for entry in about.get("embeddings", ())):
        notes.append(
            "Its encoder is not on the hub; give the folder that holds it as `--encoders`."
        )
    names = {"outcome": about["target"], "classes": about["classes"], "columns": columns}
    lines = [
        "# A trained model",
        "",
        *(f"    {key}: {json.dumps(v, ensure_ascii=False)}" for key, v in names.items() if v),
        "",
        f"It needs pandas and PyTorch, and was written by PyTorch {about['pytorch']}.",
        "",
        f"    python score.py {file} > scores.csv",
        "",
        *notes,
        "",
        "- `privacy.md` says what protects the training rows, and what does not.",
        "- `model.pt2` is the model, as a `torch.export` program.",
        "- `encoding.json` names the outcome, and says how a row becomes the model's inputs.",
        "- `score.py` applies both. It has a `--help`.",
        f"- {', '.join(f'`{name}.py`' for name in COPIED.values())} are fl_dp's own code for "
        "reading a row, which `score.py` imports.",
    ]
    if linear:
        lines.append(
            "- `coefficients.csv` has the model's coefficients, in the columns' own units."
        )
    if _has_curves(about):
        lines.append("- `curves.csv` has each number's curve, as points to join by straight lines.")
    return "\n".join(lines) + "\n"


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
    model comes last, so even a kill between two of those leaves no model without its statement.
    """
    require_free(out)
    place = Path(os.path.realpath(out))
    names = sorted(files, key=lambda name: name == _MODEL)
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
