"""The public Python API: frames to verdicts."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.errors import ConfigError, ImageError, InferenceError
from dermedge.inference.embedder import Embedder
from dermedge.inference.images import read_image
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.inference.quality import flaw
from dermedge.learning.head import Voter

Item = TypeVar("Item")
Result = TypeVar("Result")


class Verdict(msgspec.Struct, frozen=True):
    """`status` is "ok", or why there is no answer; with no answer, the other fields are None."""

    status: str
    label: str | None = None
    probabilities: dict[str, float] | None = None
    refer: bool | None = None


class Classifier:
    """Classifies frames with one bundle. Threads may share it."""

    def __init__(self, embedder: Embedder, voter: Voter) -> None:
        self.embedder, self.voter = embedder, voter

    @classmethod
    def load(cls, bundle: str | os.PathLike[str] | Bundle, threads: int = 1, fast: bool = False) -> "Classifier":
        """Verify and self-test a bundle. `fast` runs the first member alone instead of the ensemble."""
        if threads < 1:
            raise ConfigError(f"threads must be at least 1, not {threads}")
        if not isinstance(bundle, Bundle):
            bundle = Bundle.read(Path(bundle))
        members = bundle.members[:1] if fast else bundle.members
        engine = OnnxEngine([member.graph for member in members], threads)
        return cls(Embedder(members, engine), Voter(bundle.space, bundle.head, fast))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.voter.head.classes

    def classify(self, rgb: Array) -> Verdict:
        """Classify an HxWx3 uint8 array. Raises ImageError for anything else, InferenceError if the engine fails."""
        return self.examine(rgb)[0]

    def examine(self, rgb: Array) -> tuple[Verdict, Array | None]:
        """The verdict, and the features that it rests on; a frame that is turned away has none."""
        inputs = self.embedder.prepare(rgb)
        if reason := flaw(inputs[0], enlarged=min(rgb.shape[:2]) < len(inputs[0])):
            return Verdict(reason), None
        features = self.embedder.features(inputs)
        probabilities = self.voter.probabilities(features)
        if not np.isfinite(probabilities).all():
            raise InferenceError("the head gave non-finite probabilities")
        by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        label = self.classes[probabilities.argmax()]
        return Verdict("ok", label, by_class, bool(self.voter.refer(probabilities))), features

    def classify_files(self, paths: Iterable[Path]) -> Iterator[tuple[Verdict, str | None]]:
        """A verdict for each file, in order, on all cores; beside it the error, if the file or the engine failed."""

        def classify(path: Path) -> tuple[Verdict, str | None]:
            try:
                return self.classify(read_image(path)), None
            except ImageError as error:
                return Verdict("unreadable"), str(error)
            except InferenceError as error:
                return Verdict("error"), f"{path}: {error}"

        return in_parallel(classify, paths)


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `Executor.map`, but only a few items ahead, so that memory stays flat and Ctrl-C is prompt."""
    workers = min(8, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 4 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)
