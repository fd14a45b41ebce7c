"""Score raw rows with the model in this script's folder, and print the results as CSV."""

import argparse
import csv
import io
import json
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch

from fl_dp import spreadsheet
from fl_dp.data.encoding.features import Encoding, columns_in
from fl_dp.data.encoding.sparse import Features, in_pieces
from fl_dp.data.groups import Groups
from fl_dp.data.reading import cells

Json = dict[str, Any]  # encoding.json, or a part of it
BATCH = 100  # rows that the model scores at a time


def warn(message: str) -> None:
    """Print a warning, apart from the results."""
    print(f"Warning: {message}", file=sys.stderr)


def read_csv(path: Path, encoding: str, wanted: list[str]) -> pd.DataFrame:
    """Read every cell as text. The separator and the header are those that show the most of the
    wanted columns."""
    text = path.read_text(encoding).removeprefix("\ufeff")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a text may be of any length
    folded = set(map(cells.fold, wanted))

    def rows(mark: str, strict: bool = False) -> Any:
        return csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True, strict=strict)

    tops = [(mark, at, row) for mark in ",;\t|" for at, row in enumerate(islice(rows(mark), 200))]
    if not tops:
        raise ValueError("the file is empty.")
    mark, start, header = max(tops, key=lambda top: len(folded & set(map(cells.fold, top[2]))))
    names, seen = [], Counter[str]()
    for place, cell in enumerate(header, 1):
        seen[name := cells.text(cell) or f"unnamed {place}"] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    columns_in(pd.DataFrame(columns=names), wanted)  # a wrong header is the first thing to say
    reader, width = rows(mark, strict=True), len(names)
    body = []
    for row in islice(reader, start + 1, None):
        if "".join(row[width:]).strip():
            raise ValueError(f"line {reader.line_num} has more cells than the header's {width}.")
        if len(row) > 1 or "".join(row).strip() or width == 1:  # an empty line is no row
            body.append(row[:width] + [""] * (width - len(row)))
    return pd.DataFrame(body, columns=names, dtype=object)


def read_arrays(path: Path) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the rows' inputs, and an .npz file's other arrays that have a value for each row."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError("this model takes arrays; give an .npy or .npz file.")
    loaded = np.load(path)
    arrays = {"inputs": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    if "inputs" not in arrays and len(arrays) != 1:
        raise ValueError("name the array of rows 'inputs'.")
    rows = arrays.pop("inputs") if "inputs" in arrays else arrays.popitem()[1]
    if not np.isfinite(rows.astype(np.float32)).all():
        raise ValueError("the inputs hold NaN or infinity.")
    others = {name: array.ravel() for name, array in arrays.items() if array.size == len(rows)}
    return rows, pd.DataFrame(others)


def encoding_for(about: Json, options: argparse.Namespace) -> Encoding:
    """Return the model's encoding, with the notation and the encoders that the options give."""
    encoding = Encoding.from_json(about)
    embeddings = []
    for embedding in encoding.embeddings:
        encoder = embedding.encoder
        if encoder.get("local"):
            encoder = encoder | {"folder": str(options.encoders / encoder["name"])}
            if not Path(encoder["folder"]).is_dir():
                raise ValueError(f"give the folder that holds {encoder['name']!r} as --encoders.")
        embeddings.append(replace(embedding, encoder=encoder))
    decimal = {"point": ".", "comma": ","}.get(options.decimal)
    encoding = encoding.in_notation(decimal, options.date_order)
    return replace(encoding, embeddings=tuple(embeddings))


def warn_of_cells(table: pd.DataFrame, encoding: Encoding) -> None:
    """Warn of empty rows, and of cells that the model reads as missing or as unseen."""
    if not encoding.features:
        return
    columns = encoding.among(table).values()
    if empty := np.all([cells.each(column, cells.text) == "" for column in columns], 0).sum():
        warn(f"{empty:,} row(s) are empty in all the model's columns, and are scored all the same.")
    for note in encoding.unknown(table):
        warn(f"{note}.")
    if encoding.unreadable(encoding.among(table)):
        warn("if the file writes numbers or dates otherwise, see --decimal and --date-order.")


def scores_of(inputs: Features, about: Json, program: Path) -> torch.Tensor:
    """Return the model's outputs, as (rows, outputs)."""
    model = torch.export.load(io.BytesIO(program.read_bytes())).module()
    scores = []
    for piece in in_pieces(inputs):
        rows = torch.tensor(piece, dtype=torch.float32).reshape(-1, *about["input_shape"])
        with torch.no_grad():
            scores += [model(batch).reshape(len(batch), -1) for batch in rows.split(BATCH)]
    return torch.cat(scores)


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


def results(folder: Path, options: argparse.Namespace) -> pd.DataFrame:
    """Read, encode and score the rows, and return the table to print."""
    about = json.loads((folder / "encoding.json").read_bytes())
    encoding = encoding_for(about, options)
    inputs: Features
    if encoding.block:
        rows, table = read_arrays(options.rows)
        inputs = encoding.of_array(rows)
    else:
        wanted = [*encoding.columns, *about.get("groups", {}).get("columns", ())]
        table = read_csv(options.rows, options.encoding, wanted)
        inputs = encoding.compactly(table, options.rows.parent)
        warn_of_cells(table, encoding)
    if not len(inputs):
        raise ValueError("there are no rows.")
    scores = scores_of(inputs, about, folder / "model.pt2")
    if quantity := about.get("quantity"):
        values = quantity["centre"] + quantity["scale"] * scores[:, 0].double().numpy()
        return pd.DataFrame({"prediction": values})
    if times := about.get("times"):
        risks = risks_of(scores.double().numpy(), len(times["ends"]))
        titles = [f"risk by {end:.10g}" for end in times["ends"]]
        return pd.DataFrame(risks.round(8), columns=titles)
    if not (classes := about["classes"]):
        return pd.DataFrame(scores.numpy()).rename(columns=lambda place: f"output {place + 1}")
    chosen = scores.argmax(1).numpy()
    if len(classes) == 2:
        threshold = about["threshold"] or 0
        if "groups" in about:
            threshold = group_thresholds(table, about, options.seed)
        chosen = ((scores[:, 1] - scores[:, 0]).double().numpy() > threshold).astype(int)
    columns = {"prediction": np.array(classes, object)[chosen]}
    if about["probabilities"]:
        for name, chances in zip(classes, scores.double().softmax(1).T, strict=True):
            columns[f"probability of {name}"] = chances.numpy().round(8)
    return pd.DataFrame(columns)


def main() -> None:
    """Run the command line. An error in the user's file ends it with one line of explanation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="a CSV file; for a model of arrays, .npy or .npz")
    parser.add_argument("--seed", type=int, help="makes thresholds by group repeatable")
    parser.add_argument("--encoding", default="utf-8", help="the file's, such as cp1252 or utf-16")
    unless = "the file's, if it differs from the `notation` in encoding.json"
    parser.add_argument("--decimal", choices=["point", "comma"], help=unless)
    parser.add_argument("--date-order", choices=["dmy", "mdy"], help=unless)
    holds = "the folder that holds the model's encoder, if that is not on the hub"
    parser.add_argument("--encoders", type=Path, default=Path(), help=holds)
    options = parser.parse_args()
    try:
        table = results(Path(__file__).resolve().parent, options)
    except UnicodeError:
        sys.exit(f"{options.rows} is not {options.encoding} text; try --encoding cp1252 or utf-16.")
    except csv.Error as error:
        sys.exit(f"Cannot score {options.rows}: {error}; look for a stray quote.")
    except (OSError, ValueError, LookupError, EOFError, BadZipFile, ImportError) as error:
        sys.exit(f"Cannot score {options.rows}: {error}")
    with suppress(BrokenPipeError):  # as after `| head`
        spreadsheet.write_csv(table, sys.stdout.buffer)  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
