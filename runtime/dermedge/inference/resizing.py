"""Frames to a member's square input. The whole frame is squeezed, whatever its aspect ratio.

Every pixel counts: whole boxes are averaged down to about twice the input's size, and a bicubic filter does the rest.
Pillow's `reducing_gap` does the same, but takes several times as long as the fast member itself.
"""

import math
from functools import lru_cache
from queue import Empty, SimpleQueue

import numpy as np

from dermedge.arrays import Array

BAND = 8  # output lines a matrix product: few zeros are multiplied, and BLAS stays on the calling thread
STRIP_VALUES = 320_000  # of the sums of rows at a time, so that they stay in the cache
MAX_BOX = 16  # 16 x 16 bytes add up within 16 bits


class _Scratch(dict[str, Array]):
    """Buffers by name. Fresh arrays would cost as much in page faults as all the arithmetic."""

    def __call__(self, name: str, dtype: type, *shape: int) -> Array:
        if len(self.get(name, ())) < (length := math.prod(shape)):
            self[name] = np.empty(length, dtype)
        return self[name][:length].reshape(shape)


_idle: SimpleQueue[_Scratch] = SimpleQueue()  # no more are made than threads resize at once


def resize(frame: Array, size: int) -> Array:
    if frame.strides[2] < 0:  # `bgr[..., ::-1]`, which NumPy would walk three bytes at a time
        return np.ascontiguousarray(resize(frame[..., ::-1], size)[..., ::-1])
    try:
        scratch = _idle.get_nowait()
    except Empty:
        scratch = _Scratch()
    square = _resize(frame, size, scratch)
    _idle.put(scratch)
    return square


def _resize(frame: Array, size: int, scratch: _Scratch) -> Array:
    height, width, _ = frame.shape
    tall = min(max(1, round(height / size / 2)), MAX_BOX)
    wide = min(2 ** max(0, (width // size).bit_length() - 2), MAX_BOX)
    planes = _box_sums(frame, tall, wide, scratch)
    shorter = scratch("shorter", np.float32, 3, size, planes.shape[2])
    for outputs, inputs, weights in _bands(height, tall, size):
        np.matmul(weights, planes[:, inputs], out=shorter[:, outputs])
    columns, square = shorter.reshape(3 * size, -1).T, scratch("square", np.float32, size, 3 * size)
    for outputs, inputs, weights in _bands(width, wide, size):
        np.matmul(weights, columns[inputs], out=square[outputs])
    square += 0.5
    channels = square.clip(0, 255, out=square).astype(np.uint8).reshape(size, 3, size)
    return np.stack([channels[:, channel].T for channel in range(3)], axis=2)


def _box_sums(frame: Array, tall: int, wide: int, scratch: _Scratch) -> Array:
    """A plane of sums for each channel. `wide` is a power of two."""
    height, width = frame.shape[0] // tall, frame.shape[1] // wide
    boxes = frame[: height * tall, : width * wide].reshape(height, tall, -1, 3)
    planes, lines = scratch("planes", np.float32, 3, height, width), -(-STRIP_VALUES // boxes[0, 0].size)
    for top in range(0, height, lines):
        strip = boxes[top : top + lines]
        rows = scratch("rows", np.uint16, len(strip), width * wide, 3)
        sums = np.add.reduce(strip, axis=1, dtype=np.uint16, out=rows).ravel()
        spare, reach = scratch("spare", np.uint16, len(sums)), 3
        while reach < 3 * wide:  # each pass doubles the pixels summed, over one flat run that NumPy vectorises
            sums, spare = np.add(sums[:-reach], sums[reach:], out=spare[: len(sums) - reach]), sums
            reach *= 2
        for channel, plane in enumerate(planes):
            plane[top : top + lines].reshape(-1)[:] = sums[channel :: 3 * wide]
    return planes


@lru_cache(maxsize=64)
def _bands(length: int, box: int, size: int) -> list[tuple[slice, slice, Array]]:
    """For one axis, the bands of the matrix that takes box sums to output pixels."""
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
    return bands
