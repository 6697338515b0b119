"""95% intervals from resampling whole lesions: images of one lesion are not independent evidence."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dermedge.arrays import Array
from dermedge_host.evaluation import Predictions
from dermedge_host.metrics import auc

RESAMPLES = 1000
MIN_FAMILIES = 5  # fewer give an interval that looks sure only because there is nothing to resample
HEADLINES = (
    "balanced_accuracy",
    "macro_auc",
    "refer_sensitivity",
    "refer_specificity",
    "accuracy",
    "calibration_error",
)

Key = str | tuple[str, int]  # a headline, or "recall" or "auc" with a class's position


class Estimate(NamedTuple):
    value: float | None
    low: float | None = None
    high: float | None = None


def estimates(predictions: Predictions, rows: Array, families: Array, by_class: bool = False) -> dict[Key, Estimate]:
    """The scores of these rows. `families` has a key for each of the predictions."""
    _, family = np.unique(families[rows], return_inverse=True)
    count, rng = family.max() + 1, np.random.default_rng(0)
    draws = defaultdict(list)
    for _ in range(RESAMPLES):
        times = np.bincount(rng.integers(count, size=count), minlength=count)
        for key, value in _figures(predictions, np.repeat(rows, times[family]), by_class).items():
            if value is not None:
                draws[key].append(value)

    def estimate(key: Key, value: float | None) -> Estimate:
        if value is None or len(set(family[_evidence(predictions, rows, key)])) < MIN_FAMILIES:
            return Estimate(value)
        # Repeating an image adds noise, which only ever raises a calibration error.
        bias = np.median(draws[key]) - value if key == "calibration_error" else 0
        low, high = (np.percentile(draws[key], [2.5, 97.5]) - bias).clip(0).tolist()
        return Estimate(value, low, high) if low < high else Estimate(value)  # no miss among few is no certainty

    return {key: estimate(key, value) for key, value in _figures(predictions, rows, by_class).items()}


def _figures(predictions: Predictions, rows: Array, by_class: bool) -> dict[Key, float | None]:
    scores = predictions.scores(rows)
    figures: dict[Key, float | None] = {name: getattr(scores, name) for name in HEADLINES}
    for label, own in enumerate(scores.per_class.values() if by_class else ()):
        figures["recall", label] = own.recall if own.images else None
        figures["auc", label] = auc(predictions.labels[rows] == label, predictions.probabilities[rows, label])
    return figures


def _evidence(predictions: Predictions, rows: Array, key: Key) -> Array:
    """Which of the rows a figure rests on."""
    labels = predictions.labels[rows]
    if isinstance(key, tuple):
        return labels == key[1]
    if key.startswith("refer_"):
        return (predictions.referred if key == "refer_sensitivity" else predictions.benign)[labels]
    return np.ones(len(rows), bool)
