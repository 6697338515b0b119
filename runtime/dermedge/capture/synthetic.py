"""Drawn lesions, for the demo, the simulated dermoscope and self-test vectors. They depict no real disease."""

import numpy as np
from PIL import Image

from dermedge.arrays import Array

PATTERNS = ("even", "dotted", "ringed", "streaked", "veiled")
_SKINS = ((228, 190, 170), (205, 160, 125), (225, 180, 195), (170, 125, 95))


def draw_lesion(pattern: str, rng: np.random.Generator, size: int = 224, clinic: int = 0) -> Array:
    """A square frame. Clinics differ in skin tone and light, so a model from one does worse in the others."""

    def blotches(cells: int) -> Array:
        coarse = Image.fromarray(rng.standard_normal((cells, cells), dtype=np.float32))
        return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))

    axis = np.linspace(-1, 1, size, dtype=np.float32)
    x, y = axis - np.float32(rng.uniform(-0.1, 0.1)), axis[:, None] - np.float32(rng.uniform(-0.1, 0.1))
    radius = np.hypot(x * rng.uniform(0.85, 1.2), y) / rng.uniform(0.45, 0.7) + 0.07 * blotches(6)
    inside = np.clip((1 - radius) * 7, 0, 1)
    strength = rng.uniform(0.35, 1)
    depth = rng.uniform(0.6, 0.8) + 0.05 * blotches(10) + 0.03 * blotches(40)
    pigment = np.array([105, 65, 45]) + rng.normal(0, 8, 3)
    if pattern == "dotted":
        depth += strength * 0.4 * np.clip((blotches(36) - 0.7) * 3, 0, 1)
    elif pattern == "ringed":
        depth -= strength * 0.55 * np.clip((0.62 - radius) * 6, 0, 1)
    elif pattern == "streaked":
        depth += strength * 0.25 * np.sin(np.arctan2(y, x) * rng.integers(16, 26) + blotches(5)) * radius
    elif pattern == "veiled":
        pigment += strength * np.array([-25, 35, 95])
    skin = np.array(_SKINS[clinic % len(_SKINS)]) + rng.normal(0, 5, 3)
    cover = np.clip(inside * depth, 0, 1)[..., None]
    frame = skin * (1 - cover) + pigment * cover + (3 * blotches(60) + 3 * blotches(112))[..., None]
    return np.clip(frame * rng.uniform(0.9, 1.05), 0, 255).astype(np.uint8)
