"""Avalanche on the same features and images: do EWC and A-GEM agree, and how long does a fine-tune take?"""

import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from dermedge import Classifier
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.inference.images import read_image
from dermedge.learning import descent
from dermedge.learning.examples import Examples, balanced_accuracy, balanced_shares
from dermedge.learning.fitting import whiten
from dermedge.learning.lesson import Lesson, remember
from dermedge.learning.tuning import improve, strategy
from dermedge_host import data, graphs, trunks
from dermedge_host.training import train
from learning.shared import Part, Results, embed, load

TITLE, EPOCHS = "Fine-tune of 700 new and 500 replayed cases, one core", 10


def teach(model, plugins: list, rate: float, epochs: int, tasks: Sequence[tuple], shuffle: bool = True) -> float:
    """Train through Avalanche on each (inputs, labels) in turn. Returns the seconds that the last took."""
    import torch
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import _make_taskaware_classification_dataset as dataset
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin

    sets = [dataset(torch.utils.data.StackDataset(x, y.tolist()), targets=y.tolist(), task_labels=0) for x, y in tasks]
    learner = Naive(
        model=model,
        optimizer=torch.optim.SGD([weights for weights in model.parameters() if weights.requires_grad], rate),
        criterion=torch.nn.CrossEntropyLoss(),
        train_mb_size=descent.BATCH,
        plugins=plugins,
        evaluator=EvaluationPlugin(loggers=[]),
    )
    stream = benchmark_from_datasets(train=sets).train_stream
    for number, experience in enumerate(stream, 1):
        learner.train_epochs = epochs if number == len(sets) else 0  # the head has learned the first task already
        start = time.perf_counter()
        learner.train(experience, shuffle=shuffle)
    return time.perf_counter() - start


def linear(weights: Array):
    import torch

    layer = torch.nn.Linear(*weights.shape[::-1], bias=False)
    layer.weight.data = torch.tensor(weights, dtype=torch.float32)
    return layer


def agreement(bundle: Bundle, old: Examples, new: Examples) -> dict[str, dict[str, float]]:
    """With the same batches, how far our change in the weights lies from Avalanche's, and from plain descent."""
    import torch
    from avalanche.training.plugins import AGEMPlugin, EWCPlugin

    whitening = bundle.space[0]
    width, rows = len(whitening.centre), {}
    first, second = (
        descent.Task(whitening.apply(features[:count, :width]), labels[:count], [slice(None)])
        for (features, labels), count in ((old.of(bundle.head.classes), 128), (new.of(bundle.head.classes), 256))
    )
    # The second task has its classes shifted, so that it conflicts with the first and both rules have work to do.
    second = descent.Task(second.rows, (second.labels + 1) % len(bundle.head.classes), second.members)
    start, batches = bundle.head.weights[:, : width + 1], np.arange(256).reshape(-1, descent.BATCH)
    rules = {
        "EWC": (descent.elastic(start, first.importance(start, batches[:4])), EWCPlugin(descent.EWC_LAMBDA)),
        "A-GEM": (descent.projected(first, lambda: np.arange(128)), AGEMPlugin(128, 128)),
    }
    for name, (rule, plugin) in rules.items():
        layer, tasks = linear(start), [(torch.tensor(task.rows), task.labels) for task in (first, second)]
        teach(layer, [plugin], descent.RATE, 3, tasks, shuffle=False)
        theirs = layer.weight.detach().numpy()
        rows[name] = {
            column: np.linalg.norm(descent.descend(second, start, [*batches] * 3, own) - theirs)
            / np.linalg.norm(theirs - start)
            for column, own in {"ours against Avalanche": rule, "naive against Avalanche": None}.items()
        }
    return rows


def frozen_network(bundle: Bundle):
    """The bundle's members in torch, cut at the same depths, with the same pooling and whitening."""
    import torch

    model = trunks.load_pretrained().requires_grad_(False).to(memory_format=torch.channels_last)
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) * 255 for key in ("mean", "std"))

    class Frozen(torch.nn.Module):
        @torch.no_grad()
        def forward(self, packed: torch.Tensor) -> torch.Tensor:
            pooled = []
            for member, pixels in zip(
                bundle.members, packed.split([3 * m.size**2 for m in bundle.members], 1), strict=True
            ):
                flows = [((pixels.reshape(-1, member.size, member.size, 3) - mean) / deviation).permute(0, 3, 1, 2)]
                taps, own = model.trunk.depths[member.depth], {}
                for conv, norm, tap, skip, _ in trunks.steps(model, taps):
                    flow = norm(conv(flows[-1]))
                    flows = [*flows[-2:], flow + flows[-3] if skip else flow]
                    if tap in taps:
                        window = torch.from_numpy(graphs.window(flow.shape[-1]))
                        own[tap] = (
                            flow.permute(0, 2, 3, 1).flatten(1, 2).transpose(1, 2) @ window.outer(window).flatten()
                        ).sqrt()
                pooled += [own[tap] for tap in taps]
            return torch.from_numpy(whiten(bundle.space, torch.cat(pooled, 1).numpy()))

    return Frozen()


def run(folder: Path, seed: int) -> Results:
    import torch
    from avalanche.training.plugins import ReplayPlugin
    from avalanche.training.storage_policy import ClassBalancedBuffer

    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    base, new = load(folder / "ham10000/base.csv", seed), load(folder / "ham10000/fleet.csv", seed)[:700]
    bundle, old = train(base)[0], [base[position] for position in remember([*enumerate(s.label for s in base)], 500)]
    space, head, embedder = bundle.space, bundle.head, Classifier.load(bundle).embedder
    test = embed(bundle, data.load(folder / "ham10000/test.csv"))
    test_features, test_labels = test.of(head.classes)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        start = time.perf_counter()
        memory, fresh = (
            Examples(np.array([embedder.embed(read_image(s.image)) for s in own]), [s.label for s in own])
            for own in (old, new)
        )
        extracted = time.perf_counter()
        tuned = improve(strategy("default"), Lesson(space, head, fresh, memory), head, Examples(test.features[:0], []))
        end, accuracy = time.perf_counter(), balanced_accuracy(space, tuned or head, test)
        rows = {
            "dermedge, from images": {"seconds": end - start, "balanced accuracy": accuracy},
            "dermedge, cached features": {"seconds": end - extracted, "balanced accuracy": accuracy},
        }
        labels = [own.of(head.classes)[1] for own in (memory, fresh)]
        # Its images are decoded and resized beforehand, off the clock.
        pixels = [
            np.array([np.concatenate(embedder.prepare(read_image(s.image)), axis=None) for s in own])
            for own in (old, new)
        ]
        cached = [whiten(space, own.features) for own in (memory, fresh)]
        for name, trunk, inputs in (
            ("from images", frozen_network(bundle), pixels),
            ("cached features", torch.nn.Identity(), cached),
        ):
            if seed and name == "from images":
                continue  # it takes minutes, and computes the same as the next
            layer = linear(head.weights * head.ensemble.sharpness / len(space))
            tasks = list(zip(map(torch.from_numpy, inputs), labels, strict=True))
            replay = ReplayPlugin(500, storage_policy=ClassBalancedBuffer(500))
            seconds = teach(torch.nn.Sequential(trunk, layer), [replay], descent.RATE, EPOCHS, tasks)
            right = (whiten(space, test_features) @ layer.weight.detach().numpy().T).argmax(axis=1) == test_labels
            rows[f"Avalanche, {name}"] = {"seconds": seconds, "balanced accuracy": balanced_shares(test_labels) @ right}
    return {TITLE: rows, "Relative difference in weight change": agreement(bundle, memory, fresh)}


def targets(means: dict) -> list:
    ratio = means[TITLE, "Avalanche, from images", "seconds"] / means[TITLE, "dermedge, from images", "seconds"]
    lead = (
        means[TITLE, "dermedge, cached features", "balanced accuracy"]
        - means[TITLE, "Avalanche, cached features", "balanced accuracy"]
    )
    differences = [value for key, value in means.items() if key[2] == "ours against Avalanche"]
    return [
        ("fine-tune: seconds", means[TITLE, "dermedge, cached features", "seconds"], "<=", 1),
        ("fine-tune: times faster than Avalanche, from images", ratio, ">=", 20),
        ("fine-tune: balanced accuracy above Avalanche", lead, ">=", 0),
        ("EWC and A-GEM: difference from Avalanche", max(differences), "<=", 0.001),
    ]


PART = Part(
    run, targets, f"Avalanche runs {EPOCHS} epochs, the fewest in the first paper; from images, on the first seed only."
)
