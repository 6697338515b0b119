"""From labelled images to a bundle, with frozen trunks."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.inference.embedder import Embedder
from dermedge.inference.field import crop_to_field
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.inference.quality import Quality, measure
from dermedge.inference.resizing import resize
from dermedge.learning.calibration import calibrate
from dermedge.learning.fitting import Points
from dermedge.learning.groups import is_held_back
from dermedge.learning.head import Head, Voter
from dermedge.learning.screening import Scope, distance
from dermedge_host import data, depth, heads, scope, trunks
from dermedge_host.errors import DataError
from dermedge_host.progress import progress

log = logging.getLogger(__name__)

ISIC_BENIGN = ("NV", "BKL", "DF", "VASC")
MIN_FAMILIES = 2  # for each class: cross-validation needs two, and the mean of one would be that lesion's embedding
VIEWS_A_CLASS = 1500  # small classes get up to 8 turned and mirrored views of each image, large ones 2


def train(
    samples: Sequence[data.Sample],
    weights: Path | None = None,
    benign: Sequence[str] | None = None,
    modalities: Sequence[data.Sample] = (),
    skin: bool = True,
) -> tuple[Bundle, list[data.Sample]]:
    """The bundle, and the held-back samples, which took no part in it. Only `skin` is turned and quality-checked."""
    scope.modalities(modalities)  # fail before the long work
    classes = sorted({sample.label for sample in samples}, key=names.identity)
    if unknown := [name for name in benign or () if not names.among(name, classes)]:
        raise DataError(f"--benign names {unknown[0]!r}, but the classes are {', '.join(classes)}")
    samples = sorted(samples, key=lambda sample: sample.image)
    labels, families = np.array(names.positions((s.label for s in samples), classes)), np.array(data.kin(samples))
    held = _hold_back(classes, labels, families)
    validation = [sample for sample, back in zip(samples, held, strict=True) if back]
    samples = [sample for sample, back in zip(samples, held, strict=True) if not back]
    labels, families = labels[~held], families[~held]

    model = trunks.load_pretrained(weights)
    shapes = depth.choose(model, samples, labels, families)
    members = tuple(trunks.make_member(model, *shape, heat=shape is shapes[-1]) for shape in shapes)
    log.info("members: %s", ", ".join(f"{member.depth} at {member.size} px" for member in members))
    embedder = Embedder(members, OnnxEngine([member.graph for member in members]))
    measured = data.each_frame([*samples, *validation], partial(_quality, members[0].size), "Checking images")
    quality = scope.least_quality(np.array(list(measured)), skin)
    points, images = _embed(embedder, samples, labels, families, 8 if skin else 2)
    widths = [len(member.test_output) for member in members]
    space, head = heads.fit_head(points, widths, classes, ISIC_BENIGN if benign is None else benign)
    if head.referred.all():
        log.warning("no class is marked benign, so every verdict will say 'refer'; name them with --benign")
    plain = np.unique(images, return_index=True)[1]
    head, limits = _cross_validated(head, points, plain, families[images], widths)
    if modalities:
        limits = scope.with_modality(limits, embedder, modalities, points.features[plain])
    return Bundle(members, space, head, limits, quality), validation


def _hold_back(classes: Sequence[str], labels: Array, families: Array) -> Array:
    if len(classes) < 2:
        raise DataError(f"training needs at least two classes, and the data has only {classes[0]!r}")
    held = np.array([is_held_back(family) for family in families])
    for label, name in enumerate(classes):
        own = labels == label
        if len(set(families[own])) < MIN_FAMILIES:
            raise DataError(f"the class {name!r} has only one lesion or patient; add another, or leave the class out")
        if len(set(families[own & ~held])) < MIN_FAMILIES:
            held &= ~np.isin(families, families[own])
    return held


def _embed(
    embedder: Embedder, samples: Sequence[data.Sample], labels: Array, families: Array, most: int
) -> tuple[Points, Array]:
    """A point for each view, and the image that each is of. A lesion or patient counts once, as in an update."""
    views = np.clip(VIEWS_A_CLASS // np.bincount(labels)[labels], 2, most)

    def embed(position: int, frame: Array) -> list[Array]:
        inputs = embedder.prepare(frame)
        others = np.random.default_rng(position).permutation(most - 1)[: views[position] - 1] + 1
        return [embedder.features([_view(pixels, view) for pixels in inputs]) for view in (0, *others)]

    features = np.array([row for rows in data.each_frame(samples, embed, "Extracting features") for row in rows])
    sizes = Counter(pairs := list(zip(families, labels, strict=True)))
    counts = 1 / (views * [sizes[pair] for pair in pairs])
    images = np.repeat(np.arange(len(samples)), views)
    return Points.cases(features, labels[images], counts[images]), images


def _quality(size: int, _: int, frame: Array) -> Quality:
    return measure(resize(crop_to_field(frame), size))


def _view(pixels: Array, number: int) -> Array:
    """One of a square's eight turns and mirror images."""
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if number % 2 else pixels, (0, 2, 1, 3)[number // 2]))


def _cross_validated(
    head: Head, points: Points, plain: Array, families: Array, widths: Sequence[int]
) -> tuple[Head, Scope]:
    """Calibrate on out-of-fold results for the `plain` views: there are ten times as many as held-back images."""
    labels = points.labels[plain]
    logits, distances = np.full((2, len(labels), len(head.classes)), -30.0), np.zeros(len(labels))
    for fold in progress(heads.folds(points.labels, families), "Calibrating", heads.FOLDS, "fold"):
        others, unseen = points[~fold], points.features[plain[fold[plain]]]
        present, renumbered = np.unique(others.labels, return_inverse=True)
        space, trial = heads.fit_head(
            replace(others, labels=renumbered), widths, [head.classes[n] for n in present], ()
        )
        distances[fold[plain]] = distance(space, trial, unseen)
        for table, fast in zip(logits, (True, False), strict=True):
            table[np.ix_(fold[plain], present)] = Voter(space, trial, fast).logits(unseen)
    fast_one, ensemble = (calibrate(table, labels, head.referred) for table in logits)
    return replace(head, fast=fast_one, ensemble=ensemble), scope.by_distance(distances)
