"""Finds the user's YAML files that an option is composed from, for its runs to store."""

from pathlib import Path

from hydra.types import RunMode

from fl_dp.config import COMPONENTS, CONF
from fl_dp.config.composing.composer import Composer


def option_files(composer: Composer, group: str, option: str) -> dict[str, Path]:
    """Return an option's file and those in its defaults list, as far as they are the user's.

    Each is named by its place in its folder of settings, such as "algorithm/mine.yaml".
    """
    sources = composer.loader.get_sources()
    folders = [Path(source.path) for source in sources if source.scheme() == "file"]

    def users_file(place: str) -> Path | None:
        home = next((folder for folder in folders if (folder / place).is_file()), CONF)
        return None if home.resolve() == CONF.resolve() else home / place

    if not users_file(f"{group}/{option}.yaml"):
        return {}
    choice = f"{group}={option}" if group in COMPONENTS else f"+{group}={option}"
    defaults = composer.loader.compute_defaults_list("config", [choice], RunMode.MULTIRUN).defaults
    places = (f"{str(entry.config_path).removesuffix('.yaml')}.yaml" for entry in defaults)
    return {place: file for place in places if (file := users_file(place))}
