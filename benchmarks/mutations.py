"""Edits to a valid input, which the fuzzer's bytes choose. With no bytes left, nothing is changed."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from atheris import FuzzedDataProvider

from dermedge.arrays import Array

NUMBERS = 0, 1, -1, 2, 129, 32_768, 2**31, 2**53 + 1, 2**64 - 1, 0.5, 1e-45, 9e11, 1e39, 1e308, np.inf, np.nan
TEXTS = "", " a", "A", "\0", "\x1b[2J", "\u202e", "ß" * 100, "\ufdfa" * 99, "0" * 64, "F64", "BF16", "x" * 900_000
SLOW_TO_NORMALISE = "\u0301" * 200_000 + "\u0316" * 200_000
ATOMS = *NUMBERS, *TEXTS, SLOW_TO_NORMALISE, None, True, b"", b"\xff" * 64, [], {}
SNIPPETS = b"\xff" * 8, bytes(4), b"\xdd\xff\xff\xff\xff", b'"\\ud800"', b"9" * 5000, b"[" * 50_000, b"\x91" * 50_000
DTYPES = "f2", "f4", "f8", "i1", "u1", "i8", "u8", "?", "c8"


class Editor:
    def __init__(self, data: bytes) -> None:
        self._data = FuzzedDataProvider(data)

    def below(self, limit: int) -> int:
        return self._data.ConsumeIntInRange(0, limit - 1)

    def pick(self, choices: Any) -> Any:
        return (choices := list(choices))[self.below(len(choices))]

    def times(self) -> range:
        """Most often none, so that an edit in one layer gets through the others."""
        return range(self.pick([0, 0, 0, 0, 1, 1, 1, 3]))

    def bytes(self, data: bytes) -> bytes:
        for _ in self.times():
            at = self.below(len(data) + 1)
            at = self.pick([at, at % 300, max(0, len(data) - at % 900)])  # headers, and a zip file's directory
            new = self.pick([self._data.ConsumeBytes(1), self._data.ConsumeBytes(self.below(9)), self.pick(SNIPPETS)])
            data = data[:at] + new + data[at + self.pick([len(new), len(new), len(new), 0, 1, len(data)]) :]
        return data

    def tree(self, value: Any) -> Any:
        """Of dictionaries and lists."""
        holder = [copy.deepcopy(value)]
        for _ in self.times():
            parent, key = self.pick(places := list(_places(holder)))
            old, (other, at) = parent[key], self.pick(places)
            match self.below(6):
                case 0 if parent is not holder:
                    del parent[key]
                case 1:
                    parent[key] = copy.deepcopy(other[at])
                case 2 if isinstance(old, list) and len(repr(old)) < 5000:
                    parent[key] = old * self.pick([2, 17, 129])
                case 2 if isinstance(old, dict):
                    old[self.pick(TEXTS)] = copy.deepcopy(other[at])
                case 3 if isinstance(old, bytes):
                    parent[key] = self.bytes(old)
                case 3 if isinstance(old, str):
                    parent[key] = self._data.ConsumeUnicodeNoSurrogates(self.below(12))
                case 3 if isinstance(old, int):
                    parent[key] = self.below(300)
                case _:
                    parent[key] = copy.copy(self.pick(ATOMS))
        return holder[0]

    def tensor(self, tensor: Array) -> Array:
        with np.errstate(all="ignore"):
            match self.below(4):
                case 0:
                    return self.pick([tensor[1:], tensor[..., 1:], tensor[:0], tensor[None], tensor.ravel(), tensor.T])
                case 1:
                    return tensor.astype(self.pick(DTYPES))
                case 2:
                    return np.full(tensor.shape, float(self.pick(NUMBERS))).astype(self.pick(DTYPES))
            tensor = tensor.astype(np.float64)
            with suppress(IndexError):
                tensor.flat[self.below(tensor.size + 1)] = self.pick(NUMBERS)
            return tensor


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(node) if isinstance(node, dict) else range(min(len(node), 20)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
