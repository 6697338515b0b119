"""The capture process: the only one that loads a camera library. It ends at its first failure."""

import ctypes
import mmap
import os
import select
import signal
import socket
import sys
from contextlib import ExitStack, closing, suppress

import msgspec
import numpy as np

from dermedge import heap
from dermedge.arrays import Array
from dermedge.capture.driver import Driver
from dermedge.capture.messages import MEMORY_BYTES, MESSAGE_BYTES, PREVIEW, SIGN_OF_LIFE, Open, Reply
from dermedge.capture.stream import Stream
from dermedge.config import CameraConfig
from dermedge.errors import SourceError

_PR_SET_PDEATHSIG = 1
_LIBRARIES = {
    "picamera2": "picamera2 (apt install python3-picamera2)",
    "csi": "OpenCV (it comes with JetPack)",
}


def _open(request: Open) -> Driver:
    kind, address = request.source
    try:
        if kind == "picamera2":
            from dermedge.capture.picamera import PiCamera

            return PiCamera(address, request.settings)
        from dermedge.capture.opencv import CsiCamera, UsbCamera, VideoFile
    except ImportError as error:
        library = _LIBRARIES.get(kind, "OpenCV (apt install python3-opencv, or pip install opencv-python-headless)")
        raise SourceError(f"cannot import {library}: {error}") from error
    driver = UsbCamera if kind == "usb" else CsiCamera if kind == "csi" else VideoFile
    return driver(address, request.settings)


def _hand_over(frame: Array, memory: mmap.mmap) -> tuple[int, ...]:
    if frame.nbytes > len(memory):
        raise SourceError(f"its frames have more than {len(memory) // 3_000_000} megapixels")
    np.ndarray(frame.shape, np.uint8, memory)[:] = frame
    return frame.shape


def _serve(line: socket.socket, memory: mmap.mmap, driver: Driver, settings: CameraConfig) -> None:
    line.send(msgspec.json.encode(Reply()))
    lock, stream = "lock" in (settings.exposure, settings.white_balance), Stream(driver, settings.burst)
    while True:
        while stream.running and not select.select([line], [], [], stream.rest)[0]:
            stream.read()
        if not (request := line.recv(MESSAGE_BYTES)):
            return
        reply, asked = Reply(), int(request)
        if asked == SIGN_OF_LIFE:
            if not stream.running:
                driver.check()
                memory.madvise(mmap.MADV_REMOVE)
                heap.trim()
        else:
            if lock and asked != PREVIEW:  # only now is the camera sure to be on lit skin
                stream.stop()
                driver.lock()
                lock = False
            reply.shape = _hand_over(stream.next() if asked == PREVIEW else stream.sharpest(), memory)
        line.send(msgspec.json.encode(reply))


def main() -> None:
    # systemd signals every process of a service; this one closes its camera when the daemon hangs up.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    line, memory = socket.socket(fileno=int(sys.argv[1])), mmap.mmap(int(sys.argv[2]), MEMORY_BYTES)
    with ExitStack() as stack:
        try:
            request = msgspec.json.decode(line.recv(MESSAGE_BYTES), type=Open)
            if os.getppid() == request.daemon:  # else it died before the prctl
                driver = stack.enter_context(closing(_open(request)))
                _serve(line, memory, driver, request.settings)
        except Exception as error:  # told before closing, which may hang
            with suppress(OSError):
                line.send(msgspec.json.encode(Reply(error=" ".join(str(error).split())[:500] or type(error).__name__)))


if __name__ == "__main__":
    main()
