"""A trunk in INT8 whose features stay close enough to FP32's for one head to serve both.

Plain calibration fails because MobileNetV2's channels differ a hundredfold in range. Here:
- Each channel has its own step and origin, which are folded into the weights on either side of it.
- Weights are rounded one input at a time, and the inputs still to come make up for each error.
- Each bias is set so that, on the quantised layers before it, the channel keeps its mean.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from dermedge.arrays import Array
from dermedge_host.graphs import MEAN, Graph, Layer, geometry, window

HEADROOM = 1.1  # beyond the range that the calibration images reach
MIN_RANGE = 0.1  # of the layer's widest, for a channel that they hardly stir
LEVELS = 127
# x86 without VNNI adds the products of input channels 2n and 2n + 1 in 16 bits, which limits their weights' sum.
PAIR_LEVELS = 128
DAMPING = 0.01


@dataclass(frozen=True)
class _Flow:
    """A tensor on the calibration images. By channel, `exact` is close to `step * (codes - zero) + origin`."""

    name: str
    exact: Tensor
    codes: Tensor
    zero: int
    step: Tensor
    origin: Tensor


def quantise(layers: Sequence[Layer], images: Array, flips: Sequence[int] = ()) -> bytes:
    """`images` are the member's inputs to calibrate on, count x size x size x 3."""
    graph = Graph(images.shape[1], flips)
    pixels, mean = torch.from_numpy(images).permute(0, 3, 1, 2).float(), torch.tensor(MEAN).float()
    zero, name = round(MEAN.mean()), graph.start("frame")
    flows = [_Flow(name, pixels - _wide(mean), pixels, zero, torch.ones(3), zero - mean)]
    pooled = {}
    for layer, (low, high) in zip(layers, _ranges(layers, flows[0].exact), strict=True):
        flows = [*flows[-3:], _layer(graph, layer, flows, low, high)]
        if layer.tap is not None:
            pooled[layer.tap] = _pool(graph, flows[-1])
    joined = graph.add("Flatten", graph.add("Concat", *(pooled[tap] for tap in sorted(pooled)), axis=2))
    return graph.finish(joined, layers)


def _wide(values: Tensor) -> Tensor:
    return values[:, None, None]


def _convolve(layer: Layer, inputs: Tensor, kernel: Tensor | None = None) -> Tensor:
    """With the layer's own kernel and bias, or with another kernel and no bias."""
    own = torch.tensor(layer.kernel).float(), torch.tensor(layer.bias).float()
    weight, bias = own if kernel is None else (kernel, None)
    return functional.conv2d(inputs, weight, bias, layer.stride, layer.padding, groups=layer.groups)


def _ranges(layers: Sequence[Layer], inputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each channel's lowest and highest value. Tensors that are added to each other share theirs."""
    flows = [inputs]
    ranges: list[list[Tensor]] = []
    for layer in layers:
        flow = _convolve(layer, flows[-1])
        flow = flow.clamp(0, layer.ceiling) if layer.ceiling else flow + flows[-3] if layer.skip else flow
        flows = [*flows[-3:], flow]
        bounds = [flow.amin((0, 2, 3)), flow.amax((0, 2, 3))]
        ranges.append(shared := ranges[-3] if layer.skip else bounds)
        shared[:] = torch.minimum(shared[0], bounds[0]), torch.maximum(shared[1], bounds[1])
    return ((low, high) for low, high in ranges)


def _layer(graph: Graph, layer: Layer, flows: Sequence[_Flow], low: Tensor, high: Tensor) -> _Flow:
    source, exact = flows[-1], _convolve(layer, flows[-1].exact)
    if layer.ceiling:
        top = (HEADROOM * high).clamp(MIN_RANGE * float(high.max()) + 1e-6, layer.ceiling)
        zero, step, origin = 0, top / 255, torch.zeros_like(top)
    else:
        zero, step, origin = 128, (HEADROOM * (high - low) + 1e-6) / 255, (high + low) / 2
    # A branch that is added to the stream may swing more widely than the stream does.
    wider = max(float((exact.abs() / _wide(step)).max()) * HEADROOM / 127, 1e-3) if layer.skip else 1
    inputs = source.codes - source.zero
    kernel = torch.tensor(layer.kernel).float()
    kernel = kernel * (source.step[:, None, None, None] if layer.groups > 1 else _wide(source.step))
    scale = torch.maximum(_finest_scale(layer, kernel), 1e-5 * step)  # keeps a dead channel's bias within 32 bits
    kernel = kernel / scale[:, None, None, None]
    whole = kernel.round() if layer.groups > 1 else _rounded(layer, kernel, inputs)
    sums = _convolve(layer, inputs, whole)
    wanted = exact if layer.skip else exact - _wide(origin)
    active = ((exact > 0) & (exact < layer.ceiling)).float() + 1e-3 if layer.ceiling else torch.ones_like(exact)
    bias = (((wanted / _wide(scale) - sums) * active).sum((0, 2, 3)) / active.sum((0, 2, 3))).round()
    bias, gain = bias.clamp(-(2**30), 2**30), scale / (step * wider)
    codes = ((sums + _wide(bias)) * _wide(gain) + zero).round().clamp(0, 255)

    def coding(step: float, zero: int) -> tuple[str, str]:
        return graph.constant(step), graph.constant(zero, np.uint8)

    weights = graph.constant(whole.numpy(), np.int8), graph.constant(gain.numpy()), graph.constant(0, np.int8)
    operands = source.name, *coding(1, source.zero), *weights, *coding(1, zero), graph.constant(bias.numpy(), np.int32)
    name = graph.add("QLinearConv", *operands, kernel_shape=layer.kernel.shape[2:], **geometry(layer))
    if layer.skip:
        stream = flows[-3]
        terms = (graph.add("DequantizeLinear", own, *coding(by, zero)) for own, by in ((name, wider), (stream.name, 1)))
        name = graph.add("QuantizeLinear", graph.add("Add", *terms), *coding(1, zero))
        exact, codes = exact + stream.exact, ((codes - zero) * wider + stream.codes).round().clamp(0, 255)
    return _Flow(name, exact.clamp(0, layer.ceiling) if layer.ceiling else exact, codes, zero, step, origin)


def _levels(layer: Layer) -> int:
    """In a dense kernel of several pixels, any two weights may meet. Depthwise kernels add no pairs."""
    return PAIR_LEVELS // 2 if layer.groups == 1 and layer.padding else LEVELS


def _finest_scale(layer: Layer, kernel: Tensor) -> Tensor:
    scale = kernel.abs().amax((1, 2, 3)) / _levels(layer)
    if layer.padding:
        return scale
    return torch.maximum(scale, (kernel[:, ::2] + kernel[:, 1::2]).abs().amax((1, 2, 3)) / PAIR_LEVELS)


def _rounded(layer: Layer, kernel: Tensor, inputs: Tensor) -> Tensor:
    """Whole numbers that give nearly the kernel's outputs on these inputs (the GPTQ method)."""
    patches = functional.unfold(inputs, kernel.shape[-1], padding=layer.padding, stride=max(2, inputs.shape[-1] // 12))
    covariance = torch.cov(patches.transpose(0, 1).flatten(1)).double()
    covariance += (DAMPING * covariance.diag().mean() + 1e-6) * torch.eye(len(covariance))
    factor = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True).numpy()
    columns, levels = kernel.flatten(1).T.double().numpy().copy(), _levels(layer)
    for number, row in enumerate(factor):
        partner = columns[number - 1] if number % 2 else 0
        whole = np.rint(columns[number]).clip(-PAIR_LEVELS - partner, PAIR_LEVELS - partner).clip(-levels, levels)
        columns[number + 1 :] -= np.outer(row[number + 1 :] / row[number], columns[number] - whole)
        columns[number] = whole
    return torch.tensor(columns.T).float().reshape(kernel.shape)


def _pool(graph: Graph, flow: _Flow) -> str:
    """An integer product, whose 32-bit sums lose nothing."""
    _, channels, side, _ = flow.codes.shape
    shares = np.outer(window(side), window(side)).reshape(1, -1)
    shares = np.rint(shares / shares.max() * 255)
    rows = graph.add("Transpose", flow.name, perm=[0, 2, 3, 1])
    rows = graph.add("Reshape", rows, graph.constant([graph.views, side * side, channels], np.int64))
    sums = graph.add("Cast", graph.add("MatMulInteger", graph.constant(shares, np.uint8), rows), to=TensorProto.FLOAT)
    return graph.add("Mul", sums, graph.constant(flow.step.numpy() / shares.sum()))
