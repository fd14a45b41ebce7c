"""A SQLite store's address, which is a URL, and the file that it names."""

from pathlib import Path
from urllib.parse import unquote

SQLITE = "sqlite:///"
_ESCAPES = str.maketrans({"%": "%25", "?": "%3F"})


def file_of(uri: str) -> Path:
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0]))


def absolute(uri: str) -> str:
    """With its options kept. People paste paths, so a folder that exists is taken as spelt."""
    path = uri.removeprefix(SQLITE)
    folders = (path[: end + 1] for end, symbol in enumerate(path) if symbol == "/")
    spelt = max((each for each in folders if Path(each).expanduser().is_dir()), key=len, default="")
    uri = SQLITE + spelt.translate(_ESCAPES) + path.removeprefix(spelt)
    _, mark, options = uri.partition("?")
    return SQLITE + str(file_of(uri).expanduser().resolve()).translate(_ESCAPES) + mark + options
