"""Image files to upright sRGB frames. Training, evaluation and the device all read through here."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from dermedge.arrays import Array
from dermedge.errors import ImageError

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
# Formats that we cannot read are listed too, so that such a photo gets an error instead of being passed over.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".heic", ".heif", ".dcm"}
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 256 * 2**20
DRAFT_SIZE = (448, 448)  # a large JPEG is decoded at a fraction of its size, down to this


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in SUFFIXES


def find_images(folder: Path) -> Iterator[Path]:
    """The images in and below a folder, by name."""
    return (parent / name for parent, files in walk(folder) for name in files if is_image_name(name))


def walk(root: Path, hidden: bool = False) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, with its files' names in order. Links are followed, but to no folder twice."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, files in os.walk(root, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if hidden or not name.startswith("."))
        yield Path(parent), sorted(files)


def read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ImageError(f"the file is larger than {MAX_FILE_BYTES // 2**20} MB")
        if not path.is_file():
            raise ImageError("not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise ImageError(error.strerror) from error


def read_image(path: Path) -> Array:
    try:
        return decode(read_file(path))
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def decode(data: bytes) -> Array:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, DRAFT_SIZE)
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(_to_srgb(image))
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image") from None
    except Image.DecompressionBombError:
        raise ImageError(f"the image has more than {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's decoders raise many unrelated types on damaged data
        raise ImageError(f"the image is damaged ({error})") from error


def encode(frame: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ImageError("32-bit pixels have no defined range; save the image with 8 or 16 bits")
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    if profile:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = source.profile.xcolor_space.strip()
        if mode == ("CMYK" if image.mode == "CMYK" else "RGB"):
            transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
            return transform.apply(image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")
