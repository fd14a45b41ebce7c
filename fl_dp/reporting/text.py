"""Small pieces of a report's sentences and file names."""

from collections.abc import Iterable, Sequence

_MOST_LISTED = 12
_MOST_NAMED = 3


def joined(*parts: str, separator: str = ", ") -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 site" or "1,200 sites"."""
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def numbered(name: str, number: int) -> str:
    """Name one file of a series: `name`, `name_2`, `name_3` and so on."""
    return name if number == 1 else f"{name}_{number}"


def capitalised(text: str) -> str:
    """Make the first letter a capital, and leave the rest as it is."""
    return text[:1].upper() + text[1:]


def listed(parts: Sequence[str], word: str = "and") -> str:
    """Write a list as a sentence would, such as "a, b and c"."""
    all_but_last = joined(*parts[:-1])
    return joined(all_but_last, *parts[-1:], separator=f" {word} ")


def some_of(parts: Iterable[str], word: str = "or") -> str:
    """List the distinct parts as a sentence would. Of many, the last are only counted."""
    distinct = list(dict.fromkeys(parts))
    if len(distinct) > _MOST_LISTED:
        kept = distinct[: _MOST_LISTED - 1]
        distinct = [*kept, plural(len(distinct) - len(kept), "other")]
    return listed(distinct, word)


def where(names: Sequence[str], total: int) -> str:
    """Say which of so many settings are meant: by name if that is short, or else by a count."""
    is_short = len(names) <= _MOST_NAMED and not any(", " in name for name in names)
    if total > 1 and not is_short:
        share = "all" if len(names) == total else f"{len(names):,} of"
        return f"in {share} {plural(total, 'setting')}"
    phrases = {"no DP": "without DP", "": "overall"}
    return listed([phrases.get(name, f"with {name}") for name in names])


def further_settings(count: int) -> list[str]:
    """Say that a section leaves out so many settings. There is no sentence if it leaves none."""
    return [f"{plural(count, 'further setting')} can be chosen with --rows."] if count > 0 else []
