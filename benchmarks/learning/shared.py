"""What the parts have in common."""

import os
import time
import tracemalloc
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dermedge import Classifier
from dermedge.bundle import Bundle
from dermedge.config import Config
from dermedge.daemon import Daemon
from dermedge.device import Who
from dermedge.learning.examples import Examples
from dermedge.learning.screening import Scope
from dermedge.store.cases import open_database
from dermedge_host import data
from dermedge_host.training import train

SCRATCH = "DERMEDGE_BENCHMARK_SCRATCH"

Results = dict[str, dict[str, dict[str, float]]]  # table, row, column
Target = tuple[str, float, str, float]


@dataclass(frozen=True)
class Part:
    run: Callable[[Path, int], Results]
    targets: Callable[[dict[tuple[str, str, str], float]], list[Target]]
    papers: str


def load(path: Path, seed: int) -> list[data.Sample]:
    """In a seeded order, and with the seed in every lesion's name, so that other lesions are held back."""
    samples = data.load(path)
    own = [
        replace(s, columns={"site": s.columns.get("site", ""), "lesion_id": f"{seed} {family}"})
        for s, family in zip(samples, data.kin(samples), strict=True)
    ]
    return [own[position] for position in np.random.default_rng(seed).permutation(len(own))]


def having(samples: Sequence[data.Sample], classes: Sequence[str], wanted: bool = True) -> list[data.Sample]:
    return [sample for sample in samples if (sample.label in classes) == wanted]


def trained_on_all(folder: Path, seed: int) -> Bundle:
    """On all of HAM10000's training split, with a modality head. Parts share it through the run's scratch folder."""
    if not (path := Path(os.environ[SCRATCH], f"{seed}.bundle")).exists():
        modalities = data.load(folder / "modality/train.csv")
        train(load(folder / "ham10000/train.csv", seed), modalities=modalities)[0].write(path)
    return Bundle.read(path)


def without_modality(bundle: Bundle) -> Bundle:
    return replace(bundle, scope=Scope(bundle.scope.max_distance))


def embed(bundle: Bundle, samples: Sequence[data.Sample]) -> Examples:
    embedder = Classifier.load(bundle).embedder
    rows = data.each_frame(samples, lambda _, frame: embedder.embed(frame), "Features")
    return Examples(np.array(list(rows)), [sample.label for sample in samples])


def on_a_device(bundle: Bundle, samples: Sequence[data.Sample], **settings: object) -> Classifier:
    """What a device serves once these images have been captured and labelled on it."""
    with TemporaryDirectory() as folder, closing(open_database(Path(folder))) as db:
        bundle.write(model := Path(folder, "model"))
        daemon = Daemon(Config(model=model, state=Path(folder), **settings), db)
        with db.transaction():
            for sample in samples:
                case = daemon.device.capture(sample.image.read_bytes(), Who(lesion=sample.columns["lesion_id"]))
                daemon.device.label(case.number, sample.label, new_class=True)
        daemon.learner.learn()
        return daemon.device.model.classifier


def costed(work: Callable[[], object]) -> tuple[object, dict[str, float]]:
    """The result, its seconds, and from a second run the most memory that it allocates."""
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, {"seconds": seconds, "MB": peak / 2**20}
