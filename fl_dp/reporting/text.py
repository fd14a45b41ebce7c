"""Small pieces of a report's sentences and file names."""

from collections.abc import Sequence


def joined(*parts: str, separator: str = ", ") -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def numbered(name: str, number: int) -> str:
    """The file name of one of a series: `name`, `name_2`, `name_3` and so on."""
    return name if number == 1 else f"{name}_{number}"


def capitalised(text: str) -> str:
    """With a capital first letter, and the rest as it is."""
    return text[:1].upper() + text[1:]


def listed(parts: Sequence[str], word: str = "and") -> str:
    """Such as "a, b and c"."""
    return joined(joined(*parts[:-1]), *parts[-1:], separator=f" {word} ")
