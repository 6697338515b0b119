"""What the daemon and the capture process say to each other. Each request gets one reply; pixels go by memory."""

import msgspec

from dermedge.capture.uri import Source
from dermedge.config import MAX_FRAME_SIDE, CameraConfig

MESSAGE_BYTES = 65_536
MEMORY_BYTES = 3 * MAX_FRAME_SIDE**2  # only the pages that a frame touches take up memory
SIGN_OF_LIFE, PREVIEW = 0, -1


class Open(msgspec.Struct):
    """The first request. Every later one is a number: the frames to choose from, SIGN_OF_LIFE or PREVIEW."""

    source: Source
    settings: CameraConfig
    daemon: int


class Reply(msgspec.Struct):
    shape: tuple[int, ...] = ()  # of the frame, which stays in memory until the next request
    error: str | None = None
