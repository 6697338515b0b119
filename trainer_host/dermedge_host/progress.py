"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], doing: str, total: int, unit: str = "image") -> Iterable[Item]:
    # A log file gets a line now and then, instead of ten a second.
    return tqdm(items, doing, total, unit=unit, mininterval=0.1 if sys.stderr.isatty() else 10)
