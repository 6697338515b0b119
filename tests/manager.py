"""The service manager's end of the notify protocol."""

import os
import secrets
import socket
import time
from contextlib import suppress

PERIOD = 2  # seconds; longer than the fleet loop's wait for a message


class Manager:
    def __init__(self, path=None):
        """Listens on `path`, or else on an abstract address."""
        address = str(path or f"@dermedge-test-{secrets.token_hex(8)}")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(address if path else "\0" + address[1:])
        self.variables = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": str(PERIOD * 10**6)}
        self.env = {**os.environ, **self.variables}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def hear(self, timeout=60):
        """The next message, or None."""
        self._socket.settimeout(timeout)
        with suppress(TimeoutError):
            return self._socket.recv(4096).decode()

    def hears(self, message):
        deadline = time.monotonic() + 60
        return any(heard == message for heard in iter(lambda: time.monotonic() < deadline and self.hear(1), False))

    def starves(self):
        """Whether a whole period comes with no message, after which systemd would end the service."""
        return any(self.hear(PERIOD) is None for _ in range(30))
