"""Commands that do their work in this process."""

import os
import sys
from collections import Counter
from pathlib import Path

import msgspec

from dermedge import config
from dermedge.cli.output import complain, describe
from dermedge.commands import Args, print_json, stop_on_signal
from dermedge.errors import ConfigError
from dermedge.settings import load
from dermedge.tables import cell, table


def classify(args: Args) -> int:
    """classify image files"""
    from dermedge.inference.classifier import Classifier
    from dermedge.inference.images import find_images

    classifier = Classifier.load(args.model, fast=args.fast, voting=args.voting, int8=not args.fp32)
    files: list[str] = []
    failed, caution = False, None
    for given in args.paths:
        found = list(map(str, find_images(Path(given)))) if Path(given).is_dir() else [given]
        files += found
        if not found:
            failed = complain(f"{given}: no images in this folder")
    for file, (verdict, error) in zip(files, classifier.classify_files(map(Path, files)), strict=True):
        if error:
            failed = complain(error)
        fields = msgspec.structs.asdict(verdict)
        optional = ("agreement", "modality", "caution")
        shown = {key: value for key, value in fields.items() if value is not None or key not in optional}
        caution = verdict.caution or caution
        print_json({"image": file, **shown}) if args.json else print(f"{cell(file)}  {describe(fields)}")
    if caution and not args.json:
        print(f"dermedge: caution: {cell(caution)}", file=sys.stderr)
    return int(failed)


def sort(args: Args) -> int:
    """copy an archive's images into a folder for each modality"""
    from dermedge import sorting
    from dermedge.inference.classifier import Classifier

    failed, counts = False, Counter[str]()
    for image, copy, error in sorting.sort(Classifier.load(args.model), args.archive, args.out):
        if error:
            failed = complain(error)
        if args.json:
            print_json({"image": str(image), "copy": copy and str(copy)})
        counts[copy.relative_to(args.out).parts[0] if copy else "not copied"] += 1
    if not counts:
        failed = complain(f"{args.archive}: no images in this folder")
    elif not args.json:
        print(table(sorted(counts.items())))
    return int(failed)


def run(args: Args) -> None:
    """run the daemon"""
    stop = stop_on_signal()
    settings = load(config.Config, args.config, {k: vars(args)[k] for k in ("model", "source", "state", "port")})
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")  # a huge page is held whole, however little of it is in use
    from dermedge import daemon

    daemon.run(settings, stop)


def doctor(args: Args) -> int:
    """check the camera, buttons, back end, broker, clock, disk and permissions"""
    from dermedge.doctor.runner import examine

    failed = False
    for finding in examine(args.config):
        failed |= finding.state == "failed"
        if args.json:
            print_json(msgspec.to_builtins(finding))
        else:
            fix = f"\n{'':25}fix: {cell(finding.fix)}" if finding.fix else ""
            print(f"{finding.state:8}{finding.check:17}{cell(finding.detail)}{fix}", flush=True)
    return int(failed)


def bench(args: Args) -> None:
    """measure this machine's latency and memory"""
    from dermedge import bench as benchmark

    if args.frames < 1:
        raise ConfigError(f"--frames must be at least 1, not {args.frames}")
    report = benchmark.measure(args.model, args.threads, args.frames)
    print_json(msgspec.to_builtins(report)) if args.json else print(benchmark.describe(report))
