"""Larger pretrained networks, whose features the members learn to guess.

A few thousand labels are soon learned by heart. Each image's features say far more about it than its label does, and
keep a trunk general enough for classes that come later.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import timm
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from dermedge.arrays import Array
from dermedge_host.errors import WeightsError
from dermedge_host.finetuning.network import mixed_precision, normalised, pooled
from dermedge_host.progress import progress

SIZE, BATCH, TARGETS = 224, 8, 256
# By name: the timm model, its options, and the blocks or stages that are pooled.
TEACHERS: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "convnext": ("convnext_tiny.fb_in22k", {}, [1, 2, 3]),
    "dinov2": ("vit_small_patch14_dinov2.lvd142m", {"img_size": SIZE}, [5, 8, 11]),
}


def features(teacher: str, images: Array, device: torch.device) -> Tensor:
    name, options, taps = TEACHERS[teacher]
    try:
        model: Any = timm.create_model(name, pretrained=True, num_classes=0, **options).to(device).eval()
    except Exception as error:  # the hub, safetensors and torch each have their own
        raise WeightsError(f"cannot load the teacher timm/{name} from huggingface.co: {error}") from error
    rows, starts = [], range(0, len(images), BATCH)
    with torch.no_grad(), mixed_precision(device):
        for start in progress(starts, f"Asking {teacher}", len(starts), "batch"):
            pixels = torch.tensor(images[start : start + BATCH], device=device).permute(0, 3, 1, 2).float()
            maps = model.forward_intermediates(normalised(pixels), indices=taps, intermediates_only=True)
            rows.append(torch.cat([pooled(own) for own in maps], 1).cpu())
    return torch.cat(rows)


def targets(tables: Sequence[Array]) -> Array:
    """The leading components of all teachers' features, each teacher with the same say, and half whitened."""
    even = [(own - own.mean(axis=0)) / (own.std(axis=0) + 1e-6) / own.shape[1] ** 0.5 for own in tables]
    components, lengths, _ = randomized_svd(np.hstack(even), min(TARGETS, len(even[0])), random_state=0)
    scaled = components * np.sqrt(lengths)
    return (scaled / scaled.std()).astype(np.float32)
