"""Moves the serving model onto TensorRT where there is a GPU. onnxruntime serves meanwhile, and after any failure."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dermedge.bundle import Member
from dermedge.device import Device
from dermedge.errors import DermedgeError, InferenceError
from dermedge.inference.embedder import Embedder, Engine, self_test
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.inference.tensorrt.child import Wanted
from dermedge.inference.tensorrt.engine import is_installed, open_engine
from dermedge.problems import Problems

log = logging.getLogger(__name__)

PART = "back_end"
FALL_BACK = "onnxruntime serves in place of TensorRT: "
POLL_SECONDS = 0.5
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 30.0, 3600.0


class Accelerator:
    def __init__(self, device: Device, problems: Problems) -> None:
        self._device, self._problems = device, problems

    def run(self, stop: threading.Event) -> None:
        """Returns at once if TensorRT is not installed or not allowed."""
        if self._device.config.back_end != "auto" or not is_installed():
            return
        while not stop.is_set():
            if embedder := self._embedder():
                self._follow(embedder, stop)
            else:
                stop.wait(POLL_SECONDS)

    def _embedder(self) -> Embedder | None:
        model = self._device.model
        return model.classifier.embedder if model else None

    def _follow(self, embedder: Embedder, stop: threading.Event) -> None:
        """Until a release brings other graphs."""

        def wanted() -> bool:
            return not stop.is_set() and self._embedder() is embedder

        delay = FIRST_RETRY_SECONDS
        while wanted():
            try:
                self._serve(embedder, wanted, stop)
            except Exception as error:
                if wanted():
                    expected = isinstance(error, DermedgeError | OSError)
                    self._problems.report(PART, f"{FALL_BACK}{error}", traceback=not expected)
            retry, delay = time.monotonic() + delay, min(2 * delay, LAST_RETRY_SECONDS)
            while wanted() and time.monotonic() < retry:
                stop.wait(POLL_SECONDS)

    def _serve(self, embedder: Embedder, wanted: Wanted, stop: threading.Event) -> None:
        with open_engine(embedder.members, self._device.config.state, wanted) as engine:
            embedder.accelerate(engine)
            self._problems.clear(PART)
            log.info("serving on %s", engine.name)
            while wanted() and not embedder.failure:
                stop.wait(POLL_SECONDS)
            embedder.fall_back()
        if embedder.failure:
            raise InferenceError(embedder.failure)


@contextmanager
def best_engine(members: Sequence[Member], state: Path, threads: int = 1) -> Iterator[Engine]:
    """The self-tested engine that a daemon would end up on, with plans cached in `state`. A fall-back is logged."""
    with ExitStack() as stack:
        engine: Engine | None = None
        if is_installed():
            try:
                engine = stack.enter_context(open_engine(members, state))
            except InferenceError as error:
                log.warning("%s%s", FALL_BACK, error)
        if not engine:
            self_test(members, engine := OnnxEngine([member.graph for member in members], threads))
        yield engine
