"""What is wrong just now, by part. A problem is logged once, shown in the status, and stops nothing else."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from dermedge.errors import DermedgeError
from dermedge.heartbeats import Heartbeats

log = logging.getLogger(__name__)


class Problems:
    def __init__(self) -> None:
        self.current: dict[str, str] = {}
        self.heartbeats = Heartbeats()

    def report(self, part: str, text: str, traceback: bool = False) -> None:
        if self.current.get(part) != text:
            log.error("%s", text, exc_info=traceback)
        self.current[part] = text

    def clear(self, part: str) -> None:
        self.current.pop(part, None)

    @contextmanager
    def watch(self, part: str) -> Iterator[None]:
        """Around one turn of a loop that must outlive any failure. A long turn must keep its heartbeat going."""
        try:
            with self.heartbeats.turn(part):
                yield
        except Exception as error:
            self.report(part, f"{part}: {error}", traceback=not isinstance(error, DermedgeError | OSError))
        else:
            self.clear(part)
