"""What a daemon holds after many frames and releases, and its costs at ten times the usual cases and classes.

python benchmarks/growth.py BUNDLE IMAGE [frames] [verdicts] [releases] [scale] [--share 0.1]

IMAGE is one that the bundle gives a verdict on. Frames are small, to keep this cheap.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import psutil

from daemons import SETTINGS, Running, compile_as_pip_does, film, fleet_settings, multiply, running
from dermedge import Classifier, heap
from dermedge.bundle import Bundle
from dermedge.console.client import Client
from dermedge.inference.images import encode, read_image
from dermedge.tables import table
from dermedge_host.fleet.publishing import publish
from dermedge_host.simulation.fleet import LocalFleet
from dermedge_host.simulation.processes import free_port

FRAMES, RELEASES, USUAL_CASES = 100_000, 200, 2500
SIZE = 128, 96
STAGES = 5
SLACK = {"private MB": 3, "descriptors": 0, "threads": 0, "disk MB": 1}

Targets = Iterator[tuple[str, float, str, float]]


def holdings(daemon: Running) -> list[float]:
    time.sleep(heap.TRIM_SECONDS + 1)
    disk = sum(path.stat().st_size for path in daemon.state.rglob("*")) / 2**20
    counts = np.sum([(own.num_fds(), own.num_threads()) for own in daemon.processes], axis=0)
    return [daemon.private_mb(), *counts.tolist(), disk]


def stages(what: str, total: int, step: Callable[[int], object], held: Callable[[], list[float]]) -> Targets:
    """Growth counts from the end of the first stage, by when caches have filled."""
    rows, each = [], total // STAGES
    for stage in range(STAGES):
        for number in range(stage * each, (stage + 1) * each):
            step(number)
        rows.append([(stage + 1) * each, *held()])
    print(table([(what, *SLACK)[: len(rows[0])], *rows]), end="\n\n", flush=True)
    for (name, slack), first, last in zip(SLACK.items(), rows[0][1:], rows[-1][1:], strict=False):
        yield f"growth over {total} {what}, {name}", last - first, "<=", slack


def teach(client: Client, image: Path, labels: list[str]) -> None:
    frame = cv2.resize(read_image(image), (224, 224))
    for number, label in enumerate(labels):
        case = client.capture(encode(np.roll(frame, number, axis=0)), patient=f"first-{number}")
        client.label(case["number"], label)


def frames(args: argparse.Namespace, fleet: LocalFleet) -> Targets:
    """Through the capture process and the preview. Every 200th is also captured, labelled and erased."""
    film(fleet.folder / "film.avi", args.image, SIZE, 1000)
    settings = f'model = "{args.bundle.absolute()}"\nsource = "film.avi"\n{SETTINGS}'
    with (
        running(fleet.folder, "frames", settings) as daemon,
        closing(HTTPConnection("127.0.0.1", daemon.client.port)) as page,
    ):
        client, label = daemon.client, daemon.client.status()["classes"][0]

        def step(number: int) -> None:
            page.request("GET", "/v1/preview")
            assert page.getresponse().read().startswith(b"\xff\xd8")
            if number % 200 == 199:
                page.close()
                client.erase(client.label(client.capture()["number"], label)["number"])

        yield from stages("frames", round(args.share * FRAMES), step, lambda: holdings(daemon))


def verdicts(args: argparse.Namespace, _: LocalFleet) -> Targets:
    """Of the fast member, in this process."""
    classifier, frame = Classifier.load(args.bundle, fast=True), cv2.resize(read_image(args.image), SIZE)
    own = psutil.Process()

    def step(_: int) -> None:
        assert classifier.classify(frame).status == "ok"

    def held() -> list[float]:
        return [own.memory_full_info().uss / 2**20, own.num_fds(), own.num_threads()]

    yield from stages("verdicts", round(args.share * FRAMES), step, held)


def releases(args: argparse.Namespace, fleet: LocalFleet) -> Targets:
    """Each has another head, and every tenth other graphs, for which the device embeds its cases again."""
    base = Bundle.read(args.bundle)
    fleet.start(base, [], [])
    with running(fleet.folder, "releases", SETTINGS + fleet_settings(fleet, "clinic")) as daemon:
        fleet.devices["clinic"] = client = daemon.client
        teach(client, args.image, [base.head.classes[0]] * 12)
        client.learn()

        def step(number: int) -> None:
            mark = b"\x32\x04%04d" % (number // 10)  # the ONNX field doc_string
            members = tuple(replace(own, graph=own.graph + mark) for own in base.members)
            head = replace(base.head, weights=base.head.weights * np.float32(1 + (number + 1) / 500))
            before = client.status()["release"]
            publish(fleet.state, replace(base, members=members, head=head), [], fleet.config, force=True)
            while fleet.state.upcoming() or client.status()["release"] == before:
                fleet.round()

        yield from stages("releases", round(args.share * RELEASES), step, lambda: holdings(daemon))


def with_classes(bundle: Bundle, times: int) -> Bundle:
    head, rng = bundle.head, np.random.default_rng(0)
    classes = (*head.classes, *(f"{name} {number}" for number in range(1, times) for name in head.classes))
    means, weights = (np.tile(own, (times, 1)) for own in (head.means, head.weights))
    means *= rng.uniform(0.9, 1.1, means.shape).astype(np.float32)
    more = replace(head, classes=classes, counts=np.tile(head.counts, times), means=means, weights=weights)
    return replace(bundle, head=more)


def scale(args: argparse.Namespace, fleet: LocalFleet) -> Targets:
    """In a fleet whose broker is away. Times are the daemon's processor time."""
    base, image, found = Bundle.read(args.bundle), args.image.read_bytes(), {}
    for more_cases, more_classes in ((1, 1), (10, 1), (1, 10)):
        cases, bundle = round(args.share * USUAL_CASES * more_cases), with_classes(base, more_classes)
        bundle.write(fleet.folder / f"{(name := f'scale-{len(found)}')}.bundle")
        settings = f'model = "{name}.bundle"\n{SETTINGS}[fleet]\nhost_key = "{"ab" * 32}"\n'
        settings += f'broker = "mqtt://127.0.0.1:{free_port()}"'
        with running(fleet.folder, name, settings) as daemon:
            teach(daemon.client, args.image, [*bundle.head.classes] * (10 // more_classes))
        multiply(daemon.state, cases)
        with running(fleet.folder, name, settings) as daemon:
            found[f"{cases} cases, {len(bundle.head.classes)} classes"] = costs(daemon, image, bundle.head.classes[0])
    usual, *larger = found.values()
    print(table([("", *found), *((what, *(round(own[what]) for own in found.values())) for what in usual)]), end="\n\n")
    for name, own in zip(list(found)[1:], larger, strict=True):
        yield f"{name}: the steepest rise in a cost", max(own[what] / usual[what] for what in usual), "<=", 10


def costs(daemon: Running, image: bytes, label: str) -> dict[str, float]:
    client, numbers = daemon.client, count(1)
    client.learn()  # seals the backlog, which a real device has done as its labels came
    found = {}
    for what, (work, times) in {
        "capture": (lambda: client.capture(image), 10),
        "status": (client.status, 10),
        "list of cases": (client.cases, 10),
        "search": (lambda: client.cases(search="nobody"), 10),
        "similar cases": (lambda: daemon.get(f"cases/{next(numbers)}/similar"), 5),
        "label and learning": (lambda: (client.label(client.capture(image)["number"], label), client.learn()), 1),
    }.items():
        before = daemon.cpu_seconds()
        for _ in range(times):
            work()
        found[f"{what}, ms"] = 1000 * (daemon.cpu_seconds() - before) / times
    return found | {"private MB at rest": holdings(daemon)[0]}


def main() -> None:
    parts = {part.__name__: part for part in (frames, verdicts, releases, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)} (default all)")
    parser.add_argument("--share", type=float, default=1, help="of the frames, releases and cases")
    args = parser.parse_args()
    compile_as_pip_does()
    with tempfile.TemporaryDirectory() as name, LocalFleet(Path(name)) as fleet:
        targets = [target for part in args.parts for target in parts[part](args, fleet)]

    from common import conclude  # it loads torch, which has no place in memory while figures are taken

    conclude(*targets)


if __name__ == "__main__":
    main()
