"""From labelled images to a bundle."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.inference.embedder import Embedder
from dermedge.inference.quality import Quality, measure
from dermedge.learning.fitting import Points
from dermedge.learning.groups import is_held_back
from dermedge.learning.whitening import SHRINKAGE
from dermedge_host import data, depth, heads, parity, quantising, scope, trunks, unseen
from dermedge_host.errors import DataError
from dermedge_host.finetuning.run import Recipe, fine_tune

log = logging.getLogger(__name__)

ISIC_BENIGN = ("NV", "BKL", "DF", "VASC")
MIN_FAMILIES = 2  # for each class: cross-validation needs two, and the mean of one would be that lesion's embedding
VIEWS_A_CLASS = 1500  # small classes get up to 8 turned and mirrored views of each image, large ones 2

# A fine-tuned trunk knows its training images by heart along the faint directions, which whitening would magnify.
TUNED_SHRINKAGE = 0.95
CALIBRATION_PIXELS = 64 * 224**2  # for INT8, of each member; their activations are in memory together


@dataclass(frozen=True)
class _Part:
    samples: list[data.Sample]
    labels: Array
    families: Array


class _Choice(NamedTuple):
    model: Any
    depth: str
    size: int
    flips: tuple[int, ...]


def train(
    samples: Sequence[data.Sample],
    weights: Path | None = None,
    benign: Sequence[str] | None = None,
    modalities: Sequence[data.Sample] = (),
    skin: bool = True,
    trunk: str = trunks.DEFAULT,
    recipe: Recipe | None = None,
) -> tuple[Bundle, list[data.Sample]]:
    """The bundle, and the held-back samples, from which no trunk or head has learned.

    Only `skin` is turned and quality-checked. Without a recipe the trunks stay frozen; with one, all processes but the
    leader end once they are tuned.
    """
    scope.modalities(modalities)  # fail before the long work
    classes = sorted({sample.label for sample in samples}, key=names.identity)
    if unknown := [name for name in benign or () if not names.among(name, classes)]:
        raise DataError(f"--benign names {unknown[0]!r}, but the classes are {', '.join(classes)}")
    counts = Counter(sample.label for sample in samples)
    log.info("images by class: %s", ", ".join(f"{name} {counts[name]}" for name in classes))
    taught, held = _split(sorted(samples, key=lambda sample: sample.image), classes)
    chosen = _trunks(trunks.load_pretrained(weights, trunk), taught, skin, recipe)
    members = tuple(trunks.make_member(own.model, own.depth, own.size, own is chosen[-1], own.flips) for own in chosen)
    embedder, widths = Embedder.load(members), [len(member.test_output) for member in members]

    points, images, measured = _embed(embedder, taught, 8 if skin else 2)
    plain, benign = np.unique(images, return_index=True)[1], ISIC_BENIGN if benign is None else benign
    space, head = heads.fit_head(points, widths, classes, benign, TUNED_SHRINKAGE if recipe else SHRINKAGE)
    if head.referred.all():
        log.warning("no class is marked benign, so every verdict will say 'refer'; name them with --benign")
    inputs = _inputs(embedder, held.samples, "Reading held-back images")
    if recipe:  # cross-validation would test on images that the trunks know
        features = np.array([embedder.features(own) for own in inputs], np.float32).reshape(-1, sum(widths))
        results = unseen.held_back(space, head, features, held.labels, held.families, points.features[plain])
    else:
        results = unseen.cross_validated(head, points, plain, taught.families[images], widths)
    head, limits = results.calibrate(head), scope.by_distance(results.distances)
    if modalities:
        limits = scope.with_modality(limits, embedder, modalities, points.features[plain])
    quality = scope.least_quality(np.array([*measured, *(measure(own[0]) for own in inputs)]), skin)
    bundle = Bundle(members, space, head, limits, quality)
    if trunk == trunks.DEFAULT and len(inputs) >= parity.MIN_IMAGES:
        bundle = parity.with_int8(bundle, _quantised(embedder, chosen, taught), inputs)
    return bundle, held.samples


def _split(samples: Sequence[data.Sample], classes: Sequence[str]) -> tuple[_Part, _Part]:
    """Those to learn from, and those held back."""
    labels, families = np.array(names.positions((s.label for s in samples), classes)), np.array(data.kin(samples))
    if len(classes) < 2:
        raise DataError(f"training needs at least two classes, and the data has only {classes[0]!r}")
    held = np.array([is_held_back(family) for family in families])
    for label, name in enumerate(classes):
        own = labels == label
        if len(set(families[own])) < MIN_FAMILIES:
            raise DataError(f"the class {name!r} has only one lesion or patient; add another, or leave the class out")
        if len(set(families[own & ~held])) < MIN_FAMILIES:
            held &= ~np.isin(families, families[own])
    taught, back = (
        _Part([samples[n] for n in np.flatnonzero(own).tolist()], labels[own], families[own]) for own in (~held, held)
    )
    return taught, back


def _trunks(model: Any, part: _Part, skin: bool, recipe: Recipe | None) -> list[_Choice]:
    def choose() -> list[tuple[str, int]]:
        shapes = depth.choose(model, part.samples, part.labels, part.families)
        log.info("members: %s", ", ".join(f"{name} at {size} px" for name, size in shapes))
        return shapes

    shapes = recipe.team.from_leader(choose) if recipe else choose()
    models = fine_tune(model, shapes, part.samples, part.labels, skin, recipe) if recipe else [model] * len(shapes)
    if recipe and not recipe.team.leads:
        raise SystemExit
    # All but the fast member take a second view, except frozen ones on skin, which gain little by it.
    flips = (1,) if not skin else (0, 1) if recipe else ()
    return [_Choice(models[number], *shape, flips if number else ()) for number, shape in enumerate(shapes)]


def _inputs(embedder: Embedder, samples: Sequence[data.Sample], doing: str) -> list[list[Array]]:
    return list(data.each_frame(samples, lambda _, frame: embedder.prepare(frame), doing))


def _quantised(embedder: Embedder, chosen: Sequence[_Choice], part: _Part) -> list[bytes]:
    chances = 1 / np.bincount(part.labels)[part.labels]
    counts = [CALIBRATION_PIXELS // own.size**2 for own in chosen]
    count = min(max(counts), len(chances))
    rows = np.random.default_rng(0).choice(len(chances), count, replace=False, p=chances / chances.sum())
    inputs = _inputs(embedder, [part.samples[row] for row in rows], "Calibrating INT8")
    return [
        quantising.quantise(trunks.layers(model, model.trunk.depths[name]), np.array(images[:most]), flips)
        for (model, name, _, flips), images, most in zip(chosen, zip(*inputs, strict=True), counts, strict=True)
    ]


def _embed(embedder: Embedder, part: _Part, most: int) -> tuple[Points, Array, Sequence[Quality]]:
    """A point for each view, the image that each is of, and each image's quality.

    A lesion or patient counts once, as in an update.
    """
    labels = part.labels
    views = np.clip(VIEWS_A_CLASS // np.bincount(labels)[labels], 2, most)

    def embed(position: int, frame: Array) -> tuple[list[Array], Quality]:
        inputs = embedder.prepare(frame)
        others = np.random.default_rng(position).permutation(most - 1)[: views[position] - 1] + 1
        rows = [embedder.features([_view(pixels, view) for pixels in inputs]) for view in (0, *others)]
        return rows, measure(inputs[0])

    features, measured = zip(*data.each_frame(part.samples, embed, "Extracting features"), strict=True)
    sizes = Counter(pairs := list(zip(part.families, labels, strict=True)))
    counts = 1 / (views * [sizes[pair] for pair in pairs])
    images = np.repeat(np.arange(len(labels)), views)
    return Points.cases(np.concatenate(features), labels[images], counts[images]), images, measured


def _view(pixels: Array, number: int) -> Array:
    """One of a square's eight turns and mirror images."""
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if number % 2 else pixels, (0, 2, 1, 3)[number // 2]))
