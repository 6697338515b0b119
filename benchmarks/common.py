"""What the benchmarks share: the product's commands, the stock peer, and the table of targets."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dermedge.arrays import Array
from dermedge.tables import table
from dermedge_host import data
from dermedge_host.metrics import macro_auc
from dermedge_host.trunks import load_pretrained

MEAN, DEVIATION = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def host(*args: object) -> tuple[str, float]:
    """The output of `dermedge-host`, and the seconds that the whole process took."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "dermedge_host", *map(str, args)], text=True)
    return output, time.perf_counter() - start


def evaluate(bundle: Path, images: Path, *options: str) -> dict:
    return json.loads(host("evaluate", bundle, images, "--json", *options)[0])


def stock_features(samples: Sequence[data.Sample]) -> Array:
    """The last layer of stock MobileNetV2 at 224 px."""
    import cv2
    import torch

    model = load_pretrained()

    def embed(_: int, frame: Array) -> Array:
        pixels = torch.from_numpy((cv2.resize(frame, (224, 224)) - MEAN) / DEVIATION).permute(2, 0, 1)[None]
        with torch.inference_mode():
            return model.forward_head(model.forward_features(pixels), pre_logits=True)[0].numpy()

    torch.set_num_threads(1)
    return np.array(list(data.each_frame(samples, embed, "Stock features")))


def peer_scores(labels: Array, probabilities: Array) -> dict:
    right = probabilities.argmax(axis=1) == labels
    balanced = np.mean([right[labels == label].mean() for label in np.unique(labels)])
    return {"accuracy": right.mean(), "balanced_accuracy": balanced, "macro_auc": macro_auc(labels, probabilities)}


def show(results: dict[str, dict], *keys: str) -> None:
    print(table([("", *keys), *((name, *map(scores.get, keys)) for name, scores in results.items())]), end="\n\n")


def conclude(*targets: tuple[str, float, str, float]) -> None:
    """Print (what, measured, ">=" or "<=", target) rows, and fail if one is missed."""
    met = [value >= bound if sign == ">=" else value <= bound for _, value, sign, bound in targets]
    rows = [(what, v, f"{s} {b}", "met" if ok else "MISSED") for (what, v, s, b), ok in zip(targets, met, strict=True)]
    print(table(rows))
    sys.exit(not all(met))
