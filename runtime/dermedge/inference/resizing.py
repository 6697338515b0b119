"""Frames to a member's square input. The whole frame is squeezed, whatever its aspect ratio.

Every pixel counts: whole boxes are averaged down to about twice the input's size, and a bicubic filter does the rest.
Pillow's `reducing_gap` does the same, but takes several times as long as the fast member itself.
"""

from functools import lru_cache

import numpy as np

from dermedge.arrays import Array

BAND = 8  # output lines a matrix product: few zeros are multiplied, and BLAS stays on the calling thread
STRIPS = 64  # rows of boxes at a time, which stay in the cache


def resize(frame: Array, size: int) -> Array:
    if frame.strides[2] < 0:  # `bgr[..., ::-1]`, which NumPy would walk three bytes at a time
        return np.ascontiguousarray(resize(frame[..., ::-1], size)[..., ::-1])
    (tall, down), (wide, across) = _plan(frame.shape[0], size), _plan(frame.shape[1], size)
    height, width = frame.shape[0] // tall, frame.shape[1] // wide
    strips = frame[: height * tall, : width * wide].reshape(height, tall, -1, 3)
    planes = np.empty((height, 3, width), np.float32)
    for top in range(0, height, STRIPS):
        rows = np.add.reduce(strips[top : top + STRIPS], axis=1, dtype=np.uint16).astype(np.float32)
        np.matmul(
            _channel_sums(wide), rows.reshape(-1, width, 3 * wide).transpose(0, 2, 1), out=planes[top : top + STRIPS]
        )
    shorter = np.empty((size, 3 * width), np.float32)
    for outputs, inputs, weights in down:
        np.matmul(weights, planes[inputs].reshape(-1, 3 * width), out=shorter[outputs])
    columns, square = shorter.reshape(3 * size, width).T, np.empty((size, 3 * size), np.float32)
    for outputs, inputs, weights in across:
        np.matmul(weights, columns[inputs], out=square[outputs])
    square += 0.5
    pixels = square.clip(0, 255, out=square).astype(np.uint8)
    return np.ascontiguousarray(pixels.reshape(size, size, 3).transpose(1, 0, 2))


@lru_cache(maxsize=64)
def _channel_sums(wide: int) -> Array:
    return np.tile(np.eye(3, dtype=np.float32), wide)


@lru_cache(maxsize=64)
def _plan(length: int, size: int) -> tuple[int, list[tuple[slice, slice, Array]]]:
    """For one axis: the box, and the bands of the matrix that takes box sums to output pixels."""
    box = min(max(1, round(length / size / 2)), 256)  # 256 bytes add up within 16 bits
    step = length / box / size
    reach = max(step, 1)
    bands = []
    for first in range(0, size, BAND):
        centres = (np.arange(first, min(first + BAND, size)) + 0.5) * step - 0.5
        start = max(0, int(np.ceil(centres[0] - 2 * reach)))
        stop = min(length // box, int(centres[-1] + 2 * reach) + 1)
        x = np.abs(np.arange(start, stop) - centres[:, None]) / reach
        weights = np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, (1 - x) / 2 * (x - 2) ** 2 * (x < 2))
        weights /= weights.sum(axis=1, keepdims=True) * box
        bands.append((slice(first, first + BAND), slice(start, stop), weights.astype(np.float32)))
    return box, bands
