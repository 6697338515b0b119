"""From a pretrained model and labelled images to a fine-tuned model for each member."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dermedge.arrays import Array
from dermedge.bundle.manifest import digest
from dermedge.inference.embedder import prepare
from dermedge_host import data, trunks
from dermedge_host.errors import DataError
from dermedge_host.finetuning import teachers
from dermedge_host.finetuning.augmentation import OVERSIZE
from dermedge_host.finetuning.checkpoints import Checkpoint
from dermedge_host.finetuning.descent import Course, descend
from dermedge_host.finetuning.network import Network, keep_freed_memory
from dermedge_host.finetuning.team import Team


@dataclass(frozen=True)
class Recipe:
    epochs: int
    checkpoints: Path
    team: Team
    seed: int = 0
    teachers: Sequence[str] = ()


def fine_tune(
    model: Any,
    shapes: Sequence[tuple[str, int]],
    samples: Sequence[data.Sample],
    labels: Array,
    turn: bool,
    recipe: Recipe,
) -> list[Any]:
    team, folder = recipe.team, recipe.checkpoints
    keep_freed_memory()
    folder.mkdir(exist_ok=True)
    content = digest(" ".join(sample.sha256 for sample in samples).encode())
    if len(set(team.gather((content, labels.tobytes())))) > 1:
        raise DataError("the processes do not all have the same images and labels")
    tables = [_taught(teacher, samples, content, recipe) for teacher in sorted(set(recipe.teachers))]
    targets = team.from_leader(lambda: teachers.targets(tables) if tables else np.zeros((len(labels), 0), np.float32))
    models = [copy.deepcopy(model) for _ in shapes]
    for own, (depth, size) in zip(models, shapes, strict=True):
        taps = model.trunk.depths[depth]
        settings = recipe.epochs, recipe.seed, sorted(set(recipe.teachers)), turn
        checkpoint = Checkpoint(
            team, folder, digest(trunks.export(model, taps, size)), content, labels.tolist(), settings
        )
        torch.manual_seed(recipe.seed)
        network = Network(own, taps, labels.max() + 1, targets.shape[1])
        with _pixels(samples, round(size * OVERSIZE), folder) as images:
            course = Course(images, labels, targets, size, turn, recipe.epochs, (recipe.seed, size))
            descend(network, course, team, checkpoint)
    return models


def _taught(teacher: str, samples: Sequence[data.Sample], content: str, recipe: Recipe) -> Array:
    team = recipe.team
    checkpoint = Checkpoint(team, recipe.checkpoints, teacher, content)
    if (table := checkpoint.load()) is None:
        own = samples[len(samples) * team.rank // team.size : len(samples) * (team.rank + 1) // team.size]
        with _pixels(own, teachers.SIZE, recipe.checkpoints) as images:
            checkpoint.save(table := torch.cat(team.gather(teachers.features(teacher, images, team.device))))
    return table.numpy()


@contextmanager
def _pixels(samples: Sequence[data.Sample], side: int, folder: Path) -> Iterator[Array]:
    """Decoded once, into a file with no name, so that memory does not limit the data."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for (square,) in data.each_frame(samples, lambda _, frame: prepare(frame, [side]), "Decoding"):
            file.write(square.tobytes())
        file.flush()
        yield np.memmap(file, np.uint8, "r", shape=(len(samples), side, side, 3))
