"""Recording releases. Numbers only rise, and only bundles that a rollback or the gate may need are kept."""

import json
import logging
from typing import NamedTuple

import msgspec

from dermedge import names
from dermedge.fleet.messages import Parts, Release
from dermedge_host.fleet import audit
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

RETUNE_AFTER_GROWTH = 1.2  # of any class's count
KEPT_RELEASES = 5  # beside the best, and the last on the base before


class Source(NamedTuple):
    """An update in a release. A release from schema 1 knows only its sequence number."""

    sequence: int
    sha256: str | None = None
    patients: int | None = None


class Draft(NamedTuple):
    manifest: str
    base: str
    sources: dict[str, Source]
    balanced_accuracy: float | None


def draft_of(state: HostState, number: int) -> Draft:
    (row,) = state.releases(1, number)
    sources = {device: Source(own, **row["sources"].get(device, {})) for device, own in row["updates"].items()}
    return Draft(row["manifest"], row["base"], sources, row["balanced_accuracy"])


def next_number(state: HostState) -> int:
    return max(state.release.number if state.release else 0, state.db.get("highest_seen", 0)) + 1


def parts(state: HostState, manifest: str) -> Parts:
    return Parts(manifest, state.db.one("SELECT length(data) FROM parts WHERE digest = ?", manifest))


def best(state: HostState) -> int | None:
    """Of the kept releases on the serving base, by balanced accuracy on its validation data."""
    sql = """SELECT number FROM releases WHERE kept AND base = ? AND balanced_accuracy NOTNULL
             ORDER BY balanced_accuracy DESC, number DESC"""
    return state.db.one(sql, state.db.get("base"))


def record(state: HostState, draft: Draft, reason: str, retune: bool = False, clean: bool = False) -> Release:
    """`retune`: all weights so far expire. `clean`: no device may return to an earlier release."""
    db, last, number = state.db, state.release, next_number(state)
    head = db.bundle(draft.manifest).head
    if switched := draft.base != db.get("base"):
        _switch(state, draft.base, head.classes)
    counts = dict(zip(head.classes, head.counts.tolist(), strict=True))
    tuned_for, tune_from = json.loads(db.get("tuned_for", "{}")), last.tune_from if last else 0
    retune = retune or switched
    if retune or any(count > RETUNE_AFTER_GROWTH * tuned_for.get(name, 0) for name, count in counts.items()):
        # Weights from the previous call stay good until the next; older ones expire.
        weights_from = number if retune else max(db.get("weights_from", 0), tune_from)
        db.set(tuned_for=json.dumps(counts), weights_from=weights_from)
        tune_from = number
    clean_from = number if clean or not last else last.clean_from
    release = Release(number, draft.manifest, parts(state, draft.manifest).manifest_bytes, tune_from, clean_from)
    sources = {device: {"sha256": own.sha256, "patients": own.patients} for device, own in draft.sources.items()}
    db.insert(
        "releases",
        number=number,
        made_at=audit.now(),
        manifest=draft.manifest,
        base=draft.base,
        classes=json.dumps(head.classes),
        updates=json.dumps({device: own.sequence for device, own in draft.sources.items()}),
        sources=json.dumps(sources),
        balanced_accuracy=draft.balanced_accuracy,
        reason=reason,
        kept=True,
    )
    audit.note(db, "release", release=number, reason=reason, manifest=draft.manifest, updates=len(sources))
    db.set(release=msgspec.json.encode(release), objection=None)
    drop_candidate(state)
    tidy(state)
    log.info("release %d: %s", number, reason)
    return state.release or release


def drop_candidate(state: HostState) -> None:
    for table in ("candidates", "canaries"):
        state.db.query(f"DELETE FROM {table}")


def tidy(state: HostState) -> None:
    """Make the announcement name the upcoming trunks, and delete what nothing needs any more."""
    db, base, upcoming, release = state.db, state.db.get("base"), state.db.get("upcoming"), state.release
    assert release
    other = upcoming and state.bases.trunks(upcoming) != state.bases.trunks(base)
    if (wanted := parts(state, upcoming) if other else None) != release.upcoming:
        revised = msgspec.structs.replace(release, upcoming=wanted, revision=release.revision + 1)
        db.set(release=msgspec.json.encode(revised))
    before = db.one("SELECT max(number) FROM releases WHERE base != ?", base)
    recent = db.query("SELECT number, base FROM releases ORDER BY number DESC LIMIT ?", KEPT_RELEASES)
    needed = {before, best(state), *(number for number, _ in recent)}
    for (number,) in db.query("SELECT number FROM releases WHERE kept"):
        if number not in needed:
            db.query("UPDATE releases SET kept = 0 WHERE number = ?", number)
    bases = {base, upcoming, db.one("SELECT base FROM releases WHERE number = ?", before), *(own for _, own in recent)}
    for (manifest,) in db.query("SELECT manifest FROM bases"):
        if manifest not in bases:
            db.query("DELETE FROM bases WHERE manifest = ?", manifest)
    sql = """SELECT manifest FROM releases WHERE kept
             UNION SELECT manifest FROM bases UNION SELECT manifest FROM candidates"""
    db.keep_bundles(release.manifest, *(manifest for (manifest,) in db.query(sql)))


def _switch(state: HostState, base: str, classes: tuple[str, ...]) -> None:
    """Classes that came with the former base live on in devices' updates, as approved ones, and stay benign."""
    db, former, own = state.db, state.base().head, state.bases.bundle(base).head
    retired = [name for (name,) in db.query("SELECT name FROM retired_classes") if not names.among(name, classes)]
    for name in state.approved:
        if names.among(former.resolve(name), retired):
            db.query("DELETE FROM approved_classes WHERE name = ?", name)
    for name in classes:
        if not names.among(name, [*own.classes, *state.approved]):
            db.insert("approved_classes", name=name)
    for name in inherited_benign(former.benign, classes, own.classes):
        db.query("INSERT OR IGNORE INTO marks VALUES (?, ?, 1)", names.identity(name), name)
    db.query("DELETE FROM retired_classes")
    db.set(base=base, upcoming=None)


def inherited_benign(benign: tuple[str, ...], classes: tuple[str, ...], judged: tuple[str, ...]) -> list[str]:
    """Of `classes`, those that were benign, and on which the new base has no word of its own."""
    return [name for name in classes if names.among(name, benign) and not names.among(name, judged)]
