"""Image files to upright sRGB frames. Training, evaluation and the device all read through here."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from dermedge import extras
from dermedge.arrays import Array
from dermedge.errors import ImageError
from dermedge.inference.field import crop_to_field

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".heic", ".heif", ".hif", ".dcm", ".dicom"}  # with no extra to read them, they get an error that names it
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 256 * 2**20
# A large JPEG is decoded at a fraction of its size, down to this side. It is the same for every member and caller:
# less would change verdicts and save little, as most of the time goes to entropy decoding, which no scaling spares.
DRAFT_SIDE = 336
MIN_FIELD_SIDE = 224  # the largest member's input

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_SYSTEM_FOLDERS = ("@eaDir", "$RECYCLE.BIN", "System Volume Information")  # the first holds a Synology's thumbnails


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in SUFFIXES


def find_images(folder: Path) -> Iterator[Path]:
    """The images in and below a folder."""
    paths = (parent / name for parent, files in walk(folder) for name in files)
    return (path for path in paths if is_image_name(path.name) or _is_bare_dicom(path))


def _is_bare_dicom(path: Path) -> bool:
    """Archives and discs name these by a number or a UID, with no ending."""
    if not re.fullmatch(r"(?!DICOMDIR$)\w[\w-]*(\.\d+)*", path.name, re.IGNORECASE) or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return _is_dicom(file.read(132))
    return False


def _is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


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
        folders[:] = sorted(name for name in folders if hidden or not (name.startswith(".") or name in _SYSTEM_FOLDERS))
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


def read_image(path: str | os.PathLike[str]) -> Array:
    """The file as an upright HxWx3 uint8 array in sRGB, exactly as the commands read it."""
    try:
        return decode(read_file(Path(path)))
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def decode(data: bytes, side: int | None = DRAFT_SIDE) -> Array:
    """The frame. A JPEG may come out smaller than it is, but not under `side` each way; None keeps every pixel."""
    image, reduced = _decode(data, side)
    frame = np.asarray(image)
    if reduced and side and side >= DRAFT_SIDE:
        field = min(crop_to_field(frame).shape[:2])
        if field < MIN_FIELD_SIDE:  # a small field of view within much black
            return decode(data, min(image.size) * DRAFT_SIDE // field)
    return frame


def picture(data: bytes, side: int) -> Image.Image:
    """To be shown and not classified, which spares two copies of every pixel."""
    return _decode(data, side)[0]


def _decode(data: bytes, side: int | None) -> tuple[Image.Image, bool]:
    """The image, and whether it is smaller than the file's."""
    with _explained():
        image = _open(data)
        pixels = image.width * image.height
        if side:
            image.draft(None, (side, side))
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return _to_srgb(image), image.width * image.height < pixels


def encode(frame: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"not a {', '.join(FORMATS)}, HEIC or DICOM image, or its start is damaged") from None
    except Image.DecompressionBombError:
        raise ImageError(f"the image has more than {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # decoders raise many unrelated types on damaged data
        raise ImageError(f"the image is damaged ({str(error).strip()})") from error


def _open(data: bytes) -> Image.Image:
    """An image within the pixel limit. None is decoded before that is known."""
    file = io.BytesIO(data)
    if _is_dicom(data):
        extras.require("dicom")
        from dermedge.inference.dicom import open_dicom

        image = open_dicom(data, MAX_PIXELS)
    elif data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS:
        extras.require("heic")
        from pillow_heif import HeifImageFile

        image = HeifImageFile(file)  # type: ignore[no-untyped-call]
    else:
        image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    # Windows gives a copy its full size first, and libjpeg would take the zeros that are left for picture.
    if image.format in ("JPEG", "MPO") and data.endswith(bytes(64)) and data.rfind(b"\xff\xd9", file.tell()) < 0:
        raise ImageError("the image is damaged (its end was never written)")
    if isinstance(image, ImageFile.ImageFile):
        image.decodermaxblock = len(data)  # libjpeg takes a slow path near the end of each block that it is given
    return image


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ImageError("32-bit pixels have no defined range; save the image with 8 or 16 bits")
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    mode = "CMYK" if image.mode == "CMYK" else "RGB"
    if profile and (convert := _conversion(profile, mode)):
        return convert(image if image.mode == mode else image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=4)  # one camera's files share a profile, and building this takes longer than decoding one
def _conversion(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """None if the profile is for another mode, or is itself sRGB."""
    from PIL import ImageCms

    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if source.profile.xcolor_space.strip() != mode:
        return None
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode == "RGB":
        colours = np.mgrid[0:256:17, 0:256:17, 0:256:17].reshape(3, 64, 64).T
        if np.abs(np.asarray(transform.apply(Image.fromarray(colours.astype(np.uint8)))) - colours).max() <= 1:
            return None
    return transform.apply
