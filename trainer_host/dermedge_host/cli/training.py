"""Commands that make and score bundles."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from dermedge.commands import Args, Command, print_json
from dermedge.errors import ConfigError
from dermedge.tables import table
from dermedge_host.cli.options import DATA, make_room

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
            add("--trunk", choices=["mobilenetv2", "vgg16"], default="mobilenetv2", help="vgg16 is for comparison")
            add("--epochs", type=int, default=0, metavar="N", help="fine-tune the trunks; by default they stay frozen")
            add("--teacher", action="append", choices=["convnext", "dinov2"], help="distil from it; repeat for each")
            add("--seed", type=int, default=0, metavar="N", help="for fine-tuning (default 0)")
        return add

    trains(train)("data", type=Path, metavar="DATA", help=DATA)
    add = command(evaluate)
    add("bundle", type=Path, metavar="BUNDLE")
    add("data", type=Path, metavar="DATA", help=DATA)
    add("--fast", action="store_true", help="use the first member alone")
    add("--fp32", action="store_true", help="do not use the bundle's INT8 graphs")
    add("--json", action="store_true")
    add("--report", type=Path, metavar="FILE.html", help="also write a page with charts, intervals and mistakes")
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

    samples = data.load(args.data)
    _save(args.out, *_train(args, samples), samples)


def evaluate(args: Args) -> None:
    """score a bundle on labelled images"""
    from dermedge import Classifier
    from dermedge_host import data, evaluation, leaks

    if args.report:
        make_room(args.report, "report", b"<!doctype html>")
    classifier, samples = Classifier.load(args.bundle, fast=args.fast, int8=not args.fp32), data.load(args.data)
    leaked = leaks.from_training(args.bundle, samples)
    predictions = evaluation.predict(classifier, samples)
    scores = predictions.scores()
    print_json({**msgspec.to_builtins(scores), "leaked": leaked}) if args.json else print(evaluation.describe(scores))
    if args.report:
        from dermedge_host import report

        report.write(args.report, predictions, args.bundle, args.data, args.fast, leaked)


def simulate(args: Args) -> None:
    """federate a data set over real daemons and a real broker"""
    from dermedge_host import data, leaks
    from dermedge_host.simulation import simulate as simulation

    if args.rounds < 1:
        raise ConfigError("--rounds must be at least 1")
    samples, fleet = data.load(args.base), data.load(args.fleet)
    sites = simulation.by_column(fleet, args.by)
    leaks.between(samples, fleet)
    base, validation = _train(args, samples)
    bundle, history = simulation.simulate(base, validation, sites, args.rounds)
    _save(args.out, bundle, validation, [*samples, *fleet])
    print_json(history) if args.json else print(table([list(history[0]), *(list(row.values()) for row in history)]))


def demo(args: Args) -> None:
    """show the whole loop on this machine"""
    from dermedge_host.simulation import demo as showing

    showing.demo(args.data, args.weights, stay=not args.exit)


def _train(args: Args, samples: "Sequence[Sample]") -> "tuple[Bundle, list[Sample]]":
    make_room(args.out, "bundle", b"manifest.json")
    if min(args.epochs, args.seed) < 0 or args.seed >= 2**63:
        raise ConfigError("--epochs and --seed must be whole numbers from 0 on")
    if not args.epochs and (args.teacher or "TORCHELASTIC_RUN_ID" in os.environ):
        raise ConfigError(f"{'--teacher' if args.teacher else 'torchrun'} is for fine-tuning: give --epochs too")
    from dermedge_host import data

    modalities = data.load(args.modality) if args.modality else []
    from dermedge_host import training  # slow, so after the data has been checked
    from dermedge_host.finetuning import run, team

    options = args.weights, args.benign, modalities, not args.not_skin, args.trunk
    if not args.epochs:
        return training.train(samples, *options)
    checkpoints = args.out.with_name(f"{args.out.name}.checkpoints")
    with team.joined() as own:
        log.info("fine-tuning on %s, as process %d of %d", own.device, own.rank + 1, own.size)
        log.info("if it stops, the same command resumes from %s", checkpoints)
        recipe = run.Recipe(args.epochs, checkpoints, own, args.seed, args.teacher or ())
        return training.train(samples, *options, recipe)


def _save(path: Path, bundle: "Bundle", validation: "Sequence[Sample]", samples: "Sequence[Sample]") -> None:
    from dermedge_host import data, leaks
    from dermedge_host.fleet.publishing import validation_beside

    bundle.write(path)
    leaks.record(path, samples, validation)
    listed = validation_beside(path)
    data.save(validation, listed) if validation else listed.unlink(missing_ok=True)
    log.info("wrote %s%s", path, f", and the {len(validation)} held-back images to {listed}" if validation else "")
