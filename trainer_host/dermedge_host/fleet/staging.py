"""From a candidate to a release: the canaries' trial, and the operator's `promote`.

A candidate that has passed the gate goes to canaries that are online. One that goes offline, or is silent until the
time is up, is passed over. A candidate never outlives a withdrawal.
"""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from dermedge import names
from dermedge.fleet.messages import Release, Report, Trial
from dermedge_host.config import ReleaseConfig
from dermedge_host.errors import FleetError
from dermedge_host.fleet import audit, gate, history
from dermedge_host.fleet.history import Draft, Source
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

MAX_MISSED_TRIALS = 2  # in a row; then a device is asked again only by name, or once it has reconnected

_ABLE = """SELECT device, judges FROM statuses JOIN devices USING (device)
           WHERE online AND judges NOTNULL AND key NOTNULL AND NOT revoked AND (release = ?1 OR problem IS NULL)"""


def stage(
    state: HostState, config: ReleaseConfig, draft: Draft, unseen: Sequence[str], objection: str | None
) -> Release | None:
    db = state.db
    history.drop_candidate(state)
    db.insert(
        "candidates",
        manifest=draft.manifest,
        base=draft.base,
        stage="trial",
        balanced_accuracy=draft.balanced_accuracy,
        unseen=json.dumps(unseen),
        contents=json.dumps(draft.sources),
    )
    if objection:
        _refuse(state, objection)
        return None
    db.set(objection=None)
    assert state.release
    reliable = f"AND missed_trials < {MAX_MISSED_TRIALS}" if isinstance(config.canaries, int) else ""
    rows = db.query(f"{_ABLE} {reliable} ORDER BY release IS NOT ?1, missed_trials, device", state.release.number)
    for device in choose({device: json.loads(judges) for device, judges in rows}, config.canaries, unseen):
        db.insert("canaries", device=device)
    return conclude(state, config)


def choose(able: Mapping[str, Sequence[str]], wanted: int | Sequence[str], unseen: Sequence[str]) -> list[str]:
    """Those named; or as many as wanted, and one more for each class that neither the host nor those can judge."""
    if not isinstance(wanted, int):
        return [device for device in able if device in wanted]
    chosen = sorted(able, key=lambda device: not able[device])[:wanted]
    judged = Counter(names.identity(name) for device in chosen for name in able[device])
    for device, classes in able.items() if wanted else ():
        if any(names.among(name, unseen) and not judged[names.identity(name)] for name in classes):
            chosen.append(device)
            judged.update(map(names.identity, classes))
    return chosen


def trial(state: HostState) -> tuple[Trial | None, list[str]]:
    """The trial under way, and the canaries that can still report on it."""
    with state.db.transaction():
        if not (manifest := state.on_trial) or not (release := state.release):
            return None, []
        sql = f"{_ABLE} AND device IN (SELECT device FROM canaries WHERE report IS NULL)"
        silent = [device for device, _ in state.db.query(sql, release.number)]
        return Trial(history.parts(state, manifest), release.number), silent


def take_report(state: HostState, device: str, key: str, report: Report) -> None:
    state.registry.authenticate(device, key)
    if report.trial == trial(state)[0]:
        text = msgspec.json.encode(report).decode()
        state.db.query("UPDATE canaries SET report = ? WHERE device = ? AND report IS NULL", text, device)
        state.registry.set(device, missed_trials=0)


def conclude(state: HostState, config: ReleaseConfig, time_is_up: bool = False) -> Release | None:
    """End the trial, unless canaries are still to be heard."""
    db = state.db
    with db.transaction():
        current, silent = trial(state)
        if not current or (silent and not time_is_up):
            return None
        for device in silent:
            db.query("UPDATE devices SET missed_trials = missed_trials + 1 WHERE device = ?", device)
        asked = dict(db.query("SELECT device, report FROM canaries ORDER BY device"))
        reports = {device: msgspec.json.decode(text, type=Report) for device, text in asked.items() if text}
        if asked:
            audit.note(
                db,
                "trial",
                manifest=current.candidate.manifest,
                reported=[*reports],
                silent=[*asked.keys() - reports.keys()],
            )
        if objection := _objection(reports, json.loads(db.one("SELECT unseen FROM candidates"))):
            _refuse(state, objection)
            return None
        if not config.automatic or db.get("held"):
            db.query("UPDATE candidates SET stage = 'waiting'")
            return None
        canaries = f" and {len(reports)} of {len(asked)} canaries" if asked else ""
        return _release(state, f"passed the gate{canaries}{_remark(state)}")


def promote(state: HostState, force: bool = False) -> Release | None:
    """Release the candidate, and end the pause after a rollback. None if there was only the pause to end."""
    db = state.db
    with db.transaction():
        candidate, held = state.candidate(), db.get("held")
        if db.get("restart") or db.get("restored"):
            raise FleetError("a release without withdrawn data comes first; is `dermedge-host serve` running?")
        if not candidate and not held:
            raise FleetError("there is no candidate to promote")
        if candidate and candidate["stage"] != "waiting" and not force:
            why = f"was refused: {candidate['reason']}" if candidate["reason"] else "is still with the canaries"
            raise FleetError(f"the candidate {why}; to release it all the same, repeat with --force")
        db.set(held=None)
        audit.note(db, "promote", force=force, manifest=candidate and candidate["manifest"])
        return _release(state, "promoted by force" if force else "promoted") if candidate else None


def _remark(state: HostState) -> str:
    """On a candidate with a newly published base."""
    base, serving = state.db.one("SELECT base FROM candidates"), state.db.get("base")
    if base == serving:
        return ""
    if (bundle := state.bases.bundle(base)).trunks == state.bases.trunks(serving):
        return "; a new base"
    compared = len(state.bases.validation(base, bundle.width).of(bundle.head.classes)[1]) >= gate.MIN_IMAGES
    return "; new trunks" + ("" if compared else ", with too few images to compare them with the old")


def _objection(reports: Mapping[str, Report], unseen: Sequence[str]) -> str | None:
    for device, report in reports.items():
        if report.failure:
            return f"it fails on {device}: {report.failure}"
    found = gate.canaries_object((own for report in reports.values() for own in report.tallies), unseen)
    return found and f"on the canaries' held-back cases, {found}"


def _refuse(state: HostState, reason: str) -> None:
    db = state.db
    log.warning("the round's candidate is refused: %s", reason)
    db.query("UPDATE candidates SET stage = 'refused', reason = ?", reason)
    ((manifest, base),) = db.query("SELECT manifest, base FROM candidates")
    audit.note(db, "refusal", manifest=manifest, reason=reason)
    db.set(objection=reason)
    if base == db.get("upcoming"):  # asking again each round would keep the serving base from learning
        db.set(upcoming_objection=reason, upcoming_stopped=True)
        state.note_change()


def _release(state: HostState, reason: str) -> Release:
    ((manifest, base, contents, accuracy),) = state.db.query(
        "SELECT manifest, base, contents, balanced_accuracy FROM candidates"
    )
    sources = {device: Source(*own) for device, own in json.loads(contents).items()}
    return history.record(state, Draft(manifest, base, sources, accuracy), reason)
