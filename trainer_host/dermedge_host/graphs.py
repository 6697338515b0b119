"""A trunk's layers, written as a member's ONNX graph.

The graph is written node by node, not traced: its bytes name the feature space, so the same weights must give the
same bytes under any version of torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from dermedge.arrays import Array

OPSET, IR_VERSION = 13, 7  # old enough for every onnxruntime and TensorRT that a board has
POOL_WIDTH = 0.22  # of the Gaussian that weights pooling toward the centre, as a share of the frame
MEAN = np.array([0.485, 0.456, 0.406]) * 255  # ImageNet's; the first layer's kernel has the deviation in it


@dataclass(frozen=True)
class Layer:
    """A convolution that keeps the side, or halves it, with its norm folded in."""

    kernel: Array
    bias: Array
    stride: int
    groups: int
    ceiling: float | None  # 6 for ReLU6, infinity for ReLU, None for no activation
    skip: bool = False  # the output of the third layer before it is added
    tap: int | None = None  # its place among the features, if it is pooled into them
    max_pool: bool = False  # its input is halved first

    @property
    def padding(self) -> int:
        return self.kernel.shape[-1] // 2

    def side_after(self, side: int) -> int:
        return -(-(side // 2 if self.max_pool else side) // self.stride)


def window(side: int) -> Array:
    weights = np.exp(-(((np.arange(side) + 0.5) / side - 0.5) ** 2) / (2 * POOL_WIDTH**2))
    return (weights / weights.sum()).astype(np.float32)


class Graph:
    """With `flips`, axes of the frame, it also sees the frame flipped along them, and averages the two views."""

    def __init__(self, size: int, flips: Sequence[int]) -> None:
        self._size, self._flips, self.views = size, flips, 2 if flips else 1
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name := f"c{len(self.constants)}"))
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name := f"n{len(self.nodes)}"], **attributes))
        return name

    def conv(self, flow: str, kernel: Array, bias: Array, **attributes: Any) -> str:
        constants = self.constant(kernel), self.constant(bias)
        return self.add("Conv", flow, *constants, kernel_shape=kernel.shape[2:], **attributes)

    def start(self, frame: str) -> str:
        """From 1 x size x size x 3 to views x 3 x size x size."""
        flipped = frame
        for axis in self._flips:
            flipped = self.add("Gather", flipped, self.constant(np.arange(self._size)[::-1], np.int32), axis=1 + axis)
        return self.add(
            "Transpose", self.add("Concat", frame, flipped, axis=0) if self._flips else frame, perm=[0, 3, 1, 2]
        )

    def finish(self, pooled: str, layers: Sequence[Layer]) -> bytes:
        """Features are the square roots of the pooled taps, which suit a linear head better."""
        roots = self.add("Sqrt", pooled)
        if self._flips:
            self.add("ReduceMean", roots, axes=[0])
        self.nodes[-1].output[0] = "features"
        width = sum(len(layer.bias) for layer in layers if layer.tap is not None)
        frame = helper.make_tensor_value_info("frame", TensorProto.UINT8, [1, self._size, self._size, 3])
        features = helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, width])
        body = helper.make_graph(self.nodes, "member", [frame], [features], self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()


def geometry(layer: Layer) -> dict[str, Any]:
    return {"group": layer.groups, "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}


def write(layers: Sequence[Layer], size: int, flips: Sequence[int] = ()) -> tuple[bytes, bytes]:
    """The graph from uint8 pixels to features, and the piece that adds the heat map's outputs to it."""
    graph = Graph(size, flips)
    flow = graph.start(graph.add("Cast", "frame", to=TensorProto.FLOAT))
    flow = graph.add("Sub", flow, graph.constant(MEAN.reshape(1, 3, 1, 1)))
    pooled, taps = {}, {}
    outputs, side = [flow], size
    for layer in layers:
        if layer.max_pool:
            flow = graph.add("MaxPool", flow, kernel_shape=[2, 2], strides=[2, 2])
        flow, side = graph.conv(flow, layer.kernel, layer.bias, **geometry(layer)), layer.side_after(side)
        if layer.ceiling == np.inf:
            flow = graph.add("Relu", flow)
        elif layer.ceiling:
            flow = graph.add("Clip", flow, graph.constant(0), graph.constant(layer.ceiling))
        if layer.skip:
            flow = graph.add("Add", flow, outputs[-3])
        outputs.append(flow)
        if layer.tap is not None:
            taps[layer.tap] = flow, len(layer.bias), side
            pooled[layer.tap] = _pool(graph, *taps[layer.tap])
    joined = graph.add("Flatten", graph.add("Concat", *(pooled[tap] for tap in sorted(pooled)), axis=1))
    return graph.finish(joined, layers), _maps([taps[tap] for tap in sorted(taps)], graph.views)


def _pool(graph: Graph, flow: str, channels: int, side: int) -> str:
    # As two depthwise convolutions, pooling stays in the memory layout that engines keep between layers.
    for shape in ((side, 1), (1, side)):
        kernel = np.broadcast_to(window(side).reshape(shape), (channels, 1, *shape))
        flow = graph.conv(flow, kernel, np.zeros(channels), group=channels)
    return flow


def _maps(taps: Sequence[tuple[str, int, int]], views: int) -> bytes:
    piece = GraphProto()
    for name, channels, side in taps:
        shares = numpy_helper.from_array(np.outer(window(side), window(side))[None], f"{name}.window")
        piece.initializer.append(shares)
        for output, shape in ((name, [views, channels, side, side]), (shares.name, shares.dims)):
            piece.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, shape))
    return ModelProto(graph=piece).SerializeToString()
