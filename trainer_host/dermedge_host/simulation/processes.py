"""Child processes that log to a file and are stopped when their `with` block ends."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from dermedge_host.errors import FleetError


class Process:
    def __init__(self, log: Path, *command: str | Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self.child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    @classmethod
    def python(cls, log: Path, module: str, *args: str | Path) -> "Process":
        return cls(log, sys.executable, "-m", module, *args)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.child.terminate()
        try:
            self.child.wait(15)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()

    def check(self) -> None:
        if self.child.poll() is not None:
            raise FleetError(f"{self.log.stem} has stopped: {self.log.read_text(errors='replace')[-2000:]}")

    def await_port(self, port: int) -> None:
        def listening() -> bool:
            self.check()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listening, f"{self.log.stem} to listen")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], object], what: str, timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise FleetError(f"gave up waiting for {what} after {timeout:.0f} s")
        time.sleep(0.1)
