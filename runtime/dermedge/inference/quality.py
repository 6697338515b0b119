"""Frames that cannot support a diagnosis, judged on the fast member's input and so at one scale for any camera."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dermedge.arrays import Array


class Quality(NamedTuple):
    """More is better in each. The defaults are limits just outside what HAM10000's and PAD-UFES-20's images show."""

    brightness: float = 90  # that a tenth of the frame reaches in some channel
    unclipped: float = 0.5  # the share of the frame whose green is below 250
    contrast: float = 2  # the standard deviation between blocks
    detail: float = 0.019  # against brightness, so that dark skin is not taken for blur
    fineness: float = 0.185  # fine detail against coarse


FLAW_OF = ("dark", "overexposed", "empty", "blurred", "blurred")  # for each field
FLAWS = tuple(dict.fromkeys(FLAW_OF))

_DIRECTIONS, _STEPS = ((0, 1), (1, 0), (1, 1), (1, -1)), (1, 2, 4)
_DIAGONAL = np.array([1, 1, 0.82, 0.82])  # how much less fine a sharp image is along each
_BLOCKS = 8


def flaw(pixels: Array, limits: Quality) -> str | None:
    return next(
        (name for name, value, limit in zip(FLAW_OF, measure(pixels), limits, strict=True) if value < limit), None
    )


def measure(pixels: Array) -> Quality:
    sparse = pixels[2::4, 2::4]
    brightest = np.maximum(np.maximum(sparse[..., 0], sparse[..., 1]), sparse[..., 2]).ravel()
    brightness = np.partition(brightest, rank := len(brightest) * 9 // 10)[rank]
    unclipped = np.count_nonzero(sparse[..., 1] < 250) / len(brightest)

    positions, differences = _samples(len(pixels))
    green = pixels[..., 1].astype(np.float32).take(positions, mode="clip")  # all are in range; this skips the check
    blocks = green[0].reshape(_BLOCKS**2, -1).mean(axis=1)
    bends = differences @ green
    fine, middle, coarse = np.einsum("ij,ij->i", bends, bends).reshape(len(_STEPS), -1) / bends.shape[1]
    # Sensor noise adds about the same at every step, so it cancels here. A shaken frame fails in one direction.
    detail = np.maximum(middle - 1.15 * fine, 0)
    fineness = detail / np.maximum(coarse - middle, 1e-3) / _DIAGONAL
    level = float(blocks.sum()) / len(blocks)
    contrast = (float((blocks - level) @ (blocks - level)) / len(blocks)) ** 0.5
    return Quality(
        float(brightness), unclipped, contrast, float(detail.min()) ** 0.5 / (level + 1), float(fineness.min())
    )


@lru_cache(maxsize=4)
def _samples(size: int) -> tuple[Array, Array]:
    """Where to read green values, block by block, and the matrix that takes them to second differences.

    They cover the middle only: the edge of a vignette is sharp in any frame.
    """
    line = np.linspace(0.15 * size, 0.85 * size - 1, 5 * _BLOCKS).round().astype(int).reshape(_BLOCKS, -1)
    centres = (line[:, None, :, None] * size + line[None, :, None, :]).ravel()
    shifts = np.array([step * (down * size + across) for step in _STEPS for down, across in _DIRECTIONS])
    differences = np.hstack([np.full((len(shifts), 1), 2), -np.eye(len(shifts)), -np.eye(len(shifts))])
    return np.concatenate([[0], shifts, -shifts])[:, None] + centres, differences.astype(np.float32)
