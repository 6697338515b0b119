"""A round: aggregate the latest updates, and stage the result if it differs from the serving release.

- A candidate must be no worse than the base, the last release and the best release.
- After a withdrawal the last release cannot stay and is no yardstick. A release follows at once, without weights and
  without canaries, and the base is the last resort. It lets in no device that was being kept out.
- A newly published base takes over once it covers every class and passes the gate. Until then the serving base
  goes on learning.
- Devices are asked for fresh weights only when class counts have moved, so rounds stop soon after labels do.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace

from dermedge import names
from dermedge.fleet.comparison import Entrant
from dermedge.fleet.messages import Release
from dermedge.learning.examples import Examples
from dermedge_host.config import HostConfig
from dermedge_host.errors import FleetError
from dermedge_host.fleet import audit, gate, history, staging
from dermedge_host.fleet.candidates import Maker
from dermedge_host.fleet.history import Source
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)


def close_round(state: HostState, config: HostConfig | None = None) -> Release | None:
    """The new release, if there is one yet. One transaction, so no update or withdrawal can slip in halfway."""
    db, config = state.db, config or HostConfig()
    with db.transaction():
        if not state.round_is_due:
            return None
        last, restart = state.release, db.get("restart")
        db.set(changes_settled=db.get("changes"), restart=False)
        complete = False
        if restart or not last:
            vetted = _vetted(state, config)
            reason = "something was withdrawn, renamed or marked" if last else "the first bundle"
            _start_afresh(state, config, db.get("base"), vetted, reason)
            complete = vetted is None
        if not _try_upcoming(state, config) and not complete:
            _try_serving_base(state, config)
        history.tidy(state)
        release = state.release
        return release if release and (not last or release.number != last.number) else None


def rollback(state: HostState, config: HostConfig, number: int | None = None) -> Release:
    """Serve an earlier release again under a new number, and pause releases until `promote` or `publish`.

    If its bundle is gone, as after any withdrawal, it is made again from what still stands of the updates in it.
    """
    db = state.db
    with db.transaction():
        if db.get("restored"):
            raise FleetError("the restored host has not heard its devices yet; is `dermedge-host serve` running?")
        if not (last := state.release):
            raise FleetError("nothing is released yet")
        found = state.releases(1, (db.get("held") or last.number) - 1 if number is None else number)
        if not found or number not in (None, found[0]["number"]) or number == last.number:
            raise FleetError(f"there is no earlier release{'' if number is None else f' {number}'}")
        target = found[0]["number"]
        draft = history.draft_of(state, target)
        if not state.bases.trunks(draft.base):
            raise FleetError(f"the bundle behind release {target} is no longer here; publish it again")
        audit.note(db, "rollback", to=target)
        withdrawn = bool(db.get("restart"))
        db.set(held=target, upcoming=None, restart=False)
        db.query("DELETE FROM retired_classes")
        db.query("UPDATE releases SET kept = 0 WHERE number > ?", target)
        if found[0]["kept"]:
            history.record(state, draft, f"rollback to {target}", retune=True, clean=True)
        else:
            how = "without what was withdrawn since" if withdrawn or target < last.clean_from else "from its updates"
            _start_afresh(
                state, config, draft.base, draft.sources, f"rollback to {target}, made again {how}", always=True
            )
        state.note_change()  # so that what is newer waits as a candidate
        assert state.release
        return state.release


def _released(state: HostState) -> Mapping[str, Source]:
    return history.draft_of(state, state.release.number).sources if state.release else {}


def _vetted(state: HostState, config: HostConfig) -> Mapping[str, Source] | None:
    """Who may be in a release that cannot wait; None if nobody is being kept out."""
    if state.db.get("held"):
        return _released(state)
    if state.release and (state.candidate() or not config.releases.automatic):
        # Leaving out those that have grown would take their classes out of service.
        return {device: own._replace(patients=None) for device, own in _released(state).items()}
    return None


def _start_afresh(
    state: HostState,
    config: HostConfig,
    base: str,
    vetted: Mapping[str, Source] | None,
    reason: str,
    always: bool = False,
) -> None:
    """With `vetted`, only from those devices, and only if they claim no more patients than they did then."""
    maker = Maker(state, config.aggregation, base, history.next_number(state))
    maker.screen({})
    if vetted is not None:
        maker.sources = {
            device: own
            for device, own in maker.sources.items()
            if (then := vetted.get(device)) and (then.patients is None or (own.patients or 0) <= then.patients)
        }
    candidate, harm = maker.make({})
    if harm:
        log.warning("the round's candidate is refused, and the base serves: %s", harm)
        candidate, maker.sources = maker.plain, {}
    draft, last = maker.store(candidate), state.release
    if always or not last or last.manifest != draft.manifest or last.number <= state.db.get("highest_seen", 0):
        history.record(state, draft, reason, retune=True, clean=True)
    else:  # what was taken back had not been released
        state.db.query("UPDATE releases SET kept = 1 WHERE number = ?", last.number)
        history.drop_candidate(state)
    state.db.set(objection=harm)


def _try_serving_base(state: HostState, config: HostConfig) -> None:
    assert state.release
    released = _released(state)
    maker = Maker(state, config.aggregation, state.db.get("base"), state.db.get("weights_from", 0))
    outliers = maker.screen(released)
    candidate, objection = maker.make(released)
    if not released.keys() & outliers:  # else earlier releases rest on an update that is no longer believed
        objection = objection or _worse_than_releases(state, candidate, maker.plain.cases, same_base=True)
    if (draft := maker.store(candidate)).manifest == state.release.manifest:
        history.drop_candidate(state)
        state.db.set(objection=None)
    elif draft.manifest != state.db.one("SELECT manifest FROM candidates"):
        staging.stage(state, config.releases, draft, gate.unseen(candidate), objection)


def _try_upcoming(state: HostState, config: HostConfig) -> bool:
    """Whether the upcoming base has given this round's candidate."""
    db = state.db
    if not (base := db.get("upcoming")) or db.get("upcoming_stopped"):
        return False
    maker = Maker(state, config.aggregation, base, history.next_number(state))
    maker.screen({})
    candidate, objection = maker.make({})
    covered = [*candidate.head.classes, *(name for (name,) in db.query("SELECT name FROM retired_classes"))]
    missing = [name for name in state.current_classes() if not names.among(name, covered)]
    if forced := db.get("upcoming_forced"):
        objection = None
    elif not missing and not objection:
        objection = _worse_than_serving_base(state, base, candidate)
    if objection and objection != db.get("upcoming_objection"):
        audit.note(db, "refusal", base=base, reason=objection)
    db.set(upcoming_missing=json.dumps(missing), upcoming_objection=objection)
    if missing or objection:
        return False
    if forced:
        history.record(state, maker.store(candidate), "published by force")
    else:
        staging.stage(state, config.releases, maker.store(candidate), gate.unseen(candidate), None)
    return True


def _worse_than_serving_base(state: HostState, upcoming: str, candidate: Entrant) -> str | None:
    serving = state.base()
    cases = state.bases.validation(upcoming, serving.width, former=True)
    if not cases.labels and state.bases.trunks(upcoming) == serving.trunks:  # the serving base's images will do
        cases = state.bases.validation(state.db.get("base"), serving.width)
        candidate = replace(candidate, cases=cases)
    return _worse_than_releases(state, candidate, cases, same_base=False)


def _worse_than_releases(state: HostState, candidate: Entrant, cases: Examples, same_base: bool) -> str | None:
    """`cases` are the candidate's validation images, in the feature space that serves."""
    assert state.release
    for number in dict.fromkeys(filter(None, [state.release.number, history.best(state)])):
        bundle = state.db.bundle(history.draft_of(state, number).manifest)
        reference = Entrant(candidate.space if same_base else bundle.space, bundle.head, cases)
        if objection := gate.objection(candidate, reference):
            return f"against release {number}, {objection}"
    return None
