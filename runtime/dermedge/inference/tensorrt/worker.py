"""The child process. It answers each [job, arguments] on its standard input, a socket, with [error, result]."""

import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dermedge.errors import InferenceError
from dermedge.inference.tensorrt import wire
from dermedge.inference.tensorrt.building import build
from dermedge.inference.tensorrt.execution import Executor
from dermedge.inference.tensorrt.libraries import describe


def serve(link: socket.socket) -> None:
    def load(plans: list[bytes], cuda_graph: bool) -> None:
        jobs["run"] = Executor(plans, cuda_graph).run

    jobs: dict[str, Callable[..., Any]] = {"describe": describe, "build": build, "load": load}
    while True:
        job, arguments = wire.receive(link)
        try:
            reply = None, jobs[job](*arguments)
        except Exception as error:  # the bindings raise many types, even on import
            cause = str(error) if isinstance(error, InferenceError) else f"{type(error).__name__}: {error}"
            wire.send(link, (" ".join(cause.split()), None))
            return
        wire.send(link, reply)


def _end_with_parent(link: socket.socket) -> None:
    """Or a build would go on for minutes after the device was killed."""
    hang_up = select.poll()
    hang_up.register(link, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    parent = socket.socket(fileno=sys.stdin.fileno())
    threading.Thread(target=_end_with_parent, args=[parent], daemon=True).start()
    with suppress(ConnectionError):
        serve(parent)
    os._exit(0)  # TensorRT's objects may crash if the interpreter frees them out of order
