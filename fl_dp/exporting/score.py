"""Score raw rows with the model in this script's folder, and print the results as CSV."""

import argparse
import io
import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from fl_dp import spreadsheet
from fl_dp.data.encoding import misfits
from fl_dp.data.encoding.features import Encoding, columns_in
from fl_dp.data.encoding.sparse import Features, in_pieces
from fl_dp.data.groups import Groups
from fl_dp.data.reading import cells, files

Json = dict[str, Any]  # encoding.json, or a part of it
BATCH = 100  # rows that a PyTorch program scores at a time
MARKS = {"point": ".", "comma": ","}
ADVICE = "Mend the file, or name a code as in --missing=-999. --force scores the rows as they are."


def warn(message: str) -> None:
    """Print a warning, apart from the results."""
    print(f"Warning: {message}", file=sys.stderr)


def as_options(message: str) -> str:
    """Respell advice that names fl_dp's settings, so that it names this script's options."""
    return re.sub(r"\bdataset\.(?=encoding|sheet|member|columns)", "--", message)


def read_rows(encoding: Encoding, options: argparse.Namespace) -> pd.DataFrame:
    """Read a table as training does. Its header is the row that names the model's first column."""
    how = files.Reading(
        target=encoding.columns[0],
        sheet=options.sheet,
        columns=options.columns and options.columns.strip("[]").split(","),
        member=options.member,
        marks={cells.fold(column): marks for column, marks in encoding.missing.items()},
    )
    if options.encoding:
        how = how._replace(encoding=options.encoding)
    try:
        table = files.read_table(options.rows, how)
    except ValueError as error:
        sys.exit(as_options(str(error)))
    for note in table.attrs.get("notes", ()):
        warn(as_options(f"{note}."))
    if skipped := table.attrs.get("empty rows"):
        warn(f"{skipped:,} empty row(s) among the others get no result; see --keep.")
    return table


def read_arrays(path: Path) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the rows' inputs, and an .npz file's other arrays that have a value for each row."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError("this model takes arrays; give an .npy or .npz file.")
    loaded = np.load(path)
    arrays = {"inputs": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    if "inputs" not in arrays and len(arrays) != 1:
        raise ValueError("name the array of rows 'inputs'.")
    rows = arrays.pop("inputs") if "inputs" in arrays else arrays.popitem()[1]
    if not len(rows):
        raise ValueError("there are no rows.")
    if not np.isfinite(rows.astype(np.float32)).all():
        raise ValueError("the inputs hold NaN or infinity.")
    others = {name: array.ravel() for name, array in arrays.items() if array.size == len(rows)}
    return rows, pd.DataFrame(others)


def encoding_for(about: Json, options: argparse.Namespace) -> Encoding:
    """Return the model's encoding, with the encoders and the codes that the options give."""
    encoding = Encoding.from_json(about)
    embeddings = []
    for embedding in encoding.embeddings:
        encoder = embedding.encoder
        if encoder.get("local"):
            encoder = encoder | {"folder": str(options.encoders / encoder["name"])}
            if not Path(encoder["folder"]).is_dir():
                raise ValueError(f"give the folder that holds {encoder['name']!r} as --encoders.")
        embeddings.append(replace(embedding, encoder=encoder))
    missing = dict(encoding.missing)
    if options.missing:
        missing |= {name: [*missing.get(name, ()), *options.missing] for name in encoding.columns}
    return replace(encoding, embeddings=tuple(embeddings), missing=missing)


def marks_of_rows(
    table: pd.DataFrame, encoding: Encoding, about: Json, options: argparse.Namespace
) -> np.ndarray:
    """Say what is odd about each row, or stop if the table plainly does not fit the model."""
    findings = misfits.examine(encoding, table, about.get("card", {}))
    if findings.misfits and not options.force:
        sys.exit(f"{options.rows}: {misfits.refusal(findings.misfits, ADVICE)}")
    for note in (*findings.misfits, *findings.notes):
        warn(f"{note}.")
    return findings.marks


def scores_of_layers(inputs: Features, about: Json, folder: Path) -> np.ndarray:
    """Return the outputs of a stack of dense layers, as (rows, outputs)."""
    with np.load(folder / "weights.npz", allow_pickle=False) as arrays:
        layers = [(arrays[f"{name}.weight"], arrays[f"{name}.bias"]) for name in about["layers"]]
    scores = []
    for values in in_pieces(inputs):
        for place, (weights, biases) in enumerate(layers):
            if place:
                values = np.tanh(values) if about["activation"] == "tanh" else values.clip(min=0)
            values = values @ weights.T + biases
        scores.append(values)
    return np.concatenate(scores)


def scores_of_program(inputs: Features, about: Json, folder: Path) -> np.ndarray:
    """Return the outputs of any other module, as (rows, outputs). Loading it runs pickle."""
    import torch

    model = torch.export.load(io.BytesIO((folder / "model.pt2").read_bytes())).module()
    scores = []
    for piece in in_pieces(inputs):
        rows = torch.tensor(piece, dtype=torch.float32).reshape(-1, *about["input_shape"])
        with torch.no_grad():
            scores += [model(batch).reshape(len(batch), -1) for batch in rows.split(BATCH)]
    return torch.cat(scores).numpy()


def risks_of(log_odds: np.ndarray, intervals: int) -> np.ndarray:
    """Return the risk of the event by the end of each interval. Any further outputs are those of
    the competing events."""
    hazards = np.logaddexp(0, log_odds).reshape(len(log_odds), -1, intervals)
    total = hazards.sum(axis=1).clip(min=1e-300)
    ended_there = np.exp(total - total.cumsum(axis=1)) * -np.expm1(-total)
    return (ended_there * hazards[:, 0] / total).cumsum(axis=1)


def group_thresholds(table: pd.DataFrame, about: Json, seed: int | None) -> np.ndarray:
    """Draw each row's threshold by its group's rule. A row of an unknown group gets 0."""
    columns, rules = about["groups"]["columns"], about["groups"]["rules"]
    if not columns:
        raise ValueError("the model has thresholds by group, but names no columns that make them.")
    bands = {name: band["cuts"] for name, band in about["groups"].get("bands", {}).items()}
    protected = columns_in(cells.without_marks(table, about.get("missing", {})), columns)
    groups = Groups(columns, list(rules), bands).read(pd.DataFrame(protected))
    coins = np.random.default_rng(seed).random(len(groups))
    thresholds = np.zeros(len(groups))
    for group, rule in enumerate(rules.values()):
        chances = [coins < rule["chance_above_low"], coins < rule["chance_above_middle"]]
        drawn = np.select(chances, [rule["low"], rule["middle"]], rule["high"])
        thresholds[groups == group] = drawn[groups == group]
    if unknown := np.count_nonzero(groups < 0):
        warn(f"{unknown:,} row(s) are of no group that has thresholds, and get the threshold 0.")
    return thresholds


def predictions(
    scores: np.ndarray, table: pd.DataFrame, about: Json, seed: int | None
) -> pd.DataFrame:
    """Turn scores of (rows, outputs) into the columns that the model's task prints."""
    if quantity := about.get("quantity"):
        return pd.DataFrame({"prediction": quantity["centre"] + quantity["scale"] * scores[:, 0]})
    if times := about.get("times"):
        titles = [f"risk by {end:.10g}" for end in times["ends"]]
        return pd.DataFrame(risks_of(scores, len(titles)).round(8), columns=titles)
    if not (classes := about["classes"]):
        return pd.DataFrame(scores).rename(columns=lambda place: f"output {place + 1}")
    chosen = scores.argmax(axis=1)
    if len(classes) == 2:
        threshold = about["threshold"] or 0
        if "groups" in about:
            threshold = group_thresholds(table, about, seed)
        chosen = (scores[:, 1] - scores[:, 0] > threshold).astype(int)
    columns = {"prediction": np.array(classes, object)[chosen]}
    if about["probabilities"]:
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        for name, chances in zip(classes, odds.T / odds.sum(axis=1), strict=True):
            columns[f"probability of {name}"] = chances.round(8)
    return pd.DataFrame(columns)


def results(folder: Path, options: argparse.Namespace) -> pd.DataFrame:
    """Read, examine, encode and score the rows, and return the table to print."""
    about = json.loads((folder / "encoding.json").read_bytes())
    encoding, marks = encoding_for(about, options), None
    inputs: Features
    if encoding.block:
        rows, table = read_arrays(options.rows)
        inputs = encoding.of_array(rows)
    else:
        table = read_rows(encoding, options)
        encoding = misfits.in_shown_notation(encoding, table)
        encoding = encoding.in_notation(MARKS.get(options.decimal), options.date_order)
        marks = marks_of_rows(table, encoding, about, options)
        inputs = encoding.compactly(table, options.rows.parent)
    kept = [cells.find(name, list(table), "--keep") for name in options.keep]
    scores_of = scores_of_layers if "layers" in about else scores_of_program
    result = predictions(scores_of(inputs, about, folder).astype(float), table, about, options.seed)
    if encoding.features:
        result["warning"] = marks
    return pd.concat([table[kept].reset_index(drop=True), result], axis=1)


def parsed_options() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", type=Path, help=f"a file of {files.FORMATS}; for a model of arrays, .npy or .npz")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--keep", metavar="COLUMN", **repeated, help="copies a column, such as an id, to the output"
    )
    add("--missing", metavar="CODE", **repeated, help="a code for a missing value, in any column")
    add("--force", action="store_true", help="scores rows that do not fit the model")
    add("--seed", type=int, help="makes thresholds by group repeatable")
    add("--encoding", help="the file's, such as cp1252 or utf-16, if it is not UTF-8")
    add("--decimal", choices=list(MARKS), help="the file's, if no cell shows it")
    add("--date-order", choices=["dmy", "mdy"], help="the file's, if no cell shows it")
    add("--sheet", help="the sheet of a workbook, or the data frame of an R file")
    add("--member", help="the file within a zip")
    add("--columns", metavar="A,B,...", help="the columns' names, if the file has no header")
    holds = "the folder that holds the model's encoder, if that is not on the hub"
    add("--encoders", type=Path, default=Path(), help=holds)
    return parser.parse_args()


def main() -> None:
    """Run the command line. An error in the user's file ends it with a short explanation."""
    options = parsed_options()
    try:
        table = results(Path(__file__).resolve().parent, options)
    except (OSError, ValueError, LookupError, EOFError, BadZipFile, ImportError) as error:
        sys.exit(f"Cannot score {options.rows}: {error}")
    with suppress(BrokenPipeError):  # as after `| head`
        spreadsheet.write_csv(table, sys.stdout.buffer)  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
