"""The `dermedge` command. Each subcommand imports what it needs, so that the light ones start fast."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from dermedge import config
from dermedge.commands import execute, print_json, stop_on_signal
from dermedge.errors import ConfigError, DermedgeError, LabelError
from dermedge.tables import cell, table

if TYPE_CHECKING:
    from dermedge.console.client import Client

Args = argparse.Namespace


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # learning must leave the other cores to inference
    about = "Classify skin images and learn from labels. Research software, not a medical device."
    parser = argparse.ArgumentParser(prog="dermedge", description=about)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(work: Callable[[Args], int | None], daemon: bool = True) -> Callable[..., object]:
        own = commands.add_parser(work.__name__, help=work.__doc__, description=work.__doc__)
        own.set_defaults(work=work)
        if daemon:
            own.add_argument("--config", type=Path, metavar="FILE", help="the device's TOML settings")
            own.add_argument("--port", type=int, metavar="N", help=f"the daemon's port (default {config.DEFAULT_PORT})")
        if work is not run:
            own.add_argument("--json", action="store_true", help="print JSON, one object a line")
        return own.add_argument

    def references(add: Callable[..., object]) -> None:
        add("--patient", metavar="REF", help="a patient reference; it stays on the device")
        add("--lesion", metavar="REF", help="a lesion reference; it stays on the device")

    add = command(classify, daemon=False)
    add("--model", type=Path, required=True, metavar="BUNDLE")
    add("--fast", action="store_true", help="use the first member alone")
    add("paths", nargs="+", metavar="PATH", help="image files or folders")
    add = command(run)
    add("--model", type=Path, metavar="BUNDLE", help="serves until the host sends a release")
    add("--source", metavar="URI", help="a folder to watch, or sim: for a simulated dermoscope")
    add("--state", type=Path, metavar="DIR", help="where cases are kept (default ~/.local/state/dermedge)")
    add = command(capture)
    add("files", nargs="*", type=Path, metavar="FILE", help="images to take instead of a frame from the camera")
    add("--next-patient", action="store_true", help="start a new examination")
    references(add)
    add = command(label)
    add("case", type=int)
    add("label", nargs="?")
    add("--new-class", action="store_true", help="confirm a new class name, which may then go to the host")
    add("--clear", action="store_true", help="remove the label and keep the case")
    references(add)
    command(erase)("case", type=int)
    add = command(cases)
    add("--limit", type=int, default=100, metavar="N", help="the newest N (default 100)")
    add("--unlabelled", action="store_true")
    command(status)
    about_config = "the device's TOML settings (default /etc/dermedge/device.toml, if there is one)"
    command(doctor, daemon=False)("--config", type=Path, metavar="FILE", help=about_config)
    add = command(bench, daemon=False)
    add("--model", type=Path, required=True, metavar="BUNDLE")
    add("--threads", type=int, default=1, metavar="N", help="for onnxruntime (default 1)")
    add("--frames", type=int, default=100, metavar="N", help="timed for each row (default 100)")
    execute(parser, argv)


def classify(args: Args) -> int:
    """classify image files"""
    from dermedge.inference.classifier import Classifier
    from dermedge.inference.images import find_images

    classifier = Classifier.load(args.model, fast=args.fast)
    files: list[str] = []
    failed = False
    for given in args.paths:
        found = list(map(str, find_images(Path(given)))) if Path(given).is_dir() else [given]
        files += found
        if not found:
            failed = _complain(f"{given}: no images in this folder")
    for file, (verdict, error) in zip(files, classifier.classify_files(map(Path, files)), strict=True):
        if error:
            failed = _complain(error)
        fields = msgspec.structs.asdict(verdict)
        print_json({"image": file, **fields}) if args.json else print(f"{cell(file)}  {_describe(fields)}")
    return int(failed)


def run(args: Args) -> None:
    """run the daemon"""
    stop = stop_on_signal()
    settings = config.load(config.Config, args.config, {k: vars(args)[k] for k in ("model", "source", "state", "port")})
    from dermedge import daemon

    daemon.run(settings, stop)


def capture(args: Args) -> int:
    """capture, classify and store a case"""
    client, failed, fresh = _client(args), False, args.next_patient
    for file in args.files or [None]:
        try:
            image = file and file.read_bytes()
            case = client.capture(
                image, file=file and file.name, patient=args.patient, lesion=args.lesion, next_patient=fresh
            )
        except (DermedgeError, OSError) as error:
            failed = _complain(f"{file}: {getattr(error, 'strerror', error)}" if file else str(error))
            continue
        fresh = False
        failed |= case["verdict"]["status"].startswith("error")
        print_json(case) if args.json else print(f"case {case['number']}  {_describe(case['verdict'])}")
    return int(failed)


def label(args: Args) -> None:
    """give, correct or remove a case's label"""
    if args.clear == (args.label is not None):
        raise LabelError("give either a label or --clear")
    case = _client(args).label(
        args.case, args.label, new_class=args.new_class, patient=args.patient, lesion=args.lesion
    )
    print_json(case) if args.json else print(f"case {case['number']}  {case['label'] or 'no label'}")


def erase(args: Args) -> None:
    """erase a case, with its image and all that was learned from it"""
    answer = _client(args).erase(args.case)
    print_json(answer) if args.json else print(f"case {args.case} erased")


def cases(args: Args) -> None:
    """list cases, newest first"""
    found = _client(args).cases(limit=args.limit, unlabelled=args.unlabelled)
    if args.json:
        for case in found:
            print_json(case)
        return
    rows = [("case", "captured", "exam", "patient", "lesion", "file", "verdict", "label", "use")]
    for case in found:
        use = f"group {case['sealed_group']}" if case["sealed_group"] else "held back" if case["held_back"] else "local"
        use = "none" if case["declined"] else use
        facts = [case[key] for key in ("number", "captured_at", "examination", "patient", "lesion", "file")]
        rows.append((*facts, _describe(case["verdict"]), case["label"], case["label"] and use))  # type: ignore[arg-type]
    print(table(rows))


def status(args: Args) -> None:
    """show what the daemon is serving, learning and sending"""
    state = _client(args).status()
    if args.json:
        return print_json(state)
    learning, fleet = state["learning"], state["fleet"]
    model = f"release {state['release']}" if state["release"] else "the configured bundle"
    rows = [
        ("serving", f"{model}, on {state['back_end']}" if state["ready"] else "nothing: waiting for a release"),
        ("classes", ", ".join(state["classes"]) or None),
        ("source", state["source"]),
        ("cases", f"{state['cases']}, of which {sum(state['labels'].values())} labelled"),
        ("learning", "due" if learning["busy"] else learning["outcome"] or "no labels to learn from"),
    ]
    if fleet:
        sent = f"{fleet['update']} waits for the host" if fleet["outbox_bytes"] else f"{fleet['update']} is confirmed"
        needed = ", ".join(f"{name} needs {count}" for name, count in fleet["patients_needed"].items() if count)
        rows += [
            ("fleet", f"device {fleet['device']}, {fleet['link']}"),
            ("groups", f"{fleet['sealed_groups']} sealed" + (f"; of further patients, {needed}" if needed else "")),
            ("update", f"refused: {fleet['refusal']}" if fleet["refusal"] else sent if fleet["update"] else "none yet"),
        ]
    print(table([*rows, *(("problem", problem) for problem in state["problems"])]))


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
    from dermedge.bench import describe, measure

    if args.frames < 1:
        raise ConfigError(f"--frames must be at least 1, not {args.frames}")
    report = measure(args.model, args.threads, args.frames)
    print_json(msgspec.to_builtins(report)) if args.json else print(describe(report))


def _client(args: Args) -> "Client":
    from dermedge.console.client import Client

    return Client(config.load(config.Config, args.config, {"port": args.port}).port)


def _describe(verdict: dict[str, Any]) -> str:
    if verdict["status"] != "ok":
        return f"no answer: {verdict['status']}"
    return f"{verdict['label']} {verdict['probabilities'][verdict['label']]:.2f}" + "  refer" * verdict["refer"]


def _complain(problem: str) -> bool:
    print(f"dermedge: error: {cell(problem)}", file=sys.stderr)
    return True
