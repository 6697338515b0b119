"""Scoring a bundle through the very code that a device runs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dermedge import Classifier, names
from dermedge.arrays import Array
from dermedge.tables import table
from dermedge.vocabulary import by_full_name
from dermedge_host import data
from dermedge_host.metrics import Scores, score

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    classes: tuple[str, ...]
    referred: Array  # for each class
    benign: Array  # likewise; a class that the bundle lacks is neither
    samples: Sequence[data.Sample]
    labels: Array
    probabilities: Array  # zeros where there was no answer
    refer: Array
    statuses: list[str]

    def scores(self, rows: Array | slice = slice(None)) -> Scores:
        labels = self.labels[rows]
        return score(self.classes, labels, self.probabilities[rows], self.refer[rows], self.referred, self.benign)


def evaluate(classifier: Classifier, samples: Sequence[data.Sample]) -> Scores:
    return predict(classifier, samples).scores()


def predict(classifier: Classifier, samples: Sequence[data.Sample]) -> Predictions:
    """Images of a class that the bundle lacks count as wrong."""
    head, known = classifier.voter.head, classifier.classes
    meant = {label: head.resolve(label) for label in {sample.label for sample in samples}}
    meant |= {label: by_full_name(own, known, {}) or own for label, own in meant.items() if not names.among(own, known)}
    truth = [meant[sample.label] for sample in samples]
    classes = names.distinct([*known, *sorted(truth)])
    if unknown := classes[len(known) :]:
        fate = "those images count as wrong, and are left out of the referral figures"
        log.warning("the bundle has no class %s, only %s; %s", ", ".join(unknown), ", ".join(known), fate)
    probabilities, refer = np.zeros((len(samples), len(classes))), np.zeros(len(samples), bool)
    verdicts = list(data.each_frame(samples, lambda _, frame: classifier.classify(frame), "Classifying"))
    for row, verdict in enumerate(verdicts):
        if verdict.probabilities:
            probabilities[row, : len(known)], refer[row] = list(verdict.probabilities.values()), verdict.refer
    labels = np.array(names.positions(truth, classes))
    referred, benign = (np.pad(own, (0, len(unknown))) for own in (head.referred, ~head.referred))
    return Predictions(classes, referred, benign, samples, labels, probabilities, refer, [v.status for v in verdicts])


def describe(scores: Scores) -> str:
    summary = [
        ("images", scores.images),
        ("with no answer", scores.declined),
        ("accuracy", scores.accuracy),
        ("balanced accuracy", scores.balanced_accuracy),
        ("macro AUC", scores.macro_auc),
        ("calibration error", scores.calibration_error),
        ("refer: sensitivity", scores.refer_sensitivity),
        ("refer: specificity", scores.refer_specificity),
    ]
    per_class = [(name, own.precision, own.recall, own.f1, own.images) for name, own in scores.per_class.items()]
    confusion = [(name, *row) for name, row in zip(scores.classes, scores.confusion_matrix, strict=True)]
    return "\n\n".join(
        [
            table(summary),
            table([("class", "precision", "recall", "F1", "images"), *per_class]),
            table([("true \\ predicted", *scores.classes), *confusion]),
        ]
    )
