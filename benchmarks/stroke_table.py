"""Write the stroke trial's 22 features and death at six months, for benchmarks that take a table.

python -m benchmarks.stroke_table stroke.csv [PATH of your own copy of the trial's file]
"""

import sys
from pathlib import Path

import yaml

from fl_dp.data.sources.stroke import Stroke

_PRESET = Path(__file__).parents[1] / "conf" / "dataset" / "stroke.yaml"


def main(file: str, path: str | None = None) -> None:
    """Write the patients whose outcome is known."""
    features = yaml.safe_load(_PRESET.read_text(encoding="utf-8"))["features"]
    table = Stroke(path=path, target="DEAD6M").read().dropna(subset="DEAD6M")
    table[[*features, "DEAD6M"]].astype({"DEAD6M": int}).to_csv(file, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:3])
