"""What a `source` setting names."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from dermedge.errors import ConfigError

Kind = Literal["sim", "folder", "video", "usb", "picamera2", "csi"]


class Source(NamedTuple):
    kind: Kind
    address: str = ""


def parse(uri: str) -> Source:
    """A camera need not be plugged in yet, but a folder or a video file must exist."""
    scheme, colon, address = uri.partition(":")
    address = address.removeprefix("//")
    numbered = re.fullmatch("[0-9]{1,3}", address)
    match colon and scheme:
        case "sim" if not address:
            return Source("sim")
        case "usb":
            if address and not numbered and not address.startswith("/"):
                raise ConfigError(f"source: {uri!r} needs nothing, a number or an absolute path after usb:")
            return Source("usb", f"/dev/video{int(address)}" if numbered else address)
        case "picamera2" | "csi":
            if address and not numbered:
                raise ConfigError(f"source: {uri!r} needs nothing or a camera number after {scheme}:")
            return Source("csi" if scheme == "csi" else "picamera2", str(int(address or 0)))
    path = Path(uri).absolute()
    if path.is_dir() or path.is_file():
        return Source("folder" if path.is_dir() else "video", str(path))
    if path.is_relative_to("/dev"):
        raise ConfigError(f"source: for a USB camera, write usb:{path}")
    raise ConfigError(f"source: {uri!r} is not a folder, a video file, usb:, picamera2:, csi: or sim:")
