"""Commands that run a fleet."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from dermedge.commands import Args, Command, print_json, stop_on_signal
from dermedge.tables import table
from dermedge_host.cli.options import host_state
from dermedge_host.errors import DataError

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)


def register(command: Command) -> None:
    command(key, state=True)
    add = command(publish, state=True)
    add("bundle", type=Path, metavar="BUNDLE")
    add("--validation", type=Path, metavar="DATA", help="default: the list that train wrote beside the bundle")
    command(serve, state=True)("--broker", metavar="URL", help="default mqtt://127.0.0.1:1883")
    command(status, state=True)("--json", action="store_true")
    command(approve, state=True)("name", metavar="CLASS")
    add = command(rename, state=True)
    add("old", metavar="OLD")
    add("new", metavar="NEW")
    add("--merge", action="store_true", help="both are classes, and become one")
    command(admit, state=True)("modality", metavar="MODALITY")
    command(forget, state=True)("device", metavar="DEVICE")


def key(args: Args) -> None:
    """print the public key that devices need as fleet.host_key"""
    with host_state(args, create=True) as (_, state):
        print(state.public_key)


def publish(args: Args) -> None:
    """hand a trained bundle to the fleet"""
    from dermedge.bundle import Bundle
    from dermedge_host import data
    from dermedge_host.fleet import publishing

    bundle, listed = Bundle.read(args.bundle), publishing.validation_beside(args.bundle)
    source = args.validation or (listed if listed.exists() else None)
    try:
        validation = data.load(source) if source else []
    except DataError as error:
        raise DataError(f"{error}\nthat is the validation data; name other images with --validation") from error
    with host_state(args, create=True) as (_, state):
        release = publishing.publish(state, bundle, validation)
    print(
        f"`dermedge-host serve` hands out release {release.number}" if release else "the fleet already has this bundle"
    )


def serve(args: Args) -> None:
    """take updates, aggregate them and hand out releases"""
    from dermedge.files import locked
    from dermedge_host.fleet.server import Server

    stop = stop_on_signal()
    with (
        host_state(args, create=True) as (settings, state),
        locked(state.folder / "lock", f"another host is serving {state.folder}"),
    ):
        server = Server(settings, state)
        log.info("serving %s with host_key %s", state.folder, state.public_key)
        if not state.release:
            log.info("there is no release until `dermedge-host publish BUNDLE`")
        server.run(stop)


def status(args: Args) -> None:
    """show the latest releases, the devices, and new classes that wait for approval"""
    with host_state(args) as (_, state):
        releases, devices, proposed = state.releases(10), state.devices(), state.proposed()
        objection = state.db.get("objection")
    if args.json:
        return print_json({"releases": releases, "devices": devices, "proposed": proposed, "objection": objection})
    history = [
        (r["number"], r["made_at"], len(r["classes"]), len(r["updates"]), r["balanced_accuracy"]) for r in releases
    ]
    print(table([("release", "made", "classes", "updates", "balanced accuracy on validation"), *history]), end="\n\n")
    rows = [
        (
            d["device"],
            "yes" if d["online"] else "no",
            d["release"],
            d["update"],
            sum(d["patients"].values()),
            d["drift"],
            d["problem"],
        )
        for d in devices
    ]
    print(table([("device", "online", "release", "update", "patients", "drift", "problem"), *rows]))
    if proposed:
        print(f"\nnew classes that wait for `dermedge-host approve`: {', '.join(proposed)}")
    if objection:
        print(f"\nthe last round's candidate was refused: {objection}")


def approve(args: Args) -> None:
    """let a class that a device has added spread to the fleet"""
    from dermedge_host.fleet import decisions

    with host_state(args) as (_, state):
        decisions.approve(state, args.name)
    print("approved; it joins the next release")


def rename(args: Args) -> None:
    """rename a class, merge it into another, or give it an alias"""
    from dermedge_host.fleet import decisions

    with host_state(args) as (_, state):
        decisions.rename(state, args.old, args.new, args.merge)
    print("done; it takes effect with the next release")


def admit(args: Args) -> None:
    """let the lesion head answer for another modality, and learn from its cases"""
    from dermedge_host.fleet import decisions

    with host_state(args) as (_, state):
        decisions.admit(state, args.modality)
    print("admitted from the next release on")


def forget(args: Args) -> None:
    """take a device's contribution out of the next release, and free its name"""
    with host_state(args) as (_, state):
        state.forget(args.device)
    print("forgotten; the next release is without it")
