"""Frame to verdict on one thread, beside stock MobileNetV2 at 224 px in FP32 on onnxruntime with OpenCV's resize.

Usage: python benchmarks/speed.py BUNDLE FOLDER    (of full-size dermoscopy images)
"""

import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from common import DEVIATION, MEAN, conclude, show
from dermedge import Classifier
from dermedge.arrays import Array
from dermedge.inference.images import find_images
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge_host.trunks import load_pretrained


class Stock(torch.nn.Module):
    """With normalising inside the graph, which is quicker than the usual NumPy."""

    def __init__(self) -> None:
        super().__init__()
        self.model = load_pretrained()
        self.model.reset_classifier(8)

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        mean, deviation = (torch.from_numpy(values)[:, None, None] for values in (MEAN, DEVIATION))
        return self.model((frame.permute(0, 3, 1, 2).float() - mean) / deviation).softmax(1)


def at_size(image: Image.Image, *size: int) -> Array:
    return np.asarray(image.resize(size, Image.Resampling.LANCZOS))


def drift(frame: Array) -> float:
    """The largest change in any probability between a frame and a properly reduced copy."""
    full, reduced = (fast.classify(own).probabilities for own in (frame, at_size(Image.fromarray(frame), 480, 270)))
    return max(abs(full[name] - reduced[name]) for name in full)


cv2.setNumThreads(1)
example = (torch.zeros(1, 224, 224, 3, dtype=torch.uint8),)
exported = torch.onnx.export(Stock().eval(), example, input_names=["frame"], output_names=["features"], verbose=False)
stock = OnnxEngine([exported.model_proto.SerializeToString()], threads=1)
fast, ensemble = Classifier.load(sys.argv[1], fast=True), Classifier.load(sys.argv[1])
contenders = {
    "stock": lambda frame: stock.run([cv2.resize(frame, (224, 224), interpolation=cv2.INTER_LINEAR)]),
    "fast member": fast.classify,
    "ensemble": ensemble.classify,
}
images = [Image.open(path).convert("RGB") for path in find_images(Path(sys.argv[2]))]
results: dict[str, dict] = {name: {} for name in contenders}
for column, size in {"640x480, ms": (640, 480), "1080p, ms": (1920, 1080)}.items():
    frames = [at_size(image, *size) for image in images]  # each different from the last, so none is in the cache
    assert all(fast.classify(frame).status == "ok" for frame in frames)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(20):  # in turns, so that a busy moment hits all alike
        for name, work in contenders.items():
            for frame in frames:
                start = time.perf_counter()
                work(frame)
                times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        results[name][column] = float(np.median(seconds)) * 1000

show(results, *results["stock"])
rng = np.random.default_rng(0)
drifts = [drift((frame + rng.normal(0, 5, frame.shape)).clip(0, 255).astype(np.uint8)) for frame in frames]
conclude(
    ("times faster than stock at 1080p", results["stock"]["1080p, ms"] / results["fast member"]["1080p, ms"], ">=", 2),
    ("noisy 1080p against a reduced copy, mean drift", float(np.mean(drifts)), "<=", 0.02),
    ("noisy 1080p against a reduced copy, worst drift", max(drifts), "<=", 0.06),
)
