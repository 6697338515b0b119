"""Stock MobileNetV2 at 224 px, with OpenCV's linear resize, on each runtime. Normalising is inside the graph."""

import sys
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import torch
from torchvision.models import quantization as quantisable

from common import DEVIATION, MEAN
from dermedge.arrays import Array
from dermedge_host.trunks import load_pretrained

# These come last, so that they report to nobody: dermedge has turned onnxruntime's telemetry off, and this OpenVINO's.
sys.modules["openvino_telemetry"] = None
import onnxruntime  # noqa: E402
import openvino  # noqa: E402
from onnxruntime import quantization  # noqa: E402

Peer = Callable[[Array], object]


class Stock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = load_pretrained()
        self.model.reset_classifier(8)
        self.mean, self.deviation = (torch.from_numpy(values)[:, None, None] for values in (MEAN, DEVIATION))

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        return self.model((frame.permute(0, 3, 1, 2).float() - self.mean) / self.deviation).softmax(1)


def small(frame: Array) -> Array:
    return cv2.resize(frame, (224, 224), interpolation=cv2.INTER_LINEAR)[None]


def export(folder: Path, frames: Sequence[Array]) -> dict[str, Path]:
    """The graph in each precision. INT8 is onnxruntime's static quantisation, per channel."""
    paths, example = {name: folder / f"{name}.onnx" for name in ("FP32", "INT8")}, torch.from_numpy(small(frames[0]))
    names = {"input_names": ["frame"], "output_names": ["features"]}
    torch.onnx.export(Stock().eval(), (example,), paths["FP32"], **names, external_data=False, verbose=False)
    feeds = ({"frame": small(frame)} for frame in frames)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(paths["FP32"], paths["INT8"], Reader(), per_channel=True, activation_type=unsigned)
    return paths


def load(paths: dict[str, Path], threads: int) -> dict[str, Peer]:
    cv2.setNumThreads(threads)
    torch.set_num_threads(threads)
    found = _on_torch()
    for precision, path in paths.items():
        (settings := onnxruntime.SessionOptions()).intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        found[f"onnxruntime {precision}"] = lambda frame, own=session: own.run(None, {"frame": small(frame)})
        options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        request = openvino.compile_model(path, "CPU", options).create_infer_request()
        found[f"OpenVINO {precision}"] = lambda frame, own=request: own.infer(small(frame), share_outputs=True)
    return found


def _on_torch() -> dict[str, Peer]:
    stock = Stock().eval()
    whole = quantisable.mobilenet_v2(num_classes=8, quantize=True)  # untrained weights take the same time

    @torch.inference_mode()
    def fp32(frame: Array) -> object:
        return stock(torch.from_numpy(small(frame)))

    @torch.inference_mode()
    def int8(frame: Array) -> object:
        return whole(torch.from_numpy((small(frame) - MEAN) / DEVIATION).permute(0, 3, 1, 2))

    return {"torch FP32": fp32, "torch INT8": int8}


def multiply_adds_a_second(threads: int) -> float:
    """What this CPU reaches in FP32 on a large matrix product."""
    torch.set_num_threads(threads)
    square = torch.ones(768, 768)
    return len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=20))
