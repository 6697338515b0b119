"""Commands that make, show and take back releases."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dermedge.commands import Args, Command, print_json
from dermedge.tables import cell, table
from dermedge_host.cli.options import host_state, make_room
from dermedge_host.errors import DataError, FleetError

if TYPE_CHECKING:
    from dermedge.fleet.messages import Release
    from dermedge_host.fleet.state import HostState


def register(command: Command) -> None:
    adders = {
        work: command(work, state=True)
        for work in (publish, retire, status, releases, promote, rollback, export, audit)
    }
    for add in adders.values():
        add("--json", action="store_true", help="print JSON")
    adders[publish]("bundle", type=Path, metavar="BUNDLE")
    adders[publish](
        "--validation", type=Path, metavar="DATA", help="default: the list that train wrote beside the bundle"
    )
    adders[publish]("--force", action="store_true", help="even if the gate or the canaries would refuse it")
    adders[retire]("names", nargs="+", metavar="CLASS")
    adders[releases]("number", type=int, nargs="?", metavar="RELEASE", help="show the updates in this one")
    adders[promote]("--force", action="store_true", help="even if it was refused, or canaries are still trying it")
    adders[rollback]("number", type=int, nargs="?", metavar="RELEASE", help="default: the one before the latest")
    adders[export]("file", type=Path, metavar="FILE")
    for work in (releases, audit):
        adders[work]("--limit", type=_limit, default=100, metavar="N", help="the latest N (default 100)")


def publish(args: Args) -> None:
    """hand a trained bundle to the fleet"""
    from dermedge.bundle import Bundle
    from dermedge_host import data, leaks
    from dermedge_host.fleet import publishing

    bundle, listed = Bundle.read(args.bundle), publishing.validation_beside(args.bundle)
    source = args.validation or (listed if listed.exists() else None)
    try:
        validation = data.load(source) if source else []
    except DataError as error:
        raise DataError(f"{error}\nthat is the validation data; name other images with --validation") from error
    if args.validation:
        leaks.from_training(args.bundle, validation)
    with host_state(args, create=True) as (settings, state):
        release = publishing.publish(state, bundle, validation, settings, args.force)
        _tell(args, state, release, "the fleet already has this bundle")
        if (state.upcoming() or {}).get("objection"):
            raise FleetError("the gate keeps the bundle back, and checks it again as devices send updates")


def retire(args: Args) -> None:
    """let a published bundle serve without classes that it still lacks"""
    from dermedge_host.fleet import decisions
    from dermedge_host.fleet.rounds import close_round

    with host_state(args) as (settings, state):
        with state.db.transaction():
            for name in args.names:
                decisions.retire(state, name)
        _tell(args, state, close_round(state, settings), "retired")


def status(args: Args) -> None:
    """show the latest releases, what waits to be released, and the devices"""
    with host_state(args) as (_, state), state.db.transaction():
        latest, devices, pending = state.releases(10), state.devices(), _pending(state)
    if args.json:
        brief = [{key: value for key, value in own.items() if key != "sources"} for own in latest]
        return print_json({"releases": brief, "devices": devices, **pending})
    rows = [
        (
            d["device"],
            d["identity"],
            "yes" if d["online"] else "no",
            d["release"],
            d["update"],
            sum(d["patients"].values()),
            d["drift"],
            d["problem"],
        )
        for d in devices
    ]
    header = ("device", "identity", "online", "release", "update", "patients", "drift", "problem")
    print(_history(latest), table([header, *rows]), *_sentences(pending), sep="\n\n")


def releases(args: Args) -> None:
    """list releases, newest first, or the updates in one"""
    with host_state(args) as (_, state):
        found = state.releases(args.limit) if args.number is None else state.releases(1, args.number)
    if args.number is None:
        return print_json(found) if args.json else print(_history(found))
    if not found or found[0]["number"] != args.number:
        raise FleetError(f"there is no release {args.number}")
    if args.json:
        return print_json(found[0])
    sources = found[0]["sources"]
    rows = [
        (device, sequence, *map(sources.get(device, {}).get, ("patients", "sha256")))
        for device, sequence in found[0]["updates"].items()
    ]
    print(_history(found), table([("device", "update", "patients", "sha256"), *rows]), sep="\n\n")


def promote(args: Args) -> None:
    """release the candidate that waits, and end the pause after a rollback"""
    from dermedge_host.fleet import staging

    with host_state(args) as (_, state):
        _tell(args, state, staging.promote(state, args.force), "releases are no longer paused")


def rollback(args: Args) -> None:
    """serve an earlier release again, and pause releases until `promote`"""
    from dermedge_host.fleet import rounds

    with host_state(args) as (settings, state):
        _tell(args, state, rounds.rollback(state, settings, args.number), "")


def export(args: Args) -> None:
    """write the serving release to a signed file, for `dermedge install`"""
    from dermedge.fleet.carrying import ANNOUNCEMENT
    from dermedge_host.fleet import publishing

    make_room(file := args.file, "export", ANNOUNCEMENT.encode())
    with host_state(args) as (settings, state):
        number = publishing.export(state, settings, file).number
    print_json({"release": number, "file": str(file)}) if args.json else print(f"wrote release {number} to {file}")


def audit(args: Args) -> None:
    """show what the operator and the host have decided, oldest first"""
    from dermedge_host.fleet.audit import entries

    with host_state(args) as (_, state):
        found = entries(state.db, args.limit)
    if args.json:
        return print_json(found)
    rows = [(own.pop("at"), own.pop("event"), "; ".join(map(_detail, own, own.values()))) for own in found]
    print(table([("time", "event", "detail"), *rows]))


def _detail(key: str, value: object) -> str:
    return f"{key}: {', '.join(map(str, value)) or 'none' if isinstance(value, list) else value}"


def _limit(text: str) -> int:
    return min(max(int(text), 0), 2**53)


def _history(found: list[dict[str, Any]]) -> str:
    rows = [
        (r["number"], r["made_at"], len(r["classes"]), len(r["updates"]), r["balanced_accuracy"], r["reason"])
        for r in found
    ]
    return table([("release", "made", "classes", "updates", "balanced accuracy on validation", "why"), *rows])


def _pending(state: "HostState") -> dict[str, Any]:
    return {
        "proposed": state.proposed(),
        "objection": state.db.get("objection"),
        "candidate": state.candidate(),
        "upcoming": state.upcoming(),
        "paused": bool(state.db.get("held")),
        "restoring": bool(state.db.get("restored")),
    }


def _sentences(pending: dict[str, Any]) -> list[str]:
    candidate, upcoming, said = pending["candidate"] or {}, pending["upcoming"], []
    if pending["restoring"]:
        said.append("the host was restored, and releases nothing until `dermedge-host serve` has heard its devices")
    if pending["proposed"]:
        said.append(f"new classes that wait for `dermedge-host approve`: {', '.join(pending['proposed'])}")
    if upcoming and upcoming["missing"]:
        said.append(
            f"the published bundle serves once devices have sent {', '.join(upcoming['missing'])} for it;"
            " `dermedge-host retire CLASS` goes on without one"
        )
    elif upcoming and upcoming["objection"]:
        said.append(f"the published bundle does not serve: {upcoming['objection']}; `publish --force` overrules that")
    elif upcoming and candidate.get("base") != upcoming["manifest"]:
        said.append("the published bundle is checked in the next round")
    if pending["objection"] and pending["objection"] != (upcoming or {}).get("objection"):
        said.append(f"the last round's candidate was refused: {pending['objection']}")
    if candidate.get("stage") == "trial":
        said.append(f"a candidate is with the canaries: {', '.join(candidate['canaries'])}")
    if candidate.get("stage") == "waiting":
        said.append("a candidate waits for `dermedge-host promote`")
    if pending["paused"]:
        said.append("since the rollback, releases are paused until `dermedge-host promote`")
    return list(map(cell, said))


def _tell(args: Args, state: "HostState", release: "Release | None", otherwise: str) -> None:
    pending = _pending(state)
    if args.json:
        return print_json({"release": release and release.number, **pending})
    first = [f"`dermedge-host serve` hands out release {release.number}"] if release else []
    print(*([*first, *_sentences(pending)] or [otherwise]), sep="\n")
