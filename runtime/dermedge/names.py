"""Names that people type. Spellings that differ only in letter case, spacing or Unicode form are one name."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache

from dermedge.errors import LabelError

MAX_NAME_LENGTH = 100
MAX_CLASSES = 128


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split())


@lru_cache(maxsize=1024)  # a few class names, asked about for every case
def identity(name: str) -> str:
    return tidy(name).casefold()


def checked(name: str, what: str = "a class name") -> str:
    """The tidy form of a name that is fit to store and print."""
    name = tidy(name)
    # Joiners are not printable, but Persian and Indic spelling needs them.
    visible = name.replace("\u200c", "").replace("\u200d", "")
    if not visible or len(name) > MAX_NAME_LENGTH or not visible.isprintable():
        raise LabelError(f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters, not {name[:120]!r}")
    return name


def resolve(name: str, aliases: Mapping[str, str]) -> str:
    """The class that a name stands for. The keys of `aliases` are identities."""
    return aliases.get(identity(name), name) if aliases else name


def by_identity(aliases: Mapping[str, str]) -> dict[str, str]:
    """Aliases as people write them, made ready for `resolve`."""
    return {identity(alias): name for alias, name in aliases.items()}


def among(name: str, classes: Iterable[str]) -> bool:
    return identity(name) in map(identity, classes)


def positions(names: Iterable[str], classes: Iterable[str]) -> list[int]:
    """Where each name stands among the classes, or -1."""
    index = {identity(name): position for position, name in enumerate(classes)}
    return [index.get(identity(name), -1) for name in names]


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Each name once, in its first spelling."""
    first: dict[str, str] = {}
    for name in dict.fromkeys(names):
        first.setdefault(identity(name), name)
    return tuple(first.values())
