"""Frames to features, on an engine that has reproduced the bundle's self-test vectors."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dermedge.arrays import Array
from dermedge.bundle import Member
from dermedge.errors import BundleError, ImageError, InferenceError
from dermedge.inference.resizing import resize

SELF_TEST_TOLERANCE = 0.01  # relative length of the error


class Engine(Protocol):
    name: str

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Features from the first `len(inputs)` members, each given its own size x size x 3 uint8 input."""


class Embedder:
    def __init__(self, members: Sequence[Member], engine: Engine) -> None:
        self.members, self.engine = members, engine
        try:
            outputs = self._run([member.test_input for member in members])
        except InferenceError as error:
            raise BundleError(f"the self-test failed: {error}") from error
        for number, (member, output) in enumerate(zip(members, outputs, strict=True), 1):
            if np.linalg.norm(output - member.test_output) > SELF_TEST_TOLERANCE * np.linalg.norm(member.test_output):
                raise BundleError(f"the self-test failed: member {number} gives other features on {engine.name}")

    def embed(self, frame: Array) -> Array:
        """Every member's features, side by side."""
        if not isinstance(frame, np.ndarray):
            raise ImageError(f"a frame must be an HxWx3 uint8 array, not {type(frame).__name__}")
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise ImageError(f"a frame must be an HxWx3 uint8 array, not {frame.dtype} of shape {frame.shape}")
        return np.concatenate(self._run([resize(frame, member.size) for member in self.members]))

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self.engine.run(inputs)
        for member, output in zip(self.members, outputs, strict=False):
            if output.shape != member.test_output.shape or not np.isfinite(output).all() or not output.any():
                raise InferenceError(f"{self.engine.name} gave empty, misshapen or non-finite features")
        return outputs
