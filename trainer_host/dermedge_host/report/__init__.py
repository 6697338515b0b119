"""`evaluate --report`: one HTML page with no script, that loads nothing. The template escapes all text."""

import base64
import io
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image
from sklearn.metrics import roc_curve

from dermedge import names
from dermedge.arrays import Array
from dermedge.files import write_atomically
from dermedge.inference.images import read_image
from dermedge.tables import cell
from dermedge.vocabulary import full_names
from dermedge_host import data
from dermedge_host.evaluation import Predictions
from dermedge_host.metrics import auc, reliability
from dermedge_host.report import intervals

MAX_SITES = 32
MISTAKES = 12  # of each kind
THUMBNAIL_SIDE = 256


class Mistake(NamedTuple):
    file: str
    thumbnail: str
    truth: str
    guess: str
    confidence: float
    refer: bool


def write(path: Path, predictions: Predictions, bundle: Path, source: Path, fast: bool, leaked: int | None) -> None:
    """`leaked` counts the images that training gave away; None if that is not known."""
    p, families = predictions, np.array(data.kin(predictions.samples))
    scores = p.scores()
    answered, risky, risk = p.probabilities.any(axis=1), p.referred[p.labels], p.probabilities @ p.referred
    judged = risky | p.benign[p.labels]
    missed = answered & risky & ~p.refer
    wrong = answered & ~missed & (p.probabilities.argmax(axis=1) != p.labels)
    sites = _sites(p)
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cell"] = cell
    page = environment.get_template("report.html").render(
        bundle=bundle.name,
        source=source.resolve().name,
        fast=fast,
        leaked=leaked,
        scores=scores,
        families=len(set(families)),
        grouped=any(data.identifiers(sample.columns) for sample in p.samples),
        resamples=intervals.RESAMPLES,
        min_families=intervals.MIN_FAMILIES,
        estimates=intervals.estimates(p, np.arange(len(families)), families, by_class=True),
        full_names=full_names(p.classes, {}),
        referred=p.referred,
        declined=Counter(status for status in p.statuses if status != "ok").most_common(),
        curves=[_curve(p.labels == label, p.probabilities[:, label]) for label in range(len(p.classes))],
        refer_curve=_curve(risky[judged], risk[judged]),
        refer_auc=auc(risky[judged], risk[judged]),
        bins=list(zip(*reliability(p.labels, p.probabilities), strict=True)),
        sites=[(name, len(rows), intervals.estimates(p, rows, families)) for name, rows in sites[:MAX_SITES]],
        site_count=len(sites),
        missed=_worst(p, families, missed, risk),
        missed_count=int(missed.sum()),
        wrong=_worst(p, families, wrong, p.probabilities[np.arange(len(families)), p.labels]),
        wrong_count=int(wrong.sum()),
    )
    write_atomically(path, page.encode())


def _sites(p: Predictions) -> list[tuple[str, Array]]:
    """Each site's rows, the largest first."""
    if not any("site" in sample.columns for sample in p.samples):
        return []
    given = [sample.columns.get("site", "(not given)") for sample in p.samples]
    sites = names.distinct(given)
    positions = np.array(names.positions(given, sites))
    return [(sites[at], np.flatnonzero(positions == at)) for at, _ in Counter(positions.tolist()).most_common()]


def _curve(positive: Array, values: Array) -> str | None:
    """A ROC curve as the points of a line in a square of 100, with the origin at its top."""
    if positive.all() or not positive.any():
        return None
    false, true, _ = roc_curve(positive, values)
    return " ".join(dict.fromkeys(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in zip(false, true, strict=True)))


def _worst(p: Predictions, families: Array, chosen: Array, belief: Array) -> list[Mistake]:
    """The chosen images in which the truth got the least belief, one of each lesion."""
    rows = np.flatnonzero(chosen)[np.argsort(belief[chosen], kind="stable")]
    rows = rows[np.sort(np.unique(families[rows], return_index=True)[1])][:MISTAKES]
    return [
        Mistake(
            p.samples[row].image.name,
            _thumbnail(p.samples[row].image),
            p.classes[p.labels[row]],
            p.classes[p.probabilities[row].argmax()],
            p.probabilities[row].max(),
            p.refer[row],
        )
        for row in rows
    ]


def _thumbnail(path: Path) -> str:
    image, buffer = Image.fromarray(read_image(path)), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
