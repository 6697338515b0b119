"""Cutting a frame down to the dermoscope's field of view: black bars go, and most of a black vignette."""

import numpy as np

from dermedge.arrays import Array

BLACK = 60  # no channel of the surround is brighter
GRID = 128  # samples along each side
MAX_SURROUND = 0.06  # cutting off the last of a round vignette would lose more lesion than it gains
MIN_FIELD = 0.25  # of each side; a smaller lit patch is a dark frame, not a field of view
WHOLE = slice(None), slice(None)


def crop_to_field(frame: Array) -> Array:
    return frame[find_field(frame)]


def find_field(frame: Array) -> tuple[slice, slice]:
    """Rows and columns. A frame with a lit corner is left whole."""
    height, width, _ = frame.shape
    top, left = height // 50, width // 50
    if max(max(frame[y, x].tolist()) for y in (top, -1 - top) for x in (left, -1 - left)) > BLACK:
        return WHOLE
    rows, columns = (((np.arange(GRID) + 0.5) * length / GRID).astype(int) for length in (height, width))
    samples = frame[rows[:, None], columns]
    lit = np.maximum(np.maximum(samples[..., 0], samples[..., 1]), samples[..., 2]) > BLACK
    # A line must be lit for a tenth of its length, so that a caption or a reflection in the surround does not count.
    lit_rows, lit_columns = (np.flatnonzero(lit.mean(axis=axis) > 0.1) for axis in (1, 0))
    if min(len(lit_rows), len(lit_columns)) < MIN_FIELD * GRID:
        return WHOLE
    lit = lit[lit_rows[0] : lit_rows[-1] + 1, lit_columns[0] : lit_columns[-1] + 1]
    # Only what lies outside all lit samples of its row is surround: a black lesion is not.
    field = np.logical_or.accumulate(lit, axis=1) & np.logical_or.accumulate(lit[:, ::-1], axis=1)[:, ::-1]
    for margin in np.arange(0, 0.15, 0.01):  # at 0.15, the square lies inside the circle
        down, across = (round(margin * length) for length in field.shape)
        if field[down : len(field) - down, across : field.shape[1] - across].mean() >= 1 - MAX_SURROUND:
            break

    def span(lines: Array, inset: int, centres: Array, length: int) -> slice:
        first, last = lines[0] + inset, lines[-1] - inset
        return slice(centres[first] if first else 0, centres[last] + 1 if last < GRID - 1 else length)

    return span(lit_rows, down, rows, height), span(lit_columns, across, columns, width)
