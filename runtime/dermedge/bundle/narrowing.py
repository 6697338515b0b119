"""A head's matrices in fewer bytes. The host rounds them before its gate; storing them then loses nothing."""

from typing import Literal, NamedTuple

import numpy as np

from dermedge.arrays import Array

HeadBits = Literal[8, 16]


class Stepped(NamedTuple):
    """Each further row as its difference from the first, since classes share most of a mean."""

    first: Array  # float16
    steps: Array  # float32, one for each further row
    levels: Array  # int8

    @classmethod
    def near(cls, matrix: Array) -> "Stepped":
        first = matrix[0].astype(np.float16)
        differences = matrix[1:] - first
        # Powers of two, and a little headroom, so that a rounded matrix gives the same steps again.
        steps = np.ldexp(np.float32(1), np.frexp(np.abs(differences).max(axis=1) / 127.25)[1])
        return cls(first, steps, np.rint(differences / steps[:, None]).astype(np.int8))

    @property
    def matrix(self) -> Array:
        return np.vstack([self.first, self.first + self.steps[:, None] * self.levels])


def rounded(matrix: Array, bits: HeadBits) -> Array:
    return Stepped.near(matrix).matrix if bits == 8 else matrix.astype(np.float16).astype(np.float32)


def narrowest(matrix: Array) -> Stepped | Array:
    """The smallest form that holds exactly these values."""
    with np.errstate(all="ignore"):  # what a form cannot hold compares unequal
        if np.array_equal((stepped := Stepped.near(matrix)).matrix, matrix):
            return stepped
        return halves if np.array_equal(halves := matrix.astype(np.float16), matrix) else matrix
