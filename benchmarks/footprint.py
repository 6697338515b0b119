"""The memory, start and idle load of a daemon in a fleet, with no source and with a 1080p video for its camera.

python benchmarks/footprint.py BUNDLE IMAGES

IMAGES is a folder with a subfolder a class, or a CSV, of images that the bundle gives a verdict on.
"""

import argparse
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from daemons import SETTINGS, Running, compile_as_pip_does, film, fleet_settings, multiply, running
from dermedge.bundle import Bundle
from dermedge.tables import table
from dermedge_host import data
from dermedge_host.simulation.fleet import LocalFleet

SERVING_MB, LEARNING_MB = 150, 250
LABELS, CASES, CAPTURES = 200, 2500, 10  # so many cases fill the replay memory
IDLE_SECONDS = 15

Memory = tuple[float, float, float]  # PSS at the median and at most, and the most that was private


def during(daemon: Running, work: Callable[[], object]) -> Memory:
    samples = []
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        while not job.done():
            samples.append((daemon.pss_mb(), daemon.private_mb()))
            time.sleep(0.04)
        job.result()
    return float(np.median(samples, axis=0)[0]), *np.max(samples, axis=0).tolist()


@contextmanager
def previewing(daemon: Running) -> Iterator[None]:
    stop = threading.Event()

    def watch() -> None:
        while not stop.is_set():
            daemon.get("preview")

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(watch)
        try:
            yield
        finally:
            stop.set()
        job.result()


def measure(daemon: Running, fleet: LocalFleet, upload: bytes | None) -> tuple[dict[str, Memory], float]:
    """The memory in each state, and the share of a core at rest. With no `upload`, the camera is used."""
    client = daemon.client

    def examine() -> None:
        for _ in range(CAPTURES):
            case = client.capture(upload, next_patient=True)
            assert case["verdict"]["status"] == "ok", case["verdict"]
            for part in ("picture", "heat-map", "similar"):
                daemon.get(f"cases/{case['number']}/{part}")
            client.label(case["number"], case["verdict"]["label"])
            time.sleep(0.5)

    def serve() -> None:
        if upload:
            return examine()
        with previewing(daemon):
            return examine()

    def learn() -> None:
        client.learn()
        fleet.settle()
        fleet.round()

    fleet.settle()
    found = {"examining": during(daemon, serve), "learning": during(daemon, learn)}
    found["grouping proposals"] = during(daemon, lambda: client.proposals(refresh=True))
    time.sleep(5)
    before = daemon.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    share = (daemon.cpu_seconds() - before) / IDLE_SECONDS
    return found | {"at rest afterwards": during(daemon, lambda: time.sleep(1))}, share


def teach(fleet: LocalFleet, settings: str, samples: Sequence[data.Sample]) -> None:
    with running(fleet.folder, "clinic", settings) as daemon:
        for number, sample in enumerate(samples):
            case = daemon.client.capture(sample.image.read_bytes(), patient=f"first-{number}")
            daemon.client.label(case["number"], sample.label)
    multiply(daemon.state, CASES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path)
    args = parser.parse_args()
    samples = random.Random(0).choices(data.load(args.images), k=LABELS)
    rows, targets = [("MB", "PSS, median", "PSS, most", "private, most")], []
    compile_as_pip_does()
    with tempfile.TemporaryDirectory() as name, LocalFleet(folder := Path(name)) as fleet:
        film(folder / "film.avi", samples[0].image, (1920, 1080), 30)
        upload = cv2.imencode(".jpg", cv2.resize(cv2.imread(str(samples[0].image)), (1920, 1080)))[1].tobytes()
        fleet.start(Bundle.read(args.bundle), [], [])
        settings = SETTINGS + fleet_settings(fleet, "clinic")
        teach(fleet, settings, samples)
        for kind, source in {"no source": "", "camera": 'source = "film.avi"\n'}.items():
            with running(folder, "clinic", source + settings) as daemon:
                fleet.devices["clinic"] = daemon.client
                memory, share = measure(daemon, fleet, None if source else upload)
            for state, figures in memory.items():
                rows.append((f"{kind}, {state}", *map(round, figures)))
                limit = LEARNING_MB if state in ("learning", "grouping proposals") else SERVING_MB
                targets.append((f"{kind}, {state}, MB", figures[1], "<=", limit))
            targets.append((f"{kind}, ready, s", daemon.ready_seconds, "<=", 2))
            targets.append((f"{kind}, at rest, % of a core", 100 * share, "<=", 1))
    print(table(rows), end="\n\n")

    from common import conclude  # it loads torch, which has no place in memory while figures are taken

    conclude(*targets)


if __name__ == "__main__":
    main()
