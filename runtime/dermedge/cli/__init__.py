"""The `dermedge` command. Each subcommand imports what it needs, so that the light ones start fast."""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from dermedge import config
from dermedge.cli import local, releases, remote, setup
from dermedge.commands import Args, execute


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # learning must leave the other cores to inference
    about = "Classify skin images and learn from labels. Research software, not a medical device."
    parser = argparse.ArgumentParser(prog="dermedge", description=about)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(work: Callable[[Args], int | None], daemon: bool = True, json: bool = True) -> Callable[..., object]:
        own = commands.add_parser(work.__name__, help=work.__doc__, description=work.__doc__)
        own.set_defaults(work=work)
        if daemon:
            own.add_argument("--config", type=Path, metavar="FILE", help="the device's TOML settings")
            own.add_argument("--port", type=int, metavar="N", help=f"the daemon's port (default {config.DEFAULT_PORT})")
        if json:
            own.add_argument("--json", action="store_true", help="print JSON, one object a line")
        return own.add_argument

    def references(add: Callable[..., object]) -> None:
        add("--patient", metavar="REF", help="a patient reference; it stays on the device")
        add("--lesion", metavar="REF", help="a lesion reference; it stays on the device")

    add = command(local.classify, daemon=False)
    add("--model", type=Path, required=True, metavar="BUNDLE")
    add("--fast", action="store_true", help="use the first member alone")
    add("--fp32", action="store_true", help="never use the bundle's INT8 graphs")
    add("--voting", choices=["soft", "majority"], default="soft")
    add("paths", nargs="+", metavar="PATH", help="image files or folders")
    add = command(local.sort, daemon=False)
    add("--model", type=Path, required=True, metavar="BUNDLE", help="one trained with --modality")
    add("--out", type=Path, required=True, metavar="DIR", help="gets a folder for each modality")
    add("archive", type=Path, metavar="FOLDER")
    add = command(local.run, json=False)
    add("--model", type=Path, metavar="BUNDLE", help="serves until the host sends a release")
    add("--source", metavar="URI", help="picamera2:, usb:, csi:, sim:, a video file, or a folder to watch")
    add("--state", type=Path, metavar="DIR", help="where cases are kept (default ~/.local/state/dermedge)")
    add = command(remote.capture)
    add("files", nargs="*", type=Path, metavar="FILE", help="images to take instead of a frame from the camera")
    add("--next-patient", action="store_true", help="start a new examination")
    references(add)
    confirming = "confirm a new class name, which may then go to the host"
    add = command(remote.label)
    add("case", type=int)
    add("label", nargs="?")
    add("--new-class", action="store_true", help=confirming)
    add("--clear", action="store_true", help="remove the label and keep the case")
    add("--undo", action="store_true", help="put back what the last label replaced")
    add("--basis", choices=["opinion", "histopathology"], default="opinion", help="histopathology outranks opinion")
    add("--labeller", metavar="NAME", help="default: the one named in the console")
    references(add)
    command(remote.pathology)("file", type=Path, metavar="FILE.csv")
    add = command(remote.export)
    add("folder", type=Path, metavar="FOLDER", help="a new or empty one")
    add("--dicom", action="store_true", help="every case as DICOM, instead of the labelled ones with a CSV")
    add("--identified", action="store_true", help="keep references, times, labellers and notes")
    command(remote.erase)("case", type=int)
    add = command(remote.cases)
    add("--limit", type=int, default=100, metavar="N", help="the newest N (default 100)")
    add("--search", metavar="TEXT", help="a case number, or part of a reference, file name, note or labeller")
    add("--label", metavar="CLASS", help="those with this label")
    for only, meaning in {
        "referred": "those that the verdict flagged for referral",
        "corrected": "those whose label differs from the verdict",
        "unlabelled": "those with no label",
        "worth-labelling": "unlabelled ones, by how much a label would teach",
        "suspect": "those whose label looks wrong, worst first",
    }.items():
        add(f"--{only}", dest="only", action="store_const", const=only, help=meaning)
    command(remote.proposals)("--refresh", action="store_true", help="group the pool now")
    add = command(remote.name)
    add("proposals", type=int, nargs="+", metavar="PROPOSAL", help="several are merged")
    add("label", metavar="CLASS")
    add("--new-class", action="store_true", help=confirming)
    add("--except", dest="left_out", type=int, nargs="+", default=[], metavar="CASE", help="cases that do not belong")
    command(remote.dismiss)("proposal", type=int)
    command(remote.status)
    about_config = "the device's TOML settings (default /etc/dermedge/device.toml, if there is one)"
    command(local.doctor, daemon=False)("--config", type=Path, metavar="FILE", help=about_config)
    add = command(local.bench, daemon=False)
    add("--model", type=Path, required=True, metavar="BUNDLE")
    add("--threads", type=int, default=1, metavar="N", help="for onnxruntime (default 1)")
    add("--frames", type=int, default=100, metavar="N", help="timed for each row (default 100)")
    releases.register(command)
    setup.register(command)
    execute(parser, argv)
