"""A simulated dermoscope, `sim:`. Each capture is of a newly drawn lesion."""

import numpy as np

from dermedge.arrays import Array
from dermedge.capture.synthetic import PATTERNS, draw_lesion


class SimulatedDermoscope:
    def grab(self) -> Array:
        rng = np.random.default_rng()
        return draw_lesion(PATTERNS[rng.integers(len(PATTERNS))], rng, 480)
