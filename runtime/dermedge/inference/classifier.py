"""The public Python API: frames to verdicts."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar, get_args

import msgspec
import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.errors import ConfigError, ImageError, InferenceError
from dermedge.inference import heat
from dermedge.inference.embedder import Embedder
from dermedge.inference.field import find_field
from dermedge.inference.images import read_image
from dermedge.inference.quality import flaw
from dermedge.learning.head import Voter
from dermedge.learning.screening import UNFAMILIAR, WRONG_MODALITY, Screen

Item = TypeVar("Item")
Result = TypeVar("Result")
Voting = Literal["soft", "majority"]

CLOSE_CALL = 0.8  # INT8 moves a ratio of probabilities by about 7%; within 20%, the ensemble decides in FP32


class Verdict(msgspec.Struct, frozen=True):
    """`status` is "ok", or why there is no answer; with no answer, only `modality` may have a value."""

    status: str
    label: str | None = None
    probabilities: dict[str, float] | None = None
    refer: bool | None = None
    agreement: float | None = None  # the share of members that chose the label
    modality: str | None = None  # if the bundle has a modality head
    caution: str | None = None  # why `refer` errs toward referring, if it does


class Classifier:
    """Classifies frames with one bundle. Threads may share it."""

    def __init__(self, embedder: Embedder, bundle: Bundle, fast: bool = False, voting: Voting = "soft") -> None:
        self.embedder, self.voting = embedder, voting
        self._quality = bundle.quality
        self.voter = Voter(bundle.space, bundle.head, fast)
        self.screen = Screen(bundle.space, bundle.head, bundle.scope, fast)
        few = ", ".join(
            name for name, unproven in zip(self.classes, bundle.head.unproven_referred, strict=True) if unproven
        )
        self._caution = f"too few lesions of {few} have been checked yet, so it errs toward referring" if few else None

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str] | Bundle,
        threads: int = 1,
        fast: bool = False,
        voting: Voting = "soft",
        int8: bool = True,
    ) -> "Classifier":
        """Verify and self-test a bundle. `fast` runs the first member alone instead of the ensemble.

        Unless `int8` is false, the bundle's INT8 graphs serve if they are faster on this machine.
        """
        if threads < 1:
            raise ConfigError(f"threads must be at least 1, not {threads}")
        if voting not in get_args(Voting):
            raise ConfigError(f"voting must be 'soft' or 'majority', not {voting!r}")
        if not isinstance(bundle, Bundle):
            bundle = Bundle.read(Path(bundle))
        members = bundle.members[:1] if fast else bundle.members
        return cls(Embedder.load(members, threads, int8), bundle, fast, voting)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.voter.head.classes

    def classify(self, rgb: Array) -> Verdict:
        """Classify an HxWx3 uint8 array. Raises ImageError for anything else, InferenceError if the engine fails."""
        return self.examine(rgb)[0]

    def examine(self, rgb: Array) -> tuple[Verdict, Array | None]:
        """The verdict, and the features that it rests on; a frame of poor quality has none."""
        inputs = self.embedder.prepare(rgb)
        reason = flaw(inputs[0], self._quality)
        if reason in ("dark", "empty") or (reason and not self.screen.scope.modality):
            return Verdict(reason), None
        features = self.embedder.features(inputs)
        modality, admitted = self.screen.modality(features)
        if reason:  # paper is white and studio skin is smooth, so these keep their modality
            return Verdict(reason, modality=modality), None
        if not admitted:
            return Verdict(WRONG_MODALITY, modality=modality), features
        if self.screen.strangeness(features) > self.screen.scope.reach:
            return Verdict(UNFAMILIAR, modality=modality), features
        probabilities, winner, agreement = self.voter.vote(features, self.voting == "majority")
        if self.embedder.is_rough and len(inputs) > 1 and self.voter.is_close_call(probabilities, CLOSE_CALL):
            probabilities, winner, agreement = self.voter.vote(self.embedder.exact(inputs), self.voting == "majority")
        if not np.isfinite(probabilities).all():
            raise InferenceError("the head gave non-finite probabilities")
        by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        refer = self.voter.refer(probabilities, winner)
        return Verdict("ok", self.classes[winner], by_class, refer, agreement, modality, self._caution), features

    def heat_map(self, rgb: Array, label: str) -> Array | None:
        """Where the last member finds evidence for a class: a square of values in 0..1, to stretch over the frame.

        None with `fast`, for a bundle without maps, and for a class that the head lacks.
        """
        (position,) = names.positions([self.voter.head.resolve(label)], self.classes)
        if (
            position < 0
            or len(self.voter.members) < len(self.embedder.members)
            or not (maps := self.embedder.maps(rgb))
        ):
            return None
        _, centre, matrix, _ = self.voter.members[-1]
        terms = heat.evidence(maps, centre, matrix[:, position] - matrix.mean(axis=1))
        return heat.draw(terms, find_field(rgb), rgb.shape)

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
