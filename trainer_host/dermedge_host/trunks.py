"""Pretrained networks, cut to a depth and made into members."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch

from dermedge.arrays import Array
from dermedge.bundle import Member
from dermedge.capture.synthetic import draw_lesion
from dermedge_host import graphs
from dermedge_host.errors import WeightsError
from dermedge_host.graphs import MEAN, Layer, window

DEVIATION = np.array([0.229, 0.224, 0.225]) * 255  # ImageNet's


class Step(NamedTuple):
    """One convolution of a timm model."""

    conv: Any
    after: Any  # its activation, with the norm if it has one
    tap: str = ""
    skip: bool = False  # the input of its block is added to it
    max_pool: bool = False  # its input is halved first


def _mobilenet_steps(model: Any) -> Iterator[Step]:
    first = model.blocks[0][0]
    yield from (Step(model.conv_stem, model.bn1), Step(first.conv_dw, first.bn1), Step(first.conv_pw, first.bn2))
    for stage, blocks in enumerate(model.blocks[1:], 1):
        for number, block in enumerate(blocks):
            yield Step(block.conv_pw, block.bn1)
            yield Step(block.conv_dw, block.bn2, f"{stage}.{number}")
            yield Step(block.conv_pwl, block.bn3, skip=block.has_skip)
    yield Step(model.conv_head, model.bn2, "head")


def _vgg_steps(model: Any) -> Iterator[Step]:
    for number, (before, module) in enumerate(pairwise([None, *model.features])):
        if isinstance(module, torch.nn.Conv2d):
            yield Step(module, model.features[number + 1], str(number), max_pool=isinstance(before, torch.nn.MaxPool2d))


@dataclass(frozen=True)
class Trunk:
    pretrained: str
    steps: Callable[[Any], Iterator[Step]]
    depths: dict[str, tuple[str, ...]]  # taps, cheapest first


# No depth has over 1,600 features, which keeps an update under 5 KB for each class and member.
TRUNKS = {
    "mobilenetv2": Trunk(  # a tap "stage.block" is that block's depthwise activation
        "mobilenetv2_100.ra_in1k",
        _mobilenet_steps,
        {
            "early": ("1.1", "2.0", "2.2", "3.0", "3.3", "4.0"),
            "middle": ("3.3", "4.0", "5.0"),
            "late": ("4.2", "5.2"),
            "last": ("2.2", "head"),
        },
    ),
    "vgg16": Trunk(  # a tap is the place of a convolution in `features`
        "vgg16.tv_in1k",
        _vgg_steps,
        {"early": ("7", "10", "14", "17"), "middle": ("14", "19", "21"), "late": ("21", "24", "28")},
    ),
}
DEFAULT = "mobilenetv2"


def load_pretrained(weights: Path | None = None, trunk: str = DEFAULT) -> Any:
    name = TRUNKS[trunk].pretrained
    source = f"timm/{name} from huggingface.co" if weights is None else str(weights)
    try:
        model = timm.create_model(name, pretrained=weights is None, checkpoint_path=weights)
    except Exception as error:  # the hub, safetensors and torch each have their own
        reason = str(error).partition("\n")[0] or type(error).__name__
        hint = f"--weights takes a local model.safetensors of timm/{name}"
        raise WeightsError(f"cannot load {source} ({reason}); {hint}") from error
    model.trunk = TRUNKS[trunk]
    return model.eval()


def steps(model: Any, taps: Sequence[str]) -> list[Step]:
    """Up to the deepest tap."""
    every = list(model.trunk.steps(model))
    return every[: 1 + max(number for number, step in enumerate(every) if step.tap in taps)]


def make_member(model: Any, depth: str, size: int, heat: bool = False, flips: Sequence[int] = ()) -> Member:
    """Its self-test vector comes from torch, so an engine that reproduces it also proves the export."""
    pixels, taps = draw_lesion("dotted", np.random.default_rng(0), size), model.trunk.depths[depth]
    views = [pixels, np.flip(pixels, tuple(flips))] if flips else [pixels]
    features = np.mean([np.concatenate([*reference_features(model, taps, own).values()]) for own in views], axis=0)
    graph, maps = graphs.write(layers(model, taps), size, flips)
    return Member(depth, graph, pixels, features, maps if heat else b"")


def export(model: Any, taps: Sequence[str], size: int) -> bytes:
    return graphs.write(layers(model, taps), size)[0]


def reference_features(model: Any, taps: Sequence[str], pixels: Array) -> dict[str, Array]:
    """What timm's own forward pass gives at each tap."""
    maps: dict[Any, Array] = {}
    tapped = {step.tap: step.after for step in steps(model, taps) if step.tap in taps}
    hooks = [
        own.register_forward_hook(lambda module, _, output: maps.update({module: output[0].numpy().copy()}))
        for own in tapped.values()
    ]
    normalised = ((pixels - MEAN) / DEVIATION).astype(np.float32)
    with torch.inference_mode():
        model.forward_features(torch.from_numpy(normalised).permute(2, 0, 1)[None])
    for hook in hooks:
        hook.remove()
    windows = {tap: window(maps[tapped[tap]].shape[-1]) for tap in taps}
    return {tap: np.sqrt(maps[tapped[tap]] @ own @ own) for tap, own in windows.items()}


def layers(model: Any, taps: Sequence[str]) -> list[Layer]:
    found: list[Layer] = []
    for conv, after, tap, skip, max_pool in steps(model, taps):
        if isinstance(after, torch.nn.BatchNorm2d):
            gain = _numbers(after.weight) / np.sqrt(_numbers(after.running_var) + after.eps)
            kernel = _numbers(conv.weight) * gain[:, None, None, None]
            bias = _numbers(after.bias) - _numbers(after.running_mean) * gain
            ceiling = 6.0 if isinstance(after.act, torch.nn.ReLU6) else None
        else:
            kernel, bias, ceiling = _numbers(conv.weight), _numbers(conv.bias), np.inf
        if not found:
            kernel /= DEVIATION[:, None, None]
        place = taps.index(tap) if tap in taps else None
        found.append(Layer(kernel, bias, conv.stride[0], conv.groups, ceiling, skip, place, max_pool))
    return found


def _numbers(tensor: Any) -> Array:
    return tensor.detach().numpy().astype(np.float64)
