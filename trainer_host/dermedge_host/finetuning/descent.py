"""One member's epochs. Each draws its randomness from the seed and its own number, so a resumed run ends the same."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dermedge.arrays import Array
from dermedge_host.errors import WeightsError
from dermedge_host.finetuning.augmentation import augment
from dermedge_host.finetuning.checkpoints import Checkpoint
from dermedge_host.finetuning.network import Network
from dermedge_host.finetuning.team import Team

log = logging.getLogger(__name__)

BATCH, MIN_BATCH = 32, 8  # of all processes together, and of each
TRUNK_RATE, TOP_RATE, WEIGHT_DECAY = 1.5e-3, 5e-4, 0.05
UNNORMED_RATE = 1e-4  # for a trunk without batch norm
WARM_UP = 0.1  # of all steps
SMOOTHING = 0.05
MIXUP = 0.4  # both parameters of the beta distribution by which pairs of images are blended
TEACHING = 4.0  # the weight of the teachers' loss


@dataclass(frozen=True)
class Course:
    images: Array  # count x side x side x 3 uint8
    labels: Array
    targets: Array  # count x 0 without teachers
    size: int
    turn: bool
    epochs: int
    seed: Sequence[int]


def descend(network: Network, course: Course, team: Team, checkpoint: Checkpoint) -> None:
    network.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser, rates = _optimiser(network)
    done = 0
    if saved := checkpoint.load():
        network.load_state_dict(saved["network"])
        optimiser.load_state_dict(saved["optimiser"])
        log.info("%d px: resuming after epoch %d of %d", course.size, done := saved["epochs"], course.epochs)
    # As in fitting heads, half of the imbalance is undone by sampling, and half by offsetting logits.
    chances = np.bincount(course.labels)[course.labels] ** -0.5
    chances /= chances.sum()
    prior = torch.tensor(np.bincount(course.labels, chances), dtype=torch.float32, device=team.device)
    batch = max(BATCH // team.size, MIN_BATCH)
    steps, shared = math.ceil(len(chances) / batch / team.size), team.in_step(network.train())
    for epoch in range(done, course.epochs):
        rng = np.random.default_rng([*course.seed, epoch, team.rank])
        torch.manual_seed(rng.integers(2**62))
        total = 0.0
        for step, rows in enumerate(rng.choice(len(chances), (steps, batch), p=chances)):
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * _schedule((epoch + (step + 0.5) / steps) / course.epochs)
            images, labels, targets = (
                torch.from_numpy(own[rows]).to(team.device) for own in (course.images, course.labels, course.targets)
            )
            truth = (1 - SMOOTHING) * functional.one_hot(labels, len(prior)) + SMOOTHING * prior
            views, blend = augment(images, course.size, course.turn), float(rng.beta(MIXUP, MIXUP))
            views, truth, targets = (own.lerp(own.roll(1, 0), blend) for own in (views, truth, targets))
            loss = _loss(shared(views), truth, targets, prior)
            optimiser.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            total += loss.item() / steps
        if not math.isfinite(total):
            raise WeightsError(f"fine-tuning diverged in epoch {epoch + 1}; try another --seed")
        checkpoint.save({"network": network.state_dict(), "optimiser": optimiser.state_dict(), "epochs": epoch + 1})
        if team.leads:
            log.info("%d px: epoch %d of %d, loss %.3f", course.size, epoch + 1, course.epochs, total)
    network.cpu().eval()


def _optimiser(network: Network) -> tuple[torch.optim.Optimizer, list[float]]:
    trunk = [own for own in network.trunk.parameters() if own.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [own for own in trunk if own.ndim > 1]},
        {"params": [own for own in trunk if own.ndim == 1], "weight_decay": 0},
        {"params": list(network.top.parameters())},
    ]
    rate = TRUNK_RATE if isinstance(network.steps[0].after, torch.nn.BatchNorm2d) else UNNORMED_RATE
    return torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True), [rate, rate, TOP_RATE]


def _schedule(progress: float) -> float:
    return min(progress / WARM_UP, (1 + math.cos(math.pi * max(progress - WARM_UP, 0) / (1 - WARM_UP))) / 2)


def _loss(outputs: Tensor, truth: Tensor, targets: Tensor, prior: Tensor) -> Tensor:
    logits, guesses = outputs.split([len(prior), targets.shape[1]], 1)  # type: ignore[no-untyped-call]
    loss = functional.cross_entropy(logits + prior.log(), truth)
    return loss + TEACHING * functional.mse_loss(guesses, targets) if targets.numel() else loss
