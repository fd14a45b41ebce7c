"""How often a release refuses honest files of new rows, and how often it catches a spoilt column.

    python -m benchmarks.misfits FILE ROWS SETTINGS...

A model is released at ε = 1 from ROWS random rows of the table. The other rows are the new ones.
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fl_dp
from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.encoding.misfits import examine, examined_features
from fl_dp.tracking.models import read_model
from fl_dp.tracking.store import Store

DOZENS, SPOILT_DOZENS = 200, 5


def released(rows: pd.DataFrame, settings: list[str]) -> dict:
    """Train with secret noise, and return the content of model.json."""
    with TemporaryDirectory() as folder:
        uri = f"sqlite:///{Path(folder, 'runs.db')}"
        release = {"seed": None, "epsilon": 1, "nodes": 4, "tracking.uri": uri}
        run = fl_dp.run(release, *settings, data=rows)
        return read_model(Store.at(uri), run["run_id"].item())[0]


def spoilt(dozen: pd.DataFrame, encoding: Encoding, card: dict) -> dict[str, list[bool]]:
    """Spoil each column in each way that suits it, and tell whether that was refused."""
    refused = defaultdict(list)
    for feature in examined_features(encoding):
        column = dozen[feature.column]
        versions = {"empty": ""}
        if not isinstance(feature, Number):
            versions["other categories"] = column + "x"
        elif feature.reader == "number":
            values = feature.read(column)
            versions["-999"] = np.r_[-999, values[1:]]
            if np.nanmin(values, initial=np.inf) > 0 and len(set(values)) > 6:  # a measurement
                versions |= {"times 2.2": 2.2 * values, "times 12": 12 * values}
        for fault, cells in versions.items():
            rows = dozen.assign(**{feature.column: cells})
            refused[fault].append(bool(examine(Encoding((feature,)), rows, card).misfits))
    return refused


def main(path: str, count: str, *settings: str) -> None:
    table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="latin-1").sample(
        frac=1, random_state=0
    )
    stored, new = released(table[: int(count)], list(settings)), table[int(count) :]
    encoding, card = Encoding.from_json(stored["encoding"]), stored["card"]
    dozens = [new.sample(12, random_state=seed) for seed in range(DOZENS)]
    reasons = [examine(encoding, dozen, card).misfits for dozen in dozens]
    columns = Counter(reason.partition(":")[0] for of_dozen in reasons for reason in of_dozen)
    print(f"{len(encoding.columns)} columns; usual values released: {'usual' in card}")
    print(f"honest dozens refused: {sum(map(bool, reasons))} of {DOZENS} {dict(columns)}")
    print(f"all {len(new):,} new rows: {examine(encoding, new, card).misfits or 'accepted'}")
    caught: dict[str, list[bool]] = defaultdict(list)
    for dozen in dozens[:SPOILT_DOZENS]:
        for fault, refused in spoilt(dozen, encoding, card).items():
            caught[fault] += refused
    for fault, refused in caught.items():
        print(f"{fault}: {sum(refused)} of {len(refused)} refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
