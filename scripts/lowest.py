"""Print the lowest version that pyproject.toml allows of each dependency, as pip's constraints."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = (
    line
    for name, own in project["optional-dependencies"].items()
    if not name.startswith("peers")
    for line in own
)
for line in (*project["dependencies"], *extras):
    if found := re.match(r"([\w-]+)(\[\w+\])?>=([\d.]+)", line):
        print(f"{found[1]}=={found[3]}")
