"""`dermedge bench`: this machine's own latency and memory, for the whole path from a frame to its verdict."""

import platform
import resource
import time
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from dermedge import boards, thermal
from dermedge.accelerator import best_engine
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.capture.synthetic import PATTERNS, draw_lesion
from dermedge.errors import InferenceError
from dermedge.inference.classifier import Classifier
from dermedge.inference.embedder import Embedder, Engine
from dermedge.inference.tensorrt.engine import is_installed
from dermedge.settings import default_state
from dermedge.tables import table

FRAME_SIZE = (1920, 1080)
WARM_UP = 5


class Timing(msgspec.Struct):
    back_end: str
    members: int
    median_ms: float
    p95_ms: float


class Report(msgspec.Struct):
    board: str
    machine: str
    threads: int
    frames: int
    load_seconds: float
    timings: list[Timing]
    peak_mb: float
    child_peak_mb: float | None  # of TensorRT's largest process, which is its builder if an engine had to be built
    celsius: float | None  # at the end


def measure(path: Path, threads: int, frames: int) -> Report:
    began = time.perf_counter()
    bundle = Bundle.read(path)
    embedder = Classifier.load(bundle, threads).embedder
    loaded = time.perf_counter() - began
    rng = np.random.default_rng(0)
    frame = np.asarray(Image.fromarray(draw_lesion(PATTERNS[1], rng)).resize(FRAME_SIZE))

    def timings(engine: Engine) -> list[Timing]:
        classifiers = [
            Classifier(Embedder(members, engine), bundle, fast)
            for members, fast in ((bundle.members[:1], True), (bundle.members, False))
        ]
        return [_time(classifier, frame, frames) for classifier in classifiers]

    found, child = timings(embedder.engine), None
    if is_installed():
        # A cache of its own: a daemon's would be pruned of the engines that it serves on.
        with best_engine(bundle.members, default_state("dermedge-bench"), threads) as engine:
            if engine.name != embedder.engine.name:
                found += timings(engine)
        child = _peak_mb(resource.RUSAGE_CHILDREN)
    facts = boards.detect().name, platform.machine(), threads, frames, loaded
    return Report(*facts, found, _peak_mb(resource.RUSAGE_SELF), child, thermal.celsius())


def describe(report: Report) -> str:
    rows = [(t.back_end, t.members, f"{t.median_ms:.1f}", f"{t.p95_ms:.1f}") for t in report.timings]
    child = f", and {report.child_peak_mb:.0f} MB in TensorRT's largest process" if report.child_peak_mb else ""
    facts = [
        ("board", f"{report.board}, {report.machine}" + (f", {report.celsius:.0f} °C" if report.celsius else "")),
        ("frames", f"{report.frames} of {FRAME_SIZE[0]}x{FRAME_SIZE[1]} a row; threads: {report.threads}"),
        ("loading", f"{report.load_seconds:.2f} s, with the self-test"),
        ("memory", f"{report.peak_mb:.0f} MB at most{child}"),
    ]
    return f"{table(facts)}\n\n{table([('back end', 'members', 'median ms', '95th percentile ms'), *rows])}"


def _time(classifier: Classifier, frame: Array, frames: int) -> Timing:
    milliseconds = []
    for _ in range(WARM_UP + frames):
        began = time.perf_counter()
        if (status := classifier.classify(frame).status) != "ok":
            raise InferenceError(f"the test frame was turned away as {status}, so the network was not timed")
        milliseconds.append(1000 * (time.perf_counter() - began))
    median, slow = np.percentile(milliseconds[WARM_UP:], [50, 95]).tolist()
    return Timing(classifier.embedder.engine.name, len(classifier.embedder.members), median, slow)


def _peak_mb(who: int) -> float:
    return resource.getrusage(who).ru_maxrss * (1 if platform.system() == "Darwin" else 1024) / 10**6
