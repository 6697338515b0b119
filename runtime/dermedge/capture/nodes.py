"""Finding a USB camera's device nodes, whose numbers can change with every replug."""

import os
from pathlib import Path

from dermedge.capture.uri import Source
from dermedge.errors import SourceError

ROOT = Path("/")


def locate(source: Source) -> Source:
    """A USB camera with the path of a node that can be opened: a bare `usb:` is the first by name."""
    kind, address = source
    if kind != "usb":
        return source
    by_id = ROOT / "dev/v4l/by-id"
    node = Path(address) if address else min(by_id.glob("*-video-index0"), default=None)
    if not node or not node.exists():
        raise SourceError(f"no camera at {node or by_id}; plug it in")
    if not os.access(node, os.R_OK | os.W_OK):
        raise SourceError(f"no permission to use {node}; add this user to the group video")
    return Source(kind, str(node))


def button_node(video: Path) -> Path | None:
    """uvcvideo puts a snapshot button's input device under the same USB interface as the video device."""
    interface = ROOT / "sys/class/video4linux" / video.resolve().name / "device"
    return next((ROOT / "dev/input" / event.name for event in interface.glob("input/input*/event*")), None)
