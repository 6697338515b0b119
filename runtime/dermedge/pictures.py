"""Frames and heat maps as files that a browser shows."""

import io

import numpy as np
from PIL import Image

from dermedge.arrays import Array

THUMBNAIL_SIDE, PREVIEW_SIDE, PICTURE_SIDE = 200, 640, 1280


def jpeg(frame: Array, side: int) -> bytes:
    """Shrunk by a whole factor, which is quick, to a longer side from `side` to under twice that."""
    factor = max(1, max(frame.shape[:2]) // side)
    skip = max(1, factor // 2)  # four samples a pixel are enough against aliasing
    buffer = io.BytesIO()
    Image.fromarray(frame[::skip, ::skip]).reduce(-(-factor // skip)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def overlay(heat: Array) -> bytes:
    """A PNG to stretch over the frame. It dims what counted little and outlines what counted most, so needs no hue."""
    values = np.asarray(Image.fromarray(heat.astype(np.float32)).resize((384, 384), Image.Resampling.BICUBIC))
    pixels = np.zeros((*values.shape, 4), np.uint8)
    pixels[..., 3] = np.clip(1 - values / 0.6, 0, 1) * 170
    hot = values >= 0.6
    inner = np.pad(hot, 2, mode="edge")
    pixels[hot & ~(inner[:-4, 2:-2] & inner[4:, 2:-2] & inner[2:-2, :-4] & inner[2:-2, 4:])] = 255, 235, 80, 255
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
