"""Trying a source once, for `dermedge doctor`. Camera libraries load only in the capture process."""

import os
import threading
from contextlib import closing

from dermedge.capture import nodes, uri
from dermedge.capture.process import CaptureProcess
from dermedge.config import CameraConfig
from dermedge.errors import SourceError


def probe_source(name: str, settings: CameraConfig) -> str:
    """What works, in a line; else a DermedgeError with the cause. A camera that a daemon holds cannot be opened."""
    source = uri.parse(name)
    if source.kind == "sim":
        return "a simulated dermoscope"
    if source.kind == "folder":
        if not os.access(source.address, os.R_OK | os.X_OK):
            raise SourceError(f"no permission to read {source.address}")
        return f"the folder {source.address} can be read"
    with closing(CaptureProcess(settings, threading.Event())) as process:
        process.open(nodes.locate(source))
        height, width, _ = process.grab().shape
    return f"{name} gives frames of {width}x{height}"
