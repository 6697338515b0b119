"""A member as torch trains it: the trunk, the pooling that its graph has, and a linear layer that is thrown away."""

import ctypes
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dermedge_host import trunks
from dermedge_host.graphs import MEAN, window

FROZEN_STEPS = 6  # the first layers are the slowest to train, and gain the least
DROPOUT = 0.3
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bfloat16 where the hardware has it; emulated, it is slower than FP32."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.bfloat16, torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported())


def keep_freed_memory() -> None:
    """Else glibc returns each step's tensors to the kernel, and page faults take as long as the arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_MAX, 0)):
            ctypes.CDLL(None).mallopt(option, value)


def normalised(pixels: Tensor) -> Tensor:
    """From count x 3 x side x side in 0..255."""
    mean, deviation = (torch.from_numpy(own).to(pixels)[:, None, None] for own in (MEAN, trunks.DEVIATION))
    return ((pixels - mean) / deviation).contiguous(memory_format=torch.channels_last)


def pooled(maps: Tensor) -> Tensor:
    shares = torch.from_numpy(np.outer(*[window(maps.shape[-1])] * 2)).to(maps).view(1, 1, -1)
    return (shares @ maps.permute(0, 2, 3, 1).flatten(1, 2))[:, 0].float()


class Network(nn.Module):
    """It shares its layers with `model`, which training therefore changes."""

    def __init__(self, model: Any, taps: Sequence[str], classes: int, targets: int) -> None:
        super().__init__()
        self.steps, self.taps = trunks.steps(model, taps), taps
        self.trunk = nn.ModuleList(nn.Sequential(step.conv, step.after) for step in self.steps)
        self.trunk[:FROZEN_STEPS].requires_grad_(False)
        width = sum(step.conv.out_channels for step in self.steps if step.tap in taps)
        last = nn.Linear(width, classes + targets)
        nn.init.zeros_(last.weight)
        self.top = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Dropout(DROPOUT), last)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits, and after them guesses at the teachers' features."""
        flows, found = [flow := normalised(pixels)], {}
        with mixed_precision(pixels.device):
            for conv, after, tap, skip, max_pool in self.steps:
                flow = after(_convolve(conv, functional.max_pool2d(flow, 2) if max_pool else flow))
                flows.append(flow := flow + flows[-3] if skip else flow)
                if tap in self.taps:
                    found[tap] = pooled(flow)
        return self.top((torch.cat([found[tap] for tap in self.taps], 1) + 1e-4).sqrt())


def _convolve(conv: Any, flow: Tensor) -> Tensor:
    if conv.groups > 1 and conv.stride[0] == 2 and flow.requires_grad and flow.is_cpu:
        # The gradient of a strided depthwise convolution has no fast kernel, and would take half of each step.
        dense = functional.conv2d(flow, conv.weight, conv.bias, padding=conv.padding, groups=conv.groups)
        return dense[:, :, ::2, ::2].contiguous(memory_format=torch.channels_last)
    return conv(flow)
