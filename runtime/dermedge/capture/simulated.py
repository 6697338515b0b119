"""A simulated dermoscope, `sim:`. It moves on to a newly drawn lesion after each capture."""

import time

import numpy as np

from dermedge.arrays import Array
from dermedge.capture.synthetic import PATTERNS, draw_lesion

PERIOD_SECONDS = 0.1


class SimulatedDermoscope:
    def __init__(self) -> None:
        self._frame: Array | None = None

    def grab(self, preview: bool = False) -> Array:
        if preview:
            time.sleep(PERIOD_SECONDS)
        if (frame := self._frame) is None:
            rng = np.random.default_rng()
            frame = draw_lesion(PATTERNS[rng.integers(len(PATTERNS))], rng, 480)
        self._frame = frame if preview else None
        return frame
