"""What systemd is told: that the service is ready, that its loops still turn, and that it is stopping.

The watchdog is fed only while no loop has crashed, no turn has gone a whole watchdog period without
progress, and the HTTP server answers. Outside systemd, nothing here does anything.
"""

import logging
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException

from dermedge.problems import Problems

log = logging.getLogger(__name__)

FEEDS_PER_PERIOD = 4


class Loop(threading.Thread):
    """A thread that may return when it has nothing to do, but not raise."""

    crashed = False

    def run(self) -> None:
        try:
            super().run()
        except BaseException:
            self.crashed = True
            raise


@contextmanager
def supervised(problems: Problems, loops: Sequence[Loop] = (), port: int | None = None) -> Iterator[None]:
    """Around the time that a service runs. `port` is that of its HTTP server, if it has one."""
    stopping, period = threading.Event(), _watchdog_period()

    def feed() -> None:
        while not stopping.wait(period / FEEDS_PER_PERIOD):
            if fault := _fault(problems, loops, port, period):
                problems.report("watchdog", f"the watchdog is not fed: {fault}")
            else:
                problems.clear("watchdog")
                notify("WATCHDOG=1")

    notify("READY=1")
    if period:
        threading.Thread(target=feed, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()
        notify("STOPPING=1")


def notify(message: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(5)
            channel.connect("\0" + address[1:] if address.startswith("@") else address)
            channel.send(message.encode())
    except OSError as error:
        log.warning("cannot tell systemd %s: %s", message, error)


def _watchdog_period() -> float:
    """In seconds; 0 if there is no watchdog, or it is another process's."""
    microseconds, own = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    return int(microseconds) / 1e6 if microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", own) == own else 0


def _fault(problems: Problems, loops: Sequence[Loop], port: int | None, period: float) -> str | None:
    if any(loop.crashed for loop in loops):
        return "a loop has crashed"
    if stuck := problems.heartbeats.silent_for(period):
        return f"{', '.join(stuck)} has made no progress for {period:g} s"
    if port:
        try:
            with closing(HTTPConnection("127.0.0.1", port, timeout=period / FEEDS_PER_PERIOD)) as connection:
                connection.request("GET", "/healthz")
                connection.getresponse().read()  # 503 will do: a restart brings the first release no sooner
        except (OSError, HTTPException) as error:
            return f"the HTTP server does not answer ({error})"
    return None
