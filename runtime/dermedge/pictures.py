"""Frames and heat maps as files that a browser shows."""

import io

import numpy as np
from PIL import Image, ImageOps

from dermedge.arrays import Array

THUMBNAIL_SIDE, PREVIEW_SIDE, PICTURE_SIDE = 200, 640, 1280
HOT = 0.6


def jpeg(frame: Array, side: int) -> bytes:
    skip = max(1, max(frame.shape[:2]) // side // 2)  # four samples a pixel are enough against aliasing
    return shrunk(Image.fromarray(frame[::skip, ::skip]), side)


def shrunk(image: Image.Image, side: int) -> bytes:
    """A JPEG, shrunk by a whole factor, which is quick, to a longer side from `side` to under twice that."""
    factor, buffer = max(image.size) // side, io.BytesIO()
    small = image.reduce(factor) if factor > 1 else image
    small.save(buffer, "JPEG", quality=85, comment=b"", xmp=b"")  # else those of the file would be shown with it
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
