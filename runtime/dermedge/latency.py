"""How long captures have taken, since the daemon started."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


class Latency:
    def __init__(self) -> None:
        self.count, self.seconds = 0, 0.0
        self._recent: deque[float] = deque(maxlen=200)

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._recent.append(seconds := time.perf_counter() - start)
        self.count, self.seconds = self.count + 1, self.seconds + seconds

    def milliseconds(self) -> dict[str, float] | None:
        """Of the recent ones."""
        if not (recent := self._recent.copy()):
            return None
        return {name: round(1000 * float(np.percentile(recent, at)), 1) for name, at in (("median", 50), ("p95", 95))}
