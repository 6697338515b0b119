"""Training what a bundle answers for: the modality head, how far an image may lie, and how poor it may be."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.inference.embedder import Embedder
from dermedge.inference.quality import FLAW_OF, Quality
from dermedge.learning.fitting import Points
from dermedge.learning.head import Voter
from dermedge.learning.screening import Scope
from dermedge_host import data
from dermedge_host.errors import DataError
from dermedge_host.heads import fit_head

log = logging.getLogger(__name__)

ROOM = 2.0  # times the distance that 99.5% of unseen training images stay within
ADMITTED_SHARE = 0.1  # of the lesion images
STRAY_SHARE, STRAY_IMAGES = 0.005, 10
LESION_IMAGES = 600  # that join their modality's images, to show it more cameras and diseases


def by_distance(distances: Sequence[Array]) -> Scope:
    return Scope(ROOM * max(float(np.quantile(own, 0.995)) for own in distances) + 1e-3)


def least_quality(measured: Array, skin: bool = True) -> Quality:
    """The usual limits, but for any that would turn away more than a few stray training images."""
    if not skin:
        return Quality(0, 0, 0, 0, 0)
    limits = list(Quality())
    for column, (values, flaw) in enumerate(zip(measured.T, FLAW_OF, strict=True)):
        failing = int((values < limits[column]).sum())
        if failing > max(STRAY_SHARE * len(values), min(STRAY_IMAGES, len(values) / 4)):
            log.warning("%d training images look %s, so this bundle will accept such frames", failing, flaw)
            limits[column] = 0.8 * float(values.min())
    return Quality(*limits)


def modalities(samples: Sequence[data.Sample]) -> tuple[str, ...]:
    classes = tuple(sorted({sample.label for sample in samples}, key=names.identity))
    if len(classes) == 1:
        raise DataError(f"--modality needs at least two modalities, and the data has only {classes[0]!r}")
    return classes


def with_modality(scope: Scope, embedder: Embedder, samples: Sequence[data.Sample], lesions: Array) -> Scope:
    """The modalities that the lesion images turn out to have are admitted."""
    classes, widths = modalities(samples), [len(member.test_output) for member in embedder.members]
    features = np.array(list(data.each_frame(samples, lambda _, frame: embedder.embed(frame), "Reading modalities")))
    points = Points.cases(
        features, np.array(names.positions((s.label for s in samples), classes)), np.ones(len(samples))
    )
    found = Voter(*fit_head(points, widths, classes)).logits(lesions).argmax(axis=1)
    admitted = np.flatnonzero(np.bincount(found) >= ADMITTED_SHARE * len(found))
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(found, admitted)))[:LESION_IMAGES]
    space, head = fit_head(points + Points.cases(lesions[chosen], found[chosen], np.ones(len(chosen))), widths, classes)
    log.info("the lesion head answers for: %s", ", ".join(classes[position] for position in admitted))
    return replace(
        scope, modality=head, modality_space=space, admitted=tuple(classes[position] for position in admitted)
    )
