"""Other views of a batch of images, as another hand or another dermoscope might have taken them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

OVERSIZE = 10 / 7  # images are kept this much larger than the input, so that turning them blurs little
VIGNETTE_SHARE = 0.15


def augment(images: Tensor, size: int, turn: bool) -> Tensor:
    """From count x side x side x 3 uint8, to count x 3 x size x size in 0..255."""

    def spread(reach: float, *shape: int) -> Tensor:
        return (torch.rand(len(images), *shape, device=images.device) * 2 - 1) * reach

    angle, zoom, aspect = spread(math.pi if turn else 0.15), (spread(0.22) - 0.1).exp(), spread(0.12).exp()
    across, down, mirror = zoom * aspect, zoom / aspect, spread(1).sign()
    first = across * angle.cos() * mirror, -across * angle.sin(), spread(0.12)
    second = down * angle.sin() * mirror, down * angle.cos(), spread(0.12)
    grid = functional.affine_grid(torch.stack([*first, *second], 1).view(-1, 2, 3), [len(images), 3, size, size], False)
    views = functional.grid_sample(images.permute(0, 3, 1, 2).float(), grid, "bilinear", "reflection", False)

    grey, mean = views.mean(1, keepdim=True), views.mean((2, 3), keepdim=True)
    views = grey.lerp(views, spread(0.08, 1, 1, 1).exp())  # saturation
    views = mean.lerp(views, spread(0.08, 1, 1, 1).exp())  # contrast
    views *= (spread(0.06, 1, 1, 1) + spread(0.02, 3, 1, 1)).exp()  # brightness and white balance

    line = torch.linspace(-1, 1, size, device=images.device)
    edge = torch.where(spread(1, 1, 1, 1).abs() < VIGNETTE_SHARE, 1.3 + spread(0.15, 1, 1, 1), 2)
    return (views * ((edge - line.hypot(line[:, None])) / 0.15).clamp(0, 1)).clamp(0, 255)
