"""How well probabilities match labels.

In plain NumPy: a report scores thousands of resamples, and scikit-learn would check its input for each.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from dermedge.arrays import Array

CALIBRATION_BINS = 15


class ClassScore(msgspec.Struct):
    precision: float
    recall: float
    f1: float
    images: int


class Scores(msgspec.Struct):
    images: int
    declined: int  # images with no answer; they count as wrong
    accuracy: float
    balanced_accuracy: float
    macro_auc: float | None
    calibration_error: float | None
    refer_sensitivity: float | None
    refer_specificity: float | None
    classes: list[str]
    per_class: dict[str, ClassScore]
    confusion_matrix: list[list[int]]  # a row for each true class


def auc(positive: Array, values: Array) -> float | None:
    """The chance that a positive outranks a negative, with ties as half; None unless there are both."""
    hits, others = np.sort(values[positive]), np.sort(values[~positive])
    if not len(hits) or not len(others):
        return None
    below = np.searchsorted(others, hits, "left").sum() + np.searchsorted(others, hits, "right").sum()
    return float(below / (2 * len(hits) * len(others)))


def macro_auc(labels: Array, probabilities: Array) -> float | None:
    """The mean of one-against-rest AUCs over the classes that have images; None with only one such class."""
    areas = (auc(labels == label, probabilities[:, label]) for label in np.unique(labels))
    return _mean(np.array([area for area in areas if area is not None]))


def reliability(labels: Array, probabilities: Array) -> tuple[Array, Array, Array]:
    """For each bin of confidence that has answers: their count, their mean confidence and the share that is right."""
    answered = probabilities.any(axis=1)
    confidence, right = probabilities.max(axis=1)[answered], (probabilities.argmax(axis=1) == labels)[answered]
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    counts = np.bincount(bins)
    stated, found = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (confidence, right))
    return counts[counts > 0], stated, found


def score(
    classes: Sequence[str], labels: Array, probabilities: Array, refer: Array, referred: Array, benign: Array
) -> Scores:
    """A row of zeros among the probabilities is an image that got no answer. `referred` and `benign` mark classes."""
    answered, width = probabilities.any(axis=1), len(classes)
    pairs = (labels * width + probabilities.argmax(axis=1))[answered]
    confusion = np.bincount(pairs, minlength=width**2).reshape(width, width)
    hits, images, guessed = confusion.diagonal(), np.bincount(labels, minlength=width), confusion.sum(axis=0)
    precision, recall, f1 = (hits / np.maximum(of, 0.5) for of in (guessed, images, (guessed + images) / 2))
    counts, stated, found = reliability(labels, probabilities)
    return Scores(
        images=len(labels),
        declined=int((~answered).sum()),
        accuracy=float(hits.sum() / len(labels)),
        balanced_accuracy=float(recall[images > 0].mean()),
        macro_auc=macro_auc(labels, probabilities),
        calibration_error=float(counts @ np.abs(found - stated) / counts.sum()) if answered.any() else None,
        refer_sensitivity=_mean(refer[referred[labels]]),
        refer_specificity=_mean((answered & ~refer)[benign[labels]]),
        classes=list(classes),
        per_class=dict(
            zip(classes, map(ClassScore, *(a.tolist() for a in (precision, recall, f1, images))), strict=True)
        ),
        confusion_matrix=confusion.tolist(),
    )


def _mean(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None
