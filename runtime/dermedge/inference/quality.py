"""Frames that cannot support a diagnosis, judged on the fast member's input and so at one scale for any camera."""

import numpy as np

from dermedge.arrays import Array

FLAWS = ("dark", "overexposed", "empty", "blurred")

# Each limit lies just outside what the HAM10000 and PAD-UFES-20 training images show.
DARK = 50  # nine tenths of the frame are darker in every channel
CLIPPED = 250  # half of the frame has at least this much green, the last channel but one to clip on skin
MIN_CONTRAST = 2.0  # standard deviation between blocks
MIN_DETAIL = 0.016  # fine detail against brightness, so that dark skin is not taken for blur
MIN_FINENESS, MAX_FINENESS = 0.22, 0.92  # fine detail against coarse; noise alone gives 1
BLOCKS = 8


def flaw(pixels: Array, enlarged: bool) -> str | None:
    """Why a square input is unusable, as one of FLAWS. One that was `enlarged` is always soft, and no flaw."""
    sparse = pixels[2::4, 2::4]
    brightest = np.maximum(np.maximum(sparse[..., 0], sparse[..., 1]), sparse[..., 2])
    if np.count_nonzero(brightest >= DARK) < 0.1 * brightest.size:
        return "dark"
    if np.count_nonzero(sparse[..., 1] >= CLIPPED) > 0.5 * brightest.size:
        return "overexposed"
    block = len(pixels) * 3 // 4 // BLOCKS  # the middle only: the edge of a vignette is sharp in any frame
    start = (len(pixels) - block * BLOCKS) // 2
    green = pixels[start : start + block * BLOCKS, start : start + block * BLOCKS, 1].astype(np.float32)
    means = green.reshape(BLOCKS, block, -1).sum(axis=1).reshape(-1, block).sum(axis=1) / block**2
    if means.std() < MIN_CONTRAST:
        return "empty"
    if enlarged:
        return None
    fine, coarse = _detail(green, 1), _detail(green, 3)
    if fine < MIN_DETAIL * means.mean() or fine < MIN_FINENESS * coarse:
        return "blurred"
    return "empty" if fine > MAX_FINENESS * coarse and means.std() < fine else None


def _detail(plane: Array, step: int) -> float:
    """The mean size of the Laplacian between pixels `step` apart."""
    inner, before, after = slice(step, -step), slice(None, -2 * step), slice(2 * step, None)
    around = plane[before, inner] + plane[after, inner] + plane[inner, before] + plane[inner, after]
    return float(np.abs(4 * plane[inner, inner] - around).sum()) / around.size
