"""Handing a trained bundle to the fleet."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dermedge import Classifier, names
from dermedge.bundle import Bundle
from dermedge.fleet.messages import Release
from dermedge.learning.examples import Examples
from dermedge_host import data
from dermedge_host.fleet import gate
from dermedge_host.fleet.rounds import close_round
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)


def validation_beside(bundle: Path) -> Path:
    """Where `train` lists the images that it held back."""
    return bundle.with_name(f"{bundle.name}.validation.csv")


def publish(state: HostState, bundle: Bundle, validation: Sequence[data.Sample]) -> Release | None:
    """Make the bundle the base of all later releases. Only the validation images' features are kept."""
    embedder = Classifier.load(bundle).embedder
    rows = list(data.each_frame(validation, lambda _, frame: embedder.embed(frame), "Reading validation images"))
    features = np.array(rows, np.float32).reshape(-1, bundle.width)
    if sum(at >= 0 for at in names.positions((s.label for s in validation), bundle.head.classes)) < gate.MIN_IMAGES:
        log.warning("too few validation images: rounds will be checked only on the bundle's own statistics")
    for name in bundle.head.classes:
        if (other := names.resolve(name, state.aliases)) != name:
            log.warning("the class %r serves as %r; to undo that, rename it to its own name", name, other)
    _ = state.key  # must exist before the first release
    before = state.releases(1)
    with state.db.transaction():
        state.set_base(bundle, Examples(features, [sample.label for sample in validation]))
        release = close_round(state)
    now = state.releases(1)[0]["classes"]
    if before and (lost := [name for name in before[0]["classes"] if not names.among(name, now)]):
        log.warning("this release lacks %s, until devices send them and they are approved", ", ".join(lost))
    return release
