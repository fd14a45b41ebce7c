"""Finds the user's YAML files that an option is composed from, for its runs to store."""

from functools import lru_cache
from pathlib import Path

from hydra.types import RunMode

from fl_dp.config import COMPONENTS, CONF
from fl_dp.config.composing.composer import Composer


def option_files(composer: Composer, group: str, option: str) -> dict[str, Path]:
    """Return an option's file and those in its defaults list, as far as they are the user's.

    Each is named by its place in its folder of settings, such as "algorithm/mine.yaml".
    """
    folders = _search_path(composer)

    def users_file(place: str) -> Path | None:
        home = next((folder for folder in folders if (folder / place).is_file()), CONF)
        return None if home.resolve() == CONF.resolve() else home / place

    if not users_file(f"{group}/{option}.yaml"):
        return {}
    choice = f"{group}={option}" if group in COMPONENTS else f"+{group}={option}"
    overrides = [choice, *composer.overrides]
    defaults = composer.loader.compute_defaults_list("config", overrides, RunMode.MULTIRUN).defaults
    places = (f"{str(entry.config_path).removesuffix('.yaml')}.yaml" for entry in defaults)
    return {place: file for place in places if (file := users_file(place))}


@lru_cache(maxsize=1)
def _search_path(composer: Composer) -> list[Path]:
    """Return the folders in which Hydra looks for a file, in its order."""
    if not composer.overrides:
        sources = composer.loader.get_sources()
        return [Path(source.path) for source in sources if source.scheme() == "file"]
    # Only a composed config shows what hydra.searchpath has added.
    config = composer.loader.load_configuration("config", composer.overrides, RunMode.MULTIRUN)
    sources = config.hydra.runtime.config_sources
    return [Path(source.path) for source in sources if source.schema == "file"]
