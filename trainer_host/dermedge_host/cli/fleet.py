"""Commands that run a fleet."""

import logging

from dermedge.commands import Args, Command, stop_on_signal
from dermedge_host.cli import releases
from dermedge_host.cli.options import host_state

log = logging.getLogger(__name__)


def register(command: Command) -> None:
    command(key, state=True)
    command(rotate, state=True)
    command(serve, state=True)("--broker", metavar="URL", help="default mqtt://127.0.0.1:1883")
    releases.register(command)
    command(approve, state=True)("name", metavar="CLASS")
    add = command(mark, state=True)
    add("name", metavar="CLASS")
    add("nature", choices=["benign", "malignant"], type=str.lower)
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


def rotate(args: Args) -> None:
    """replace the signing key; devices follow by themselves"""
    from dermedge_host.fleet import decisions

    with host_state(args) as (_, state):
        print(decisions.rotate(state))
    log.info("make a new backup: devices will not accept the key in an older one")


def serve(args: Args) -> None:
    """take updates, aggregate them and hand out releases"""
    from dermedge.files import locked
    from dermedge_host.fleet.server import Server
    from dermedge_host.page.app import fleet_page

    stop = stop_on_signal()
    with (
        host_state(args, create=True) as (settings, state),
        locked(state.folder / "lock", f"another host is serving {state.folder}"),
    ):
        server = Server(settings, state)
        log.info("serving %s with host_key %s", state.folder, state.public_key)
        if not state.release:
            log.info("there is no release until `dermedge-host publish BUNDLE`")
        with fleet_page(settings, lambda: server.link.problem):
            server.run(stop)


def mark(args: Args) -> None:
    """say whether a class is benign, or counts toward referral"""
    from dermedge_host.fleet import decisions

    with host_state(args) as (_, state):
        decisions.mark(state, args.name, args.nature == "benign")
    print(f"marked {args.nature} from the next release on")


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
    from dermedge_host.fleet import membership

    with host_state(args) as (_, state):
        membership.forget(state, args.device)
    print("forgotten; the next release is without it")
