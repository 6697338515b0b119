"""Members to a TensorRT engine that has passed their self-test, from cached plans or new ones."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from dermedge.arrays import Array
from dermedge.bundle import Member
from dermedge.errors import BundleError, InferenceError
from dermedge.inference.embedder import self_test
from dermedge.inference.tensorrt.cache import PlanCache, plan_name
from dermedge.inference.tensorrt.child import Child, Wanted, always

log = logging.getLogger(__name__)

START_SECONDS = 120
BUILD_SECONDS = 3600
RUN_SECONDS = 2


class TensorRtEngine:
    """Runs plans in a child process. Threads may share it. After one failure, every call fails."""

    def __init__(self, child: Child, precision: str) -> None:
        self._child, self.name = child, f"tensorrt-{precision}"

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._child.ask("run", [np.ascontiguousarray(pixels).data for pixels in inputs], seconds=RUN_SECONDS)
        return [np.frombuffer(output, np.float32) for output in outputs]


def is_installed() -> bool:
    return find_spec("tensorrt") is not None


def probe(wanted: Wanted = always) -> str:
    """TensorRT's version and the GPU, in words. Raises InferenceError with the reason if they cannot be used."""
    return _ask_once("describe", seconds=START_SECONDS, wanted=wanted)


def build_plan(graph: bytes, precision: str, wanted: Wanted = always) -> bytes:
    """In a process of its own, which gives the builder's memory back."""
    return _ask_once("build", graph, precision, seconds=BUILD_SECONDS, wanted=wanted)


@contextmanager
def open_engine(
    members: Sequence[Member], state: Path, wanted: Wanted = always, cuda_graph: bool = True
) -> Iterator[TensorRtEngine]:
    """In FP16, or in FP32 if that misses the self-test. Building can take minutes. Raises InferenceError."""
    platform, cache, names = probe(wanted), PlanCache(state), []
    for precision in ("fp16", "fp32"):
        graphs = [(plan_name(member.graph, precision, platform), member.graph) for member in members]
        names += [name for name, _ in graphs]
        cache.prune(names)
        with closing(_load(graphs, precision, cache, wanted, cuda_graph)) as child:
            engine = TensorRtEngine(child, precision)
            try:
                self_test(members, engine)
            except BundleError as error:
                log.warning("%s", miss := str(error))
                continue
            yield engine
            return
    raise InferenceError(miss)


def _load(
    graphs: Sequence[tuple[str, bytes]], precision: str, cache: PlanCache, wanted: Wanted, cuda_graph: bool
) -> Child:
    def build(name: str, graph: bytes) -> bytes:
        log.info("building a TensorRT engine in %s, which can take minutes", precision.upper())
        cache.put(name, plan := build_plan(graph, precision, wanted))
        return plan

    def start(plans: Sequence[bytes]) -> Child:
        child = Child()
        child.ask("load", plans, cuda_graph, seconds=START_SECONDS, wanted=wanted)
        return child

    cached = {name: plan for name, _ in graphs if (plan := cache.get(name))}
    plans = [cached.get(name) or build(name, graph) for name, graph in graphs]
    try:
        return start(plans)
    except InferenceError as error:
        if not cached or not wanted():
            raise
        log.warning("the cached engines are built again: %s", error)
    return start([build(name, graph) for name, graph in graphs])


def _ask_once(job: str, *arguments: Any, seconds: float, wanted: Wanted) -> Any:
    with closing(Child()) as child:
        return child.ask(job, *arguments, seconds=seconds, wanted=wanted)
