"""An image file's picture without all else that it holds: places, times, names, serial numbers and thumbnails."""

import io
import re
from collections.abc import Iterator

from PIL import ExifTags, Image

from dermedge.errors import ImageError
from dermedge.inference.images import decode

START, END = b"\xff\xd8", b"\xff\xd9"

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # those left out stand within the compressed data
_SCAN, _JFIF, _COMMENT = 0xDA, 0xE0, 0xFE


def bare(data: bytes) -> tuple[bytes, str]:
    """A file that decodes to the very same frame, and its ending. A JPEG is not compressed again."""
    if data.startswith(START):
        return bare_jpeg(data), "jpg"
    buffer = io.BytesIO()
    Image.fromarray(decode(data, None)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue(), "png"


def bare_jpeg(data: bytes) -> bytes:
    kept = [START]
    if (turn := orientation(data)) != 1:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = turn
        kept.append(_segment(0xE1, exif.tobytes()))
    for marker, body, compressed in segments(data):
        if marker == _JFIF and body.startswith(b"JFIF\0"):
            kept.insert(1, _segment(marker, body[:12] + bytes(2)))  # with a thumbnail of no pixels
        elif not _JFIF <= marker <= _COMMENT or body.startswith((b"ICC_PROFILE\0", b"Adobe\0")):  # colour needs these
            kept += [_segment(marker, body), compressed]
    return b"".join([*kept, END])


def orientation(jpeg: bytes) -> int:
    try:
        turn = Image.open(io.BytesIO(jpeg), formats=["JPEG"]).getexif().get(ExifTags.Base.Orientation, 1)
    except OSError as error:
        raise ImageError("the image is damaged") from error
    return int(turn) if turn in range(1, 9) else 1


def segments(jpeg: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each marker up to the picture's end, with its body and, for a scan, the compressed data that follows."""
    found = _MARKER.search(jpeg)
    while found and found[0] != END:
        start, marker = found.end(), found[0][1]
        stop = start + int.from_bytes(jpeg[start : start + 2], "big")
        found = _MARKER.search(jpeg, stop)
        yield marker, jpeg[start + 2 : stop], jpeg[stop : found and found.start()] if marker == _SCAN else b""


def _segment(marker: int, body: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body
