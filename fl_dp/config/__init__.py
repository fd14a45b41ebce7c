"""From overrides and YAML files to checked jobs. This is the only package that knows Hydra."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# The groups whose options each name a class, and so build a part of a job.
COMPONENTS = (
    "dataset",
    "encoder",
    "partition",
    "mechanism",
    "trust",
    "model",
    "algorithm",
    "constraint",
    "audit",
    "decision",
    "metrics",
    "tune",
)
GROUPS = (*COMPONENTS, "experiment")
GRIDS = ("epsilon", "nodes", "rounds")  # each takes numbers, or the name of a file of them
