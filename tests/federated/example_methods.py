"""The methods in examples/plugins/, which is no package."""

import runpy
from pathlib import Path

PLUGINS = Path(__file__).parents[2] / "examples" / "plugins"

GlobalAdapt = runpy.run_path(str(PLUGINS / "global_adapt.py"))["GlobalAdapt"]
LowPass = runpy.run_path(str(PLUGINS / "low_pass.py"))["LowPass"]
TopK = runpy.run_path(str(PLUGINS / "top_k.py"))["TopK"]
