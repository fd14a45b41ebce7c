"""Small pieces of a report's sentences and file names."""


def joined(*parts: str, separator: str = ", ") -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def numbered(name: str, number: int) -> str:
    """The file name of one of a series: `name`, `name_2`, `name_3` and so on."""
    return name if number == 1 else f"{name}_{number}"
