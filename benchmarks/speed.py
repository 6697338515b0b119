"""A frame in memory to a verdict, on one thread and on two, beside stock MobileNetV2 on each runtime.

Usage: python benchmarks/speed.py BUNDLE FOLDER    (of full-size dermoscopy images)
"""

import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import peers
from common import conclude, show
from dermedge import Classifier
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.inference.images import find_images

SIZES = {"640x480": (640, 480), "1080p": (1920, 1080)}
CAPTURE = "ensemble and heat map"


def at_size(image: Image.Image, *size: int) -> Array:
    return np.asarray(image.resize(size, Image.Resampling.LANCZOS))


def ours(threads: int) -> dict[str, peers.Peer]:
    ensemble = Classifier.load(bundle, threads)
    return {
        "fast member": Classifier.load(bundle, threads, fast=True).classify,
        "fast member, held to FP32": Classifier.load(bundle, threads, fast=True, int8=False).classify,
        "ensemble": ensemble.classify,
        CAPTURE: lambda frame: ensemble.heat_map(frame, ensemble.classify(frame).label),
    }


def medians(contenders: dict[str, peers.Peer], frames: list[Array]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(8):  # in turns, so that a busy moment hits all alike
        for name, work in contenders.items():
            time.sleep(0.05)  # for the threads of the one before to stop spinning
            for frame in frames:  # each different from the last, so none is in the cache
                start = time.perf_counter()
                work(frame)
                times[name].append(time.perf_counter() - start)
    return {name: float(np.median(seconds)) * 1000 for name, seconds in times.items()}


def multiply_adds(graph: bytes) -> int:
    body = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph)).graph
    kernels = {tensor.name: math.prod(tensor.dims[1:]) for tensor in body.initializer}
    outputs = {own.name: math.prod(d.dim_value for d in own.type.tensor_type.shape.dim) for own in body.value_info}
    return sum(kernels[node.input[1]] * outputs[node.output[0]] for node in body.node if node.op_type == "Conv")


def drift(frame: Array) -> float:
    """The largest change in any probability between a frame and a properly reduced copy."""
    full, reduced = (fast.classify(own).probabilities for own in (frame, at_size(Image.fromarray(frame), 480, 270)))
    return max(abs(full[name] - reduced[name]) for name in full)


bundle = Bundle.read(Path(sys.argv[1]))
fast = Classifier.load(bundle, fast=True)
images = [Image.open(path).convert("RGB") for path in find_images(Path(sys.argv[2]))]
frames = {name: [at_size(image, *size) for image in images] for name, size in SIZES.items()}
assert all(fast.classify(frame).status == "ok" for own in frames.values() for frame in own)
columns, targets = {}, []
with tempfile.TemporaryDirectory() as folder:
    graphs = peers.export(Path(folder), frames["640x480"])
    for threads in (1, 2):
        stock = peers.load(graphs, threads)
        contenders = stock | ours(threads)
        for size, own in frames.items():
            columns[column := f"{size} on {threads}"] = ms = medians(contenders, own)
            for precision, goal in (("FP32", 3), ("INT8", 2)):
                best = min(ms[name] for name in stock if name.endswith(precision))
                targets.append((f"{column}: times the fastest {precision} peer", best / ms["fast member"], ">=", goal))
            targets.append((f"{column}: {CAPTURE}, against torch", ms[CAPTURE] / ms["torch FP32"], "<=", 2))

print("Median milliseconds, by frame size and threads:")
show({name: {column: ms[name] for column, ms in columns.items()} for name in contenders}, *columns)
work, first = multiply_adds(bundle.members[0].graph), bundle.members[0]
floor = 1000 * work / peers.multiply_adds_a_second(threads=1)
engines = {own: Classifier.load(bundle, fast=True, int8=own).embedder.engine for own in (False, True)}
alone = medians({own.name: lambda x, own=own: own.run([x]) for own in engines.values()}, [first.test_input] * 20)
print(f"The fast member's graph has {work / 1e6:.0f} million multiply-adds: {floor:.2f} ms at this CPU's FP32 peak.")
print("It takes", ", ".join(f"{ms:.2f} ms on {name}" for name, ms in alone.items()), end=".\n\n")
rng = np.random.default_rng(0)
drifts = [drift((frame + rng.normal(0, 5, frame.shape)).clip(0, 255).astype(np.uint8)) for frame in frames["1080p"]]
conclude(
    *targets,
    ("noisy 1080p against a reduced copy, mean drift", float(np.mean(drifts)), "<=", 0.02),
    ("noisy 1080p against a reduced copy, worst drift", max(drifts), "<=", 0.06),
)
