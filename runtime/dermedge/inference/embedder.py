"""Frames to features, on an engine that has reproduced the bundle's self-test vectors."""

import logging
import timeit
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from dermedge.arrays import Array
from dermedge.bundle import Member
from dermedge.errors import BundleError, ImageError, InferenceError
from dermedge.inference.field import crop_to_field
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.inference.resizing import resize

log = logging.getLogger(__name__)

SELF_TEST_TOLERANCE = 0.01  # relative length of the error
INT8_TOLERANCE = 0.05
WORTH_INT8 = 0.85  # of FP32's time; the margin keeps a board on which they are level from changing its mind


class Engine(Protocol):
    name: str

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Features from the first `len(inputs)` members, each given its own size x size x 3 uint8 input."""


class Embedder:
    """Serves on its first engine, or on a faster one until that fails. No frame is lost to the change."""

    def __init__(self, members: Sequence[Member], engine: Engine) -> None:
        self_test(members, engine)
        self.members, self.engine, self._standby = members, engine, engine
        self.failure: str | None = None  # why the faster engine no longer serves
        self._int8: Engine | None = None

    @classmethod
    def load(cls, members: Sequence[Member], threads: int = 1, int8: bool = False) -> "Embedder":
        """On onnxruntime. With `int8`, the members' INT8 graphs serve if they are right and faster on this machine."""
        embedder = cls(members, exact := OnnxEngine([member.graph + member.maps for member in members], threads))
        if int8 and any(member.int8 for member in members):
            try:
                engine = OnnxEngine([member.int8 or member.graph for member in members], threads, "onnxruntime int8")
                self_test(members, engine, INT8_TOLERANCE)
            except BundleError as error:
                log.warning("FP32 serves in place of INT8: %s", error)
            else:
                if _is_faster(members, engine, exact):
                    embedder.engine = embedder._int8 = engine
                    embedder.rest()
        return embedder

    def accelerate(self, engine: Engine) -> None:
        self_test(self.members, engine)
        self.failure, self.engine = None, engine

    def fall_back(self) -> None:
        self.engine = self._standby

    @property
    def is_rough(self) -> bool:
        """Whether `features` are INT8's. They are fit for a verdict, but a head would learn their bias as a class."""
        return self.engine is self._int8

    def rest(self) -> None:
        """Free the FP32 graphs until they are needed, if INT8 serves."""
        if self.is_rough and isinstance(self._standby, OnnxEngine):
            self._standby.unload()

    def embed(self, frame: Array) -> Array:
        """Every member's features, side by side, to learn from: never INT8's."""
        return self.exact(self.prepare(frame))

    def exact(self, inputs: Sequence[Array]) -> Array:
        return np.concatenate(_features(self.members, self._standby, inputs) if self.is_rough else self._run(inputs))

    def prepare(self, frame: Array) -> list[Array]:
        """Every member's input."""
        return prepare(frame, [member.size for member in self.members])

    def maps(self, frame: Array) -> list[Array]:
        """The last member's activations before pooling, if its bundle names them."""
        last, engine = self.members[-1], self._standby
        return engine.maps(-1, *prepare(frame, [last.size])) if last.maps and isinstance(engine, OnnxEngine) else []

    def features(self, inputs: Sequence[Array]) -> Array:
        return np.concatenate(self._run(inputs))

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        if (engine := self.engine) is not self._standby:
            try:
                return _features(self.members, engine, inputs)
            except InferenceError as error:
                if self.engine is engine:
                    self.fall_back()
                    self.failure = str(error)
        return _features(self.members, self._standby, inputs)


def prepare(frame: Array, sizes: Sequence[int]) -> list[Array]:
    if not isinstance(frame, np.ndarray):
        raise ImageError(f"a frame must be an HxWx3 uint8 array, not {type(frame).__name__}")
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise ImageError(f"a frame must be an HxWx3 uint8 array, not {frame.dtype} of shape {frame.shape}")
    field = crop_to_field(frame)
    return [resize(field, size) for size in sizes]


def self_test(members: Sequence[Member], engine: Engine, tolerance: float = SELF_TEST_TOLERANCE) -> None:
    try:
        outputs = _features(members, engine, [member.test_input for member in members])
    except InferenceError as error:
        raise BundleError(f"the self-test failed: {error}") from error
    for number, (member, output) in enumerate(zip(members, outputs, strict=True), 1):
        if np.linalg.norm(output - member.test_output) > tolerance * np.linalg.norm(member.test_output):
            raise BundleError(f"the self-test failed: member {number} gives other features on {engine.name}")


def _is_faster(members: Sequence[Member], engine: Engine, other: Engine) -> bool:
    inputs = [member.test_input for member in members]
    # In turns, and the best of each, so that a busy moment decides nothing.
    turns = [[timeit.timeit(partial(own.run, inputs), number=1) for own in (engine, other)] for _ in range(4)]
    first, second = np.min(turns, axis=0)
    return bool(first < WORTH_INT8 * second)


def _features(members: Sequence[Member], engine: Engine, inputs: Sequence[Array]) -> list[Array]:
    outputs = engine.run(inputs)
    for member, output in zip(members, outputs, strict=False):
        if output.shape != member.test_output.shape or not np.isfinite(output).all() or not output.any():
            raise InferenceError(f"{engine.name} gave empty, misshapen or non-finite features")
    return outputs
