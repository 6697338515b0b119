"""The `dermedge-host` command. Each subcommand imports what it needs, so that only training loads torch."""

import argparse
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from dermedge import config
from dermedge.commands import Args, execute, print_json, stop_on_signal
from dermedge.errors import ConfigError
from dermedge.tables import table
from dermedge_host.config import HostConfig
from dermedge_host.errors import DataError

if TYPE_CHECKING:
    from dermedge.bundle import Bundle
    from dermedge_host.data import Sample
    from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

DATA = "a folder with one subfolder a class, or a CSV with image and label columns"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="dermedge-host", description="Train bundles and run a dermedge fleet.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(work: Callable[[Args], None], state: bool = False, trains: bool = False) -> Callable[..., object]:
        own = commands.add_parser(work.__name__, help=work.__doc__, description=work.__doc__)

        def guarded(args: Args) -> None:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children and scratch files go too
            try:
                work(args)
            except ModuleNotFoundError as error:
                raise ConfigError(f'{error.name} is missing; install the host with pip install ".[host]"') from error

        own.set_defaults(work=guarded)
        if state:
            own.add_argument("--config", type=Path, metavar="FILE", help="the host's TOML settings")
            own.add_argument("--state", type=Path, metavar="DIR", help="default ~/.local/state/dermedge-host")
        if trains:
            own.add_argument("--weights", type=Path, metavar="FILE", help="pretrained weights, instead of the hub's")
        if trains and work is not demo:
            own.add_argument("--out", type=Path, required=True, metavar="BUNDLE")
            own.add_argument("--benign", action="append", metavar="CLASS", help="needs no referral; repeat for each")
            own.add_argument("--modality", type=Path, metavar="DATA", help="images labelled by modality")
            own.add_argument("--not-skin", action="store_true", help="other subjects: no turning, no quality checks")
        return own.add_argument

    command(train, trains=True)("data", type=Path, metavar="DATA", help=DATA)
    add = command(evaluate)
    add("bundle", type=Path, metavar="BUNDLE")
    add("data", type=Path, metavar="DATA", help=DATA)
    add("--fast", action="store_true", help="use the first member alone")
    add("--json", action="store_true")
    add = command(simulate, trains=True)
    add("--base", type=Path, required=True, metavar="DATA", help="what the host starts with")
    add("--fleet", type=Path, required=True, metavar="DATA", help="what the devices see")
    add("--by", required=True, metavar="COLUMN", help="one device for each value of this column")
    add("--rounds", type=int, default=3, metavar="N", help="at most N rounds (default 3)")
    add("--json", action="store_true")
    add = command(demo, trains=True)
    add("--data", type=Path, metavar="DATA", help="real images instead of synthetic ones")
    add("--exit", action="store_true", help="stop the fleet at the end")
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
    execute(parser, argv)


def train(args: Args) -> None:
    """train a bundle from labelled images"""
    from dermedge_host import data

    _save(args.out, *_train(args, data.load(args.data)))


def evaluate(args: Args) -> None:
    """score a bundle on labelled images"""
    from dermedge import Classifier
    from dermedge_host import data, evaluation

    scores = evaluation.evaluate(Classifier.load(args.bundle, fast=args.fast), data.load(args.data))
    print_json(msgspec.to_builtins(scores)) if args.json else print(evaluation.describe(scores))


def simulate(args: Args) -> None:
    """federate a data set over real daemons and a real broker"""
    from dermedge_host import data
    from dermedge_host.simulation import simulate as simulation

    if args.rounds < 1:
        raise ConfigError("--rounds must be at least 1")
    samples, sites = data.load(args.base), simulation.by_column(data.load(args.fleet), args.by)
    base, validation = _train(args, samples)
    bundle, history = simulation.simulate(base, validation, sites, args.rounds)
    _save(args.out, bundle, validation)
    print_json(history) if args.json else print(table([list(history[0]), *(list(row.values()) for row in history)]))


def demo(args: Args) -> None:
    """show the whole loop on this machine"""
    from dermedge_host.simulation import demo as showing

    showing.demo(args.data, args.weights, stay=not args.exit)


def key(args: Args) -> None:
    """print the public key that devices need as fleet.host_key"""
    with _state(args, create=True) as (_, state):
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
    with _state(args, create=True) as (_, state):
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
        _state(args, create=True) as (settings, state),
        locked(state.folder / "lock", f"another host is serving {state.folder}"),
    ):
        server = Server(settings, state)
        log.info("serving %s with host_key %s", state.folder, state.public_key)
        if not state.release:
            log.info("there is no release until `dermedge-host publish BUNDLE`")
        server.run(stop)


def status(args: Args) -> None:
    """show the latest releases, the devices, and new classes that wait for approval"""
    with _state(args) as (_, state):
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

    with _state(args) as (_, state):
        decisions.approve(state, args.name)
    print("approved; it joins the next release")


def rename(args: Args) -> None:
    """rename a class, merge it into another, or give it an alias"""
    from dermedge_host.fleet import decisions

    with _state(args) as (_, state):
        decisions.rename(state, args.old, args.new, args.merge)
    print("done; it takes effect with the next release")


def admit(args: Args) -> None:
    """let the lesion head answer for another modality, and learn from its cases"""
    from dermedge_host.fleet import decisions

    with _state(args) as (_, state):
        decisions.admit(state, args.modality)
    print("admitted from the next release on")


def forget(args: Args) -> None:
    """take a device's contribution out of the next release, and free its name"""
    with _state(args) as (_, state):
        state.forget(args.device)
    print("forgotten; the next release is without it")


@contextmanager
def _state(args: Args, create: bool = False) -> "Iterator[tuple[HostConfig, HostState]]":
    from dermedge_host.fleet.state import HostState

    settings = config.load(HostConfig, args.config, {"state": args.state, "fleet.broker": vars(args).get("broker")})
    if not (settings.state / "host.sqlite").exists():
        if not create:
            raise ConfigError(f"{settings.state} holds no host; give its --state or --config")
        log.info("starting a new host, with a new key, in %s", settings.state)
    with closing(HostState(settings.state)) as state:
        yield settings, state


def _train(args: Args, samples: "Sequence[Sample]") -> "tuple[Bundle, list[Sample]]":
    args.out.parent.mkdir(parents=True, exist_ok=True)  # fail before the long work
    if args.out.is_dir():
        raise ConfigError(f"--out: {args.out} is a folder; name the bundle's file")
    from dermedge_host import data

    modalities = data.load(args.modality) if args.modality else []
    from dermedge_host import training  # slow, so after the data has been checked

    return training.train(samples, args.weights, args.benign, modalities, not args.not_skin)


def _save(path: Path, bundle: "Bundle", validation: "Sequence[Sample]") -> None:
    from dermedge_host import data
    from dermedge_host.fleet.publishing import validation_beside

    bundle.write(path)
    listed = validation_beside(path)
    data.save(validation, listed) if validation else listed.unlink(missing_ok=True)
    log.info("wrote %s%s", path, f", and the {len(validation)} held-back images to {listed}" if validation else "")
