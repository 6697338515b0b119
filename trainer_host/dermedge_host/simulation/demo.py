"""`dermedge-host demo`: the whole loop, with a host and three devices."""

import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dermedge import Classifier
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import digest
from dermedge.capture.synthetic import PATTERNS, draw_lesion
from dermedge.inference.images import encode, read_file
from dermedge.tables import table
from dermedge_host import data
from dermedge_host.errors import DataError
from dermedge_host.evaluation import evaluate
from dermedge_host.simulation.fleet import LocalFleet
from dermedge_host.training import train

DEVICES = ("device-1", "device-2", "device-3")
MAX_ROUNDS = 3
MIN_NEW_CLASS_FAMILIES = 15

Samples = list[data.Sample]
Split = tuple[Samples, dict[str, Samples], Samples, str]  # the host's, each device's, the test's, and the new class


def demo(source: Path | None, weights: Path | None, stay: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="dermedge-") as name, LocalFleet(Path(name)) as fleet:
        if source:
            base, sites, test, new = _split(data.load(source))
        else:
            _say("No --data given: these lesions are synthetic drawings, and the figures say nothing about real skin.")
            base, sites, test, new = _draw(Path(name, "images"))
        _say(f"1. The host trains on {len(base)} images. It has none of {new!r}.")
        first, validation = train(base, weights, None if source else ["even", "dotted"])
        _say("2. Three devices start with no model, and fetch the signed release over MQTT.")
        fleet.start(first, validation, DEVICES, driven=False)
        probes = [sample for sample in test if sample.label == new][:20]
        before = _recognised(fleet, probes)
        _say(f"3. Clinicians capture and label {sum(map(len, sites.values()))} images. Only device-1 sees {new!r}.")
        fleet.teach(sites)
        alone = _recognised(fleet, probes)
        _say("4. Devices send sums and weights of sealed groups; the host aggregates, checks and signs.")
        for _ in range(MAX_ROUNDS):
            if not fleet.round():
                break
        rows = zip(DEVICES, before, alone, _recognised(fleet, probes), strict=True)
        scores = _scores(first, test), _scores(fleet.bundle, test)
        _say(f"On {len(test)} images that neither the host nor any device learned from:")
        print(
            table([("", "accuracy", "balanced accuracy", "macro AUC"), ("before", *scores[0]), ("after", *scores[1])])
        )
        _say(f"Of {len(probes)} such images of {new!r}, each running daemon recognises:")
        print(table([("", "at first", "after its own labels", "after the release"), *rows]), flush=True)
        if stay:
            _linger(fleet)


def _say(text: str) -> None:
    print(f"\n{text}", flush=True)


def _scores(bundle: Bundle, test: Samples) -> tuple[float, float, float | None]:
    scores = evaluate(Classifier.load(bundle), test)
    return scores.accuracy, scores.balanced_accuracy, scores.macro_auc


def _recognised(fleet: LocalFleet, probes: Samples) -> list[int]:
    """The captures get no label, so nothing is learned from them."""
    return [
        sum(client.capture(read_file(probe.image))["verdict"]["label"] == probe.label for probe in probes)
        for client in fleet.devices.values()
    ]


def _linger(fleet: LocalFleet) -> None:
    port = fleet.devices[DEVICES[0]].port
    _say("The fleet keeps running until Ctrl-C. In another terminal, try:")
    for command in ("status", "capture --next-patient", "cases --limit 5"):
        print(f"  dermedge {command} --port {port}")
    print(f"  dermedge-host status --state {fleet.state.folder}", flush=True)
    while not threading.Event().wait(5):
        fleet.round()


def _draw(folder: Path) -> Split:
    rng, (*known, new) = np.random.default_rng(0), PATTERNS
    folder.mkdir()

    def draw(patterns: Sequence[str], each: int, clinic: int) -> Samples:
        samples = []
        for pattern in list(patterns) * each:
            image = encode(draw_lesion(pattern, rng, clinic=clinic))
            (path := folder / f"{digest(image)[:12]}.jpg").write_bytes(image)
            samples.append(data.Sample(path, pattern, {"lesion_id": path.stem}))
        return samples

    sites = {name: draw(known if clinic > 1 else PATTERNS, 20, clinic) for clinic, name in enumerate(DEVICES, 1)}
    return draw(known, 15, 0), sites, [s for clinic in (1, 2, 3) for s in draw(PATTERNS, 15, clinic)], new


def _split(samples: Samples) -> Split:
    """By lesion or patient: a fifth for the test, a fifth for the host, and a fifth for each device."""
    families = data.kin(samples)
    sizes = Counter(
        label for label, _ in sorted({(s.label, family) for s, family in zip(samples, families, strict=True)})
    )
    candidates = [label for label, size in sizes.items() if size >= MIN_NEW_CLASS_FAMILIES]
    if len(sizes) < 3 or not candidates or min(sizes.values()) < 7:
        raise DataError(f"the demo needs 3 classes of 7 or more lesions, and one with {MIN_NEW_CLASS_FAMILIES}")
    new = min(candidates, key=lambda label: sizes[label])
    dealt: Counter[str] = Counter()
    share_of: dict[str, int] = {}
    shares: list[Samples] = [[] for _ in range(5)]
    for sample, family in sorted(zip(samples, families, strict=True), key=lambda pair: digest(pair[1].encode())):
        if family not in share_of:
            share_of[family] = dealt[sample.label] % 5
            dealt[sample.label] += 1
        share = share_of[family]
        shares[2 if sample.label == new and share != 1 else share].append(sample)
    return shares[0], dict(zip(DEVICES, shares[2:], strict=True)), shares[1], new
