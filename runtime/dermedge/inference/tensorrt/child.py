"""The device's end of a child process. An error, a crash and a hang all end it, and raise InferenceError."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dermedge.errors import InferenceError
from dermedge.inference.tensorrt import wire

Wanted = Callable[[], bool]  # asked during long waits, which end when it says no


def always() -> bool:
    return True


class Child:
    """Threads may share it; their jobs take turns."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._failure: str | None = None
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker"],
                stdin=theirs.fileno(),
                stdout=2,  # what the libraries print is for the log
                # It imports what this process would, and nothing from the working folder.
                cwd="/",
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent
            )

    def ask(self, job: str, *arguments: Any, seconds: float, wanted: Wanted = always) -> Any:
        with self._turn:
            if not self._failure:
                try:
                    self._failure, result = self._exchange((job, arguments), seconds, wanted)
                except TimeoutError:
                    self._failure = f"TensorRT gave no answer to {job!r} in {seconds:g} s"
                except OSError:
                    self._failure = f"TensorRT's process {self._fate()} during {job!r}"
            if self._failure:
                self.close()
                raise InferenceError(self._failure)
            return result

    def close(self) -> None:
        with self._turn:
            if self._link.fileno() < 0:
                return
            self._failure = self._failure or "the TensorRT engine is closed"
            self._link.close()
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck in the driver
                self._process.wait(1)

    def _exchange(self, request: Any, seconds: float, wanted: Wanted) -> Any:
        deadline = time.monotonic() + seconds
        self._link.settimeout(seconds)
        wire.send(self._link, request)
        with selectors.PollSelector() as answer:
            answer.register(self._link, selectors.EVENT_READ)
            while not answer.select(0.2):
                if time.monotonic() > deadline:
                    raise TimeoutError
                if not wanted():
                    return f"{request[0]!r} was called off", None
        return wire.receive(self._link)

    def _fate(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory,"
        return f"crashed ({signal.strsignal(-status)})" if status and status < 0 else "ended"
