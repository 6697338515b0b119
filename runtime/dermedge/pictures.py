"""Frames and heat maps as files that a browser shows."""

import io

import numpy as np
from PIL import Image, ImageOps

from dermedge.arrays import Array

THUMBNAIL_SIDE, PREVIEW_SIDE, PICTURE_SIDE = 200, 640, 1280
HOT = 0.6


def jpeg(frame: Array, side: int) -> bytes:
    """Shrunk by a whole factor, which is quick, to a longer side from `side` to under twice that."""
    factor = max(1, max(frame.shape[:2]) // side)
    skip = max(1, factor // 2)  # four samples a pixel are enough against aliasing
    buffer = io.BytesIO()
    Image.fromarray(frame[::skip, ::skip]).reduce(-(-factor // skip)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def with_heat(frame: Array, heat: Array) -> Array:
    """Dims what counted little and outlines what counted most, so that it can be read without hues."""
    image = Image.fromarray(frame)
    size = ImageOps.contain(image, (PREVIEW_SIDE, PREVIEW_SIDE), Image.Resampling.NEAREST).size
    values = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(size, Image.Resampling.BICUBIC))
    light = 0.35 + 0.65 * np.clip(values / HOT, 0, 1)
    pixels = (np.asarray(image.resize(size, Image.Resampling.BILINEAR)) * light[..., None]).astype(np.uint8)
    around = np.pad(hot := values >= HOT, 4, mode="edge")
    pixels[hot & ~(around[:-8, 4:-4] & around[8:, 4:-4] & around[4:-4, :-8] & around[4:-4, 8:])] = 255, 235, 80
    return pixels
