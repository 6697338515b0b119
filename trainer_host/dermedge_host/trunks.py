"""Pretrained MobileNetV2, cut to a depth and written as a member's ONNX graph.

The graph is written node by node, not traced: its bytes name the feature space, so the same weights must give the
same bytes under any version of torch.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from dermedge.arrays import Array
from dermedge.bundle import Member
from dermedge.capture.synthetic import draw_lesion
from dermedge_host.errors import WeightsError

PRETRAINED = "mobilenetv2_100.ra_in1k"
OPSET, IR_VERSION = 13, 7  # old enough for every onnxruntime and TensorRT that a board has
POOL_WIDTH = (
    0.22  # of the Gaussian that weights pooling toward the centre, where the lesion is, as a share of the frame
)

# Cheapest first. A tap "stage.block" is that block's depthwise activation. No depth has over 1,600 features, which
# keeps an update under 5 KB for each class and member.
DEPTHS = {
    "early": ("1.1", "2.0", "2.2", "3.0", "3.3", "4.0"),
    "middle": ("3.3", "4.0", "5.0"),
    "late": ("4.2", "5.2"),
    "last": ("2.2", "head"),
}


def load_pretrained(weights: Path | None = None) -> Any:
    source = f"timm/{PRETRAINED} from huggingface.co" if weights is None else str(weights)
    try:
        model = timm.create_model(PRETRAINED, pretrained=weights is None, checkpoint_path=weights)
    except Exception as error:  # the hub, safetensors and torch each have their own
        reason = str(error).partition("\n")[0] or type(error).__name__
        hint = f"--weights takes a local model.safetensors of timm/{PRETRAINED}"
        raise WeightsError(f"cannot load {source} ({reason}); {hint}") from error
    return model.eval()


def make_member(model: Any, depth: str, size: int, heat: bool = False) -> Member:
    """Its self-test vector comes from torch, so an engine that reproduces it also proves the export."""
    pixels = draw_lesion("dotted", np.random.default_rng(0), size)
    features = np.concatenate(list(reference_features(model, DEPTHS[depth], pixels).values()))
    graph, maps = _build(model, DEPTHS[depth], size)
    return Member(depth, graph, pixels, features, maps if heat else b"")


def reference_features(model: Any, taps: Sequence[str], pixels: Array) -> dict[str, Array]:
    """What timm's own forward pass gives at each tap."""
    maps: dict[Any, Array] = {}
    norms = {tap: norm for _, norm, tap, _ in layers(model) if tap in taps}
    hooks = [
        norm.register_forward_hook(lambda module, _, output: maps.update({module: output[0].numpy().copy()}))
        for norm in norms.values()
    ]
    config = model.pretrained_cfg
    normalised = ((pixels / 255 - config["mean"]) / config["std"]).astype(np.float32)
    with torch.inference_mode():
        model.forward_features(torch.from_numpy(normalised).permute(2, 0, 1)[None])
    for hook in hooks:
        hook.remove()
    windows = {tap: window(maps[norms[tap]].shape[-1]) for tap in taps}
    return {tap: np.sqrt(maps[norms[tap]] @ own @ own) for tap, own in windows.items()}


def export(model: Any, taps: Sequence[str], size: int) -> bytes:
    """A graph from uint8 pixels to the square roots of the pooled taps, which suit a linear head better."""
    return _build(model, taps, size)[0]


def _build(model: Any, taps: Sequence[str], size: int) -> tuple[bytes, bytes]:
    """The graph, and the piece that adds each tap's activations and pooling window to its outputs."""
    graph = _Graph()
    mean, deviation = (np.array(model.pretrained_cfg[key]) * 255 for key in ("mean", "std"))
    flow = graph.add("Transpose", graph.add("Cast", "frame", to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    flow = graph.add("Sub", flow, graph.constant(mean.reshape(1, 3, 1, 1)))
    pooled: dict[str, str] = {}
    shapes: dict[str, tuple[str, int, int]] = {}
    outputs, side = [flow], size
    for conv, norm, tap, skip in layers(model):
        gain = _numbers(norm.weight) / np.sqrt(_numbers(norm.running_var) + norm.eps)
        kernel = _numbers(conv.weight) * gain[:, None, None, None]
        if conv is model.conv_stem:
            kernel /= deviation[:, None, None]
        bias = _numbers(norm.bias) - _numbers(norm.running_mean) * gain
        flow = graph.conv(flow, kernel, bias, group=conv.groups, strides=conv.stride, pads=conv.padding * 2)
        side = -(-side // conv.stride[0])
        if isinstance(norm.act, torch.nn.ReLU6):
            flow = graph.add("Clip", flow, graph.constant(np.array(0)), graph.constant(np.array(6)))
        if skip:
            flow = graph.add("Add", flow, outputs[-3])
        outputs.append(flow)
        if tap in taps:
            pooled[tap] = graph.pool(flow, conv.out_channels, side)
            shapes[tap] = flow, conv.out_channels, side
            if len(pooled) == len(taps):
                break
    joined = graph.add("Flatten", graph.add("Concat", *(pooled[tap] for tap in taps), axis=1))
    graph.nodes.append(helper.make_node("Sqrt", [joined], ["features"]))
    width = sum(conv.out_channels for conv, _, tap, _ in layers(model) if tap in taps)
    frame = helper.make_tensor_value_info("frame", TensorProto.UINT8, [1, size, size, 3])
    features = helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, width])
    body = helper.make_graph(graph.nodes, "member", [frame], [features], graph.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    whole = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION)
    return whole.SerializeToString(), _maps([shapes[tap] for tap in taps])


def _maps(taps: Sequence[tuple[str, int, int]]) -> bytes:
    piece = GraphProto()
    for name, channels, side in taps:
        shares = numpy_helper.from_array(np.outer(window(side), window(side))[None], f"{name}.window")
        piece.initializer.append(shares)
        for output, shape in ((name, [None, channels, side, side]), (shares.name, shares.dims)):
            piece.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, shape))
    return ModelProto(graph=piece).SerializeToString()


def layers(model: Any) -> Iterator[tuple[Any, Any, str, bool]]:
    """Each convolution, its norm, its tap's name, and whether the input of its block is added to it."""
    first = model.blocks[0][0]
    yield model.conv_stem, model.bn1, "", False
    yield first.conv_dw, first.bn1, "", False
    yield first.conv_pw, first.bn2, "", False
    for stage, blocks in enumerate(model.blocks[1:], 1):
        for number, block in enumerate(blocks):
            yield block.conv_pw, block.bn1, "", False
            yield block.conv_dw, block.bn2, f"{stage}.{number}", False
            yield block.conv_pwl, block.bn3, "", block.has_skip
    yield model.conv_head, model.bn2, "head", False


def _numbers(tensor: torch.Tensor) -> Array:
    return tensor.detach().numpy().astype(np.float64)


def window(side: int) -> Array:
    weights = np.exp(-(((np.arange(side) + 0.5) / side - 0.5) ** 2) / (2 * POOL_WIDTH**2))
    return (weights / weights.sum()).astype(np.float32)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, values: Array) -> str:
        self.constants.append(numpy_helper.from_array(values.astype(np.float32), name := f"c{len(self.constants)}"))
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name := f"n{len(self.nodes)}"], **attributes))
        return name

    def conv(self, flow: str, kernel: Array, bias: Array, **attributes: Any) -> str:
        constants = self.constant(kernel), self.constant(bias)
        return self.add("Conv", flow, *constants, kernel_shape=kernel.shape[2:], **attributes)

    def pool(self, flow: str, channels: int, side: int) -> str:
        # As two depthwise convolutions, pooling stays in the memory layout that engines keep between layers.
        for shape in ((side, 1), (1, side)):
            kernel = np.broadcast_to(window(side).reshape(shape), (channels, 1, *shape))
            flow = self.conv(flow, kernel, np.zeros(channels), group=channels)
        return flow
