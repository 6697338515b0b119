"""The daemon's end of one capture process. No wait on it is without a limit."""

import mmap
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import msgspec
import numpy as np

from dermedge.arrays import Array
from dermedge.capture.messages import MEMORY_BYTES, MESSAGE_BYTES, PREVIEW, SIGN_OF_LIFE, Open, Reply
from dermedge.capture.uri import Source
from dermedge.config import CameraConfig
from dermedge.errors import SourceError

OPEN_SECONDS = 20  # on top of the timeout: libraries load slowly from an SD card
CLOSE_SECONDS = 1


class CaptureProcess:
    """The kernel kills the process when the thread that made it ends. Other threads may ask it for frames."""

    def __init__(self, settings: CameraConfig, stop: threading.Event) -> None:
        self._settings, self._stop = settings, stop
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.settimeout(0.2)
        # Memory without a name cannot outlive its processes, however they end.
        with theirs, os.fdopen(os.memfd_create("dermedge-frames"), "r+b") as file:
            file.truncate(MEMORY_BYTES)
            self._memory = mmap.mmap(file.fileno(), MEMORY_BYTES, access=mmap.ACCESS_READ)
            shared = theirs.fileno(), file.fileno()
            self._child = subprocess.Popen(
                [sys.executable, "-m", "dermedge.capture.worker", *map(str, shared)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Argus chatters there
                pass_fds=shared,
                cwd="/",  # -m imports from the working directory
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def open(self, source: Source) -> None:
        with self._lock:
            self._ask(Open(source, self._settings, os.getpid()), OPEN_SECONDS)
            self._ask(SIGN_OF_LIFE, OPEN_SECONDS)

    def check(self) -> None:
        with self._lock:
            self._ask(SIGN_OF_LIFE)

    def grab(self, preview: bool = False) -> Array:
        with self._lock:
            reply = self._ask(PREVIEW if preview else self._settings.burst)
            return np.ndarray(reply.shape, np.uint8, self._memory).copy()

    def close(self) -> None:
        """The process is still `alive` afterwards only if it is stuck in the kernel."""
        with self._lock:
            self._failure = self._failure or "it is closed"
            self._line.close()
            self._memory.close()
        for _ in range(2):  # first a chance to close the camera: Argus does not forgive an open session
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(CLOSE_SECONDS)
            self._child.kill()

    def _ask(self, request: Open | int, grace: float = 0) -> Reply:
        # A failure is final, so a late reply is never taken for the answer to another request.
        reply = Reply(error=self._failure) if self._failure else self._exchange(request, grace)
        self._failure = reply.error
        if reply.error:
            raise SourceError(reply.error)
        return reply

    def _exchange(self, request: Open | int, grace: float) -> Reply:
        seconds = self._settings.timeout_seconds + grace
        deadline = time.monotonic() + seconds
        with suppress(ConnectionError):
            self._line.send(msgspec.json.encode(request))
        while not self._stop.is_set():
            try:
                data = self._line.recv(MESSAGE_BYTES)
            except TimeoutError:
                if time.monotonic() < deadline:
                    continue
                return Reply(error=f"it hangs: no frame in {seconds:g} s; check its cable")
            except ConnectionError:
                data = b""
            return msgspec.json.decode(data, type=Reply) if data else Reply(error="the capture process crashed")
        return Reply(error="the daemon is stopping")
