"""Where the evidence for a class lies.

A feature is the square root of a sum over positions, and a logit is linear in the features. So the lead of one class
over the others splits exactly into a term for each position, with no gradient needed.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from dermedge.arrays import Array

SIDE = 64


def evidence(maps: Sequence[Array], centre: Array, weights: Array) -> list[Array]:
    """The terms by position, which all sum to `weights @ (features - centre)`.

    `maps` has two arrays for each tap: its activations, channels x side x side, and their shares in pooling.
    """
    taps, windows = maps[::2], maps[1::2]
    ends = np.cumsum([len(tap) for tap in taps])[:-1]
    terms = []
    for tap, window, usual, gains in zip(taps, windows, np.split(centre, ends), np.split(weights, ends), strict=True):
        # features - centre = (features² - centre²) / (features + centre), and features² is a sum over positions.
        slopes = gains / (np.sqrt(np.tensordot(tap, window)) + usual + 1e-9)
        terms.append((np.tensordot(slopes, tap, 1) - slopes @ usual**2) * window)
    return terms


def draw(terms: Sequence[Array], field: tuple[slice, slice], shape: Sequence[int]) -> Array:
    """The positive part of the terms' sum, scaled to 0..1, and put where `field` lies in a frame of that shape."""
    rows, columns = (
        slice(*(round(end * SIDE / length) for end in span.indices(length)[:2]))
        for span, length in zip(field, shape, strict=False)
    )
    heat = np.zeros((SIDE, SIDE), np.float32)
    for own in terms:
        density = Image.fromarray((own * own.size).astype(np.float32))
        heat[rows, columns] += np.asarray(density.resize(heat[rows, columns].shape[::-1], Image.Resampling.BICUBIC))
    return heat.clip(0) / max(float(heat.max()), 1e-9)
