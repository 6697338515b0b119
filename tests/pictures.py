"""One picture in every kind of file, and a case to go with it."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pydicom
from PIL import Image, ImageCms
from pydicom.encaps import encapsulate

from dermedge.store.case import Case
from support import frame

PICTURE = Image.fromarray(frame("dotted", 3)[:200])
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
CASE = Case(
    number=1,
    captured_at="2026-03-04T05:06:07+00:00",
    file="private.jpg",
    examination=1,
    patient="mrn-4471",
    lesion="left arm",
    verdict={"status": "ok", "label": "guess"},
    release=1,
    label="MEL",
    labelled_at=None,
    provisional=False,
    held_back=False,
    sealed_group=None,
    basis="opinion",
    labeller="reader-2",
    note="has grown",
)


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PICTURE.transpose(Image.ROTATE_90), kind, exif=exif.tobytes(), **options)


def display_p3(kind, **options):
    """The profile is sRGB's with P3's primaries. The pixels are converted by the standard matrix, not by it."""
    profile = bytearray(SRGB)
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    for colour, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", SRGB, SRGB.index(colour + b"XYZ", 128) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    linear = ((np.asarray(PICTURE) / 255 + 0.055) / 1.055) ** 2.4
    linear = linear @ np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]).T
    pixels = ((1.055 * linear ** (1 / 2.4) - 0.055) * 255).round().astype(np.uint8)
    return saved(Image.fromarray(pixels), kind, icc_profile=bytes(profile), **options)


def deep_png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.asarray(PICTURE).astype(int) * 257)
    parts = b"IHDR" + struct.pack(">IIBBBBB", *PICTURE.size, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def dicom(pixels=None, kind="RGB", bits=8, jpeg=None, syntax=None, **attributes):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.VLPhotographicImageStorage
    dataset.set_pixel_data(np.asarray(PICTURE) if pixels is None else pixels, kind, bits)
    if jpeg:
        dataset.PixelData, dataset.PhotometricInterpretation = encapsulate([jpeg]), "YBR_FULL_422"
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    if syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update(attributes)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def heic(png):
    """With a PNG's pixels, profile and EXIF. As a phone does, the encoder states a turn in the container too."""
    image, buffer = Image.open(io.BytesIO(png)), io.BytesIO()
    kept = {name: image.info[name] for name in ("exif", "icc_profile") if name in image.info}
    pillow_heif.encode("RGB", image.size, image.tobytes(), buffer, quality=90, chroma=444, **kept)
    return buffer.getvalue()


FINE = {"quality": 98, "subsampling": 0}
FILES = {
    "JPEG": lambda: saved(PICTURE, "JPEG", **FINE),
    "JPEG 4:2:0": lambda: saved(PICTURE, "JPEG", quality=98),
    "JPEG progressive": lambda: saved(PICTURE, "JPEG", progressive=True, **FINE),
    "JPEG CMYK": lambda: saved(PICTURE.convert("CMYK"), "JPEG", **FINE),
    "JPEG RGB": lambda: saved(PICTURE, "JPEG", keep_rgb=True, **FINE),
    "JPEG turned": lambda: turned("JPEG", **FINE),
    "JPEG P3": lambda: display_p3("JPEG", **FINE),
    "JPEG with a second picture": lambda: saved(
        PICTURE, "MPO", save_all=True, append_images=[PICTURE.rotate(90)], **FINE
    ),
    "JPEG padded": lambda: saved(PICTURE, "JPEG", **FINE) + bytes(500),
    "PNG alpha": lambda: saved(PICTURE.convert("RGBA"), "PNG"),
    "PNG palette": lambda: saved(PICTURE.quantize(dither=0), "PNG"),
    "PNG sRGB": lambda: saved(PICTURE, "PNG", icc_profile=SRGB),
    "PNG P3": lambda: display_p3("PNG"),
    "PNG 16-bit": deep_png,
    "TIFF": lambda: saved(PICTURE, "TIFF"),
    "TIFF turned": lambda: turned("TIFF"),
    "TIFF LZW turned": lambda: turned("TIFF", compression="tiff_lzw"),
    "BMP": lambda: saved(PICTURE, "BMP"),
    "WebP": lambda: saved(PICTURE, "WEBP", lossless=True),
    "WebP turned": lambda: turned("WEBP", lossless=True),
    "DICOM": dicom,
    "DICOM 12-bit": lambda: dicom(np.asarray(PICTURE).astype(np.uint16) * 16, bits=12),
    "DICOM JPEG": lambda: dicom(jpeg=FILES["JPEG"]()),
    "HEIC turned": lambda: heic(turned("PNG")),
    "HEIC P3": lambda: heic(display_p3("PNG")),
}
