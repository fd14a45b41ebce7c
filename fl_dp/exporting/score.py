"""Score raw rows with the model in this script's folder, and print the results as CSV."""

import argparse
import csv
import io
import json
import sys
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch

from fl_dp import spreadsheet
from fl_dp.data.reading import cells

Json = dict[str, Any]  # encoding.json, or a part of it
BATCH = 100
DATES = "year", "month"


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def read_csv(path: Path, encoding: str, wanted: list[str]) -> pd.DataFrame:
    """Every cell as text. The separator and the header are those that show most wanted columns."""
    text, folded = path.read_text(encoding).removeprefix("\ufeff"), set(map(cells.fold, wanted))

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
    find_columns(names, wanted)
    body, reader, width = [], rows(mark, strict=True), len(names)
    for row in islice(reader, start + 1, None):
        if "".join(row[width:]).strip():
            raise ValueError(f"line {reader.line_num} has more cells than the header's {width}.")
        if len(row) > 1 or "".join(row).strip() or width == 1:  # an empty line is no row
            body.append(row[:width] + [""] * (width - len(row)))
    return pd.DataFrame(body, columns=names, dtype=object)


def read_arrays(path: Path, block: Json) -> tuple[np.ndarray, pd.DataFrame]:
    """The model's inputs, and an .npz file's other arrays that have a value for each row."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError("this model takes arrays; give an .npy or .npz file.")
    loaded = np.load(path)
    arrays = {"inputs": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    if "inputs" not in arrays and len(arrays) != 1:
        raise ValueError("name the array of rows 'inputs'.")
    rows = arrays.pop("inputs") if "inputs" in arrays else arrays.popitem()[1]
    if list(rows.shape[1:]) != block["shape"]:
        raise ValueError(f"the model takes rows of shape {block['shape']}; found {rows.shape}.")
    flat = rows.reshape(len(rows), np.prod(block["shape"])).astype(np.float32)
    if not np.isfinite(flat).all():
        raise ValueError("the inputs hold NaN or infinity.")
    others = {name: array.ravel() for name, array in arrays.items() if array.size == len(rows)}
    return (flat - block["centre"]) / block["scale"], pd.DataFrame(others)


def find_columns(names: list[str], wanted: list[str]) -> list[str]:
    """Each wanted column's name among `names`: the same, or else that in another letter case."""
    given = {cells.fold(name): name for name in names} | {name: name for name in names}
    found = {name: given.get(name, given.get(cells.fold(name))) for name in wanted}
    if missing := [name for name in found if found[name] is None]:
        raise ValueError(f"the rows lack the column(s) {', '.join(map(repr, missing))}.")
    return [str(found[name]) for name in wanted]


def read_numbers(column: pd.Series, feature: Json, options: argparse.Namespace) -> np.ndarray:
    reader, notation = feature["reader"], feature["notation"]
    if reader == "digits":
        return cells.each(column, cells.first_digits, float)
    if reader in DATES:
        years = cells.years(column, (options.date_order or notation[:3]) + notation[3:])
        return years if reader == "year" else np.floor(years % 1 * 12 + 1e-6) + 1
    values = cells.numbers(column, {"point": ".", "comma": ","}.get(options.decimal) or notation)
    return {"number": values, "log": np.sign(values) * np.log1p(np.abs(values))}[reader]


def encode(table: pd.DataFrame, features: list[Json], options: argparse.Namespace) -> np.ndarray:
    """The model's inputs, as (rows, inputs)."""
    parts, notes = [], {}
    names = find_columns(list(table), [feature["column"] for feature in features])
    for feature, name in zip(features, names, strict=True):
        column = table[name]
        if "reader" in feature:
            values = read_numbers(column, feature, options)
            held = values.clip(feature["low"], feature["high"])
            parts.append(np.nan_to_num((held - feature["centre"]) / feature["scale"]))
            if feature["flags_missing"]:
                parts.append(np.isnan(values))
            for hat in np.eye(len(knots := feature.get("knots", ()))):
                parts.append(np.nan_to_num(np.interp(held, knots, hat)))
            odd, fate = np.isnan(values) & cells.filled(column), "unreadable, and count as missing"
            fate += "; see --date-order" if feature["reader"] in DATES else "; see --decimal"
        else:
            spelt, count = cells.each(column, cells.name), len(feature["values"])
            places = pd.Index(feature["values"], dtype=object).get_indexer(spelt)
            one_hot = np.zeros((len(table), count + 1), np.float32)
            one_hot[np.arange(len(table)), places] = 1  # -1, for any other value, is the last place
            if len(shares := np.array(feature["shares"])):
                one_hot[:, :-1] = (one_hot[:, :-1] - shares) / np.sqrt(shares * (1 - shares))
            parts.append(one_hot)
            odd, fate = (places < 0) & (spelt != ""), "none of the model's categories"
        if odd.any():
            notes[name] = f"{odd.sum():,} cell(s), such as {column[odd].iloc[0]!r}, are {fate}."
    if not features:
        return np.zeros((len(table), 0), np.float32)
    if empty := np.all([cells.each(table[name], cells.text) == "" for name in names], 0).sum():
        warn(f"{empty:,} row(s) are empty in all the model's columns, and are scored all the same.")
    for name, note in notes.items():
        warn(f"column {name!r}: {note}")
    return np.column_stack([part.astype(np.float32) for part in parts])


def embed(items: list[Any], embedding: Json, options: argparse.Namespace) -> np.ndarray:
    """The inputs for texts, or for images' paths or arrays."""
    from fl_dp.data.encoding import encoders

    encoder = embedding["encoder"]
    if encoder.get("local"):
        encoder = encoder | {"folder": str(options.encoders / encoder["name"])}
        if not Path(encoder["folder"]).is_dir():
            raise ValueError(f"give the folder that holds {encoder['name']!r} as --encoders.")
    vectors = encoders.encode(encoder, items)
    return (vectors - embedding["centre"]) / embedding["scale"] * vectors.any(axis=1, keepdims=True)


def items_of(table: pd.DataFrame, embedding: Json, folder: Path) -> list[str]:
    column = table[find_columns(list(table), [embedding["column"]])[0]]
    texts = [text if cells.name(text) else "" for text in cells.each(column, cells.text)]
    if embedding["encoder"]["kind"] != "image":
        return texts
    return [text and str(folder / text.replace("\\", "/")) for text in texts]


def scores_of(inputs: np.ndarray, about: Json, program: Path) -> torch.Tensor:
    """The model's outputs, as (rows, outputs)."""
    if norm := about["row_norm"]:
        lengths = np.linalg.norm(inputs.astype(float), axis=1, keepdims=True) * (1 + 1e-6)
        inputs = inputs * (norm / np.maximum(lengths, norm))
    rows = torch.tensor(inputs, dtype=torch.float32).reshape(-1, *about["input_shape"])
    model = torch.export.load(io.BytesIO(program.read_bytes())).module()
    with torch.no_grad():
        return torch.cat([model(batch).reshape(len(batch), -1) for batch in rows.split(BATCH)])


def group_thresholds(table: pd.DataFrame, groups: Json, seed: int | None) -> np.ndarray:
    """Each row's threshold, drawn by its group's rule. A row of an unknown group gets 0."""
    rules, columns = groups["rules"], find_columns(list(table), groups["columns"])
    if not columns:
        raise ValueError("the model has thresholds by group, but names no columns that make them.")
    table = table[columns].set_axis(columns := groups["columns"], axis=1)
    for name, band in groups.get("bands", {}).items():
        values = cells.any_numbers(table[name])
        inside = np.array(band["names"], object)[np.searchsorted(band["cuts"], values, "right")]
        table[name] = np.where(np.isnan(values), "", inside)
    words = {word for name in rules for word in name.split(" and ")}
    folded = {cells.fold(name): rule for name, rule in rules.items()}

    def spelling(cell: object) -> str:
        text = cells.text(cell) if cells.name(cell) or cells.text(cell) in words else "(missing)"
        quoted = len(columns) > 1 and (" and " in f" {text} " or '"' in text)
        return json.dumps(text, ensure_ascii=False) if quoted else text

    names = map(" and ".join, zip(*(cells.each(table[c], spelling) for c in columns), strict=True))
    coins = np.random.default_rng(seed).random(len(table))
    thresholds, unknown = np.zeros(len(table)), 0
    for row, (name, coin) in enumerate(zip(names, coins, strict=True)):
        if not (rule := rules.get(name) or folded.get(cells.fold(name))):
            unknown += 1
        elif coin < rule["chance_above_low"]:
            thresholds[row] = rule["low"]
        else:
            thresholds[row] = rule["middle" if coin < rule["chance_above_middle"] else "high"]
    if unknown:
        warn(f"{unknown:,} row(s) are of no group that has thresholds, and get the threshold 0.")
    return thresholds


def results(folder: Path, options: argparse.Namespace) -> pd.DataFrame:
    about = json.loads((folder / "encoding.json").read_bytes())
    classes, groups = about["classes"], about.get("groups")
    embeddings = about.get("embeddings", [])
    if block := about.get("block"):
        inputs, table = read_arrays(options.rows, block)
        if embeddings:
            images = (inputs * block["scale"] + block["centre"]).reshape(-1, *block["shape"])
            inputs = embed(list(images), embeddings[0], options)
        table = cells.without_marks(table, about.get("missing", {}))
    else:
        wanted = [part["column"] for part in about["features"] + embeddings]
        wanted += groups["columns"] if groups else []
        table = read_csv(options.rows, options.encoding, wanted)
        table = cells.without_marks(table, about.get("missing", {}))
        encoded = (embed(items_of(table, e, options.rows.parent), e, options) for e in embeddings)
        inputs = np.hstack([encode(table, about["features"], options), *encoded])
    if not len(inputs):
        raise ValueError("there are no rows.")
    scores = scores_of(inputs, about, folder / "model.pt2")
    if quantity := about.get("quantity"):
        values = quantity["centre"] + quantity["scale"] * scores[:, 0].double().numpy()
        return pd.DataFrame({"prediction": values})
    if times := about.get("times"):
        risks = 1 - (-scores.double()).sigmoid().cumprod(1).numpy()
        return pd.DataFrame(
            risks.round(8), columns=[f"risk by {end:.10g}" for end in times["ends"]]
        )
    if not classes:
        return pd.DataFrame(scores.numpy()).rename(columns=lambda place: f"output {place + 1}")
    chosen = scores.argmax(1).numpy()
    if len(classes) == 2:
        above = group_thresholds(table, groups, options.seed) if groups else about["threshold"] or 0
        chosen = 1 * ((scores[:, 1] - scores[:, 0]).double().numpy() > above)
    columns = {"prediction": np.array(classes, object)[chosen]}
    if about["probabilities"]:
        for name, chances in zip(classes, scores.double().softmax(1).T, strict=True):
            columns[f"probability of {name}"] = chances.numpy().round(8)
    return pd.DataFrame(columns)


def main() -> None:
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
