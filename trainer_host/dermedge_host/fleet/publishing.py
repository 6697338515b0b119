"""Handing a trained bundle to the fleet, and a signed release to a clinic with no network."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import digest
from dermedge.fleet import carrying
from dermedge.fleet.messages import Release
from dermedge.inference.embedder import Embedder
from dermedge.learning.examples import Examples
from dermedge_host import data
from dermedge_host.config import HostConfig
from dermedge_host.errors import FleetError
from dermedge_host.fleet import audit, gate, history
from dermedge_host.fleet.rounds import close_round
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)


def validation_beside(bundle: Path) -> Path:
    """Where `train` lists the images that it held back."""
    return bundle.with_name(f"{bundle.name}.validation.csv")


def publish(
    state: HostState,
    bundle: Bundle,
    validation: Sequence[data.Sample],
    config: HostConfig | None = None,
    force: bool = False,
) -> Release | None:
    """Offer the bundle as the base of all later releases. Only the validation images' features are kept."""
    serving = state.base() if state.release else bundle
    features = _embed(bundle, validation)
    former = features if serving.trunks == bundle.trunks or not validation else _embed(serving, validation)
    if sum(at >= 0 for at in names.positions((s.label for s in validation), bundle.head.classes)) < gate.MIN_IMAGES:
        log.warning("too few validation images: rounds will be checked only on the bundle's own statistics")
        if serving.trunks != bundle.trunks:
            log.warning("without them, the gate cannot compare these trunks with those that serve")
    for name in bundle.head.classes:
        if (other := names.resolve(name, state.aliases)) != name:
            log.warning("the class %r serves as %r; to undo that, rename it to its own name", name, other)
    lesions = [str(number) for number in np.unique(data.kin(validation), return_inverse=True)[1]]
    _ = state.key  # must exist before the first release
    with state.db.transaction():
        if state.release and state.bases.trunks(state.db.get("base")) != serving.trunks:
            raise FleetError("the fleet has changed trunks meanwhile; publish again")
        offer(state, bundle, Examples(features, [sample.label for sample in validation], lesions), former, force)
        return close_round(state, config)


def offer(state: HostState, bundle: Bundle, validation: Examples, former_features: Array, force: bool = False) -> None:
    """Publishing the serving base again calls off a change."""
    db, manifest = state.db, digest(bundle.pack()[0])
    with db.transaction():
        audit.note(db, "publish", base=manifest, trunks=bundle.trunks, force=force)
        if manifest != db.get("upcoming"):
            db.query("DELETE FROM retired_classes")
        history.drop_candidate(state)
        db.set(upcoming_forced=force, upcoming_stopped=None, upcoming_objection=None, upcoming_missing=None)
        if not state.release or manifest == db.get("base"):
            state.set_base(bundle, validation)
        else:
            db.set(upcoming=state.bases.put(bundle, validation, former_features), held=None)
            db.query("UPDATE updates SET set_aside = NULL WHERE trunks = ?", bundle.trunks)
            state.note_change()


def export(state: HostState, config: HostConfig, path: Path) -> Release:
    with state.db.transaction():
        if state.db.get("restored"):
            raise FleetError("the restored host has not heard its devices yet; is `dermedge-host serve` running?")
        if state.db.get("restart"):
            close_round(state, config)
    with state.db.transaction():  # apart, so that no file holds a release that was never recorded
        if not (release := state.release):
            raise FleetError("nothing is published yet; run `dermedge-host publish BUNDLE`")
        carrying.write(path, state.keyring.sign(release), release.manifest, state.db)
        audit.note(state.db, "export", release=release.number)
    return release


def _embed(bundle: Bundle, samples: Sequence[data.Sample]) -> Array:
    embedder = Embedder.load(bundle.members)
    rows = list(data.each_frame(samples, lambda _, frame: embedder.embed(frame), "Reading validation images"))
    return np.array(rows, np.float32).reshape(-1, bundle.width)
