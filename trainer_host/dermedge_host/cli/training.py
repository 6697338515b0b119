"""Commands that make and score bundles."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from dermedge.commands import Args, Command, print_json
from dermedge.errors import ConfigError
from dermedge.tables import table
from dermedge_host.cli.options import DATA

if TYPE_CHECKING:
    from dermedge.bundle import Bundle
    from dermedge_host.data import Sample

log = logging.getLogger(__name__)


def register(command: Command) -> None:
    def trains(work: Callable[[Args], None]) -> Callable[..., object]:
        add = command(work)
        add("--weights", type=Path, metavar="FILE", help="pretrained weights, instead of the hub's")
        if work is not demo:
            add("--out", type=Path, required=True, metavar="BUNDLE")
            add("--benign", action="append", metavar="CLASS", help="needs no referral; repeat for each")
            add("--modality", type=Path, metavar="DATA", help="images labelled by modality")
            add("--not-skin", action="store_true", help="other subjects: no turning, no quality checks")
        return add

    trains(train)("data", type=Path, metavar="DATA", help=DATA)
    add = command(evaluate)
    add("bundle", type=Path, metavar="BUNDLE")
    add("data", type=Path, metavar="DATA", help=DATA)
    add("--fast", action="store_true", help="use the first member alone")
    add("--json", action="store_true")
    add = trains(simulate)
    add("--base", type=Path, required=True, metavar="DATA", help="what the host starts with")
    add("--fleet", type=Path, required=True, metavar="DATA", help="what the devices see")
    add("--by", required=True, metavar="COLUMN", help="one device for each value of this column")
    add("--rounds", type=int, default=3, metavar="N", help="at most N rounds (default 3)")
    add("--json", action="store_true")
    add = trains(demo)
    add("--data", type=Path, metavar="DATA", help="real images instead of synthetic ones")
    add("--exit", action="store_true", help="stop the fleet at the end")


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
