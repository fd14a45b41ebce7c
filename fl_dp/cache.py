"""The folder for what can be fetched or worked out again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("FL_DP_CACHE") or user_cache_path("fl_dp"))
