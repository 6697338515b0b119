"""How well probabilities match labels."""

from collections.abc import Sequence

import msgspec
import numpy as np
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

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


def macro_auc(labels: Array, probabilities: Array) -> float | None:
    """The mean of one-against-rest AUCs over the classes that have images; None with only one such class."""
    present = np.unique(labels)
    if len(present) < 2:
        return None
    return float(np.mean([roc_auc_score(labels == label, probabilities[:, label]) for label in present]))


def score(classes: Sequence[str], labels: Array, probabilities: Array, refer: Array, referred: Array) -> Scores:
    """A row of zeros among the probabilities is an image that got no answer. `referred` marks classes."""
    answered = probabilities.any(axis=1)
    guesses = np.where(answered, probabilities.argmax(axis=1), -1)
    table = precision_recall_fscore_support(labels, guesses, labels=range(len(classes)), zero_division=0)
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (labels[answered], guesses[answered]), 1)
    confidence = probabilities[answered].max(axis=1)
    gaps = np.bincount((confidence * CALIBRATION_BINS).astype(int), (guesses == labels)[answered] - confidence)
    return Scores(
        images=len(labels),
        declined=int((~answered).sum()),
        accuracy=float((guesses == labels).mean()),
        balanced_accuracy=float(table[1][table[3] > 0].mean()),
        macro_auc=macro_auc(labels, probabilities),
        calibration_error=float(np.abs(gaps).sum() / answered.sum()) if answered.any() else None,
        refer_sensitivity=_share(refer[referred[labels]]),
        refer_specificity=_share((answered & ~refer)[~referred[labels]]),
        classes=list(classes),
        per_class={
            name: ClassScore(float(precision), float(recall), float(f1), int(images))
            for name, precision, recall, f1, images in zip(classes, *table, strict=True)
        },
        confusion_matrix=confusion.tolist(),
    )


def _share(flags: Array) -> float | None:
    return float(flags.mean()) if len(flags) else None
