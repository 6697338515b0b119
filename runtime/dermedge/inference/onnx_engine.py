"""The onnxruntime back end."""

from collections.abc import Sequence
from functools import cache, partial

import onnxruntime

from dermedge.arrays import Array
from dermedge.errors import InferenceError

onnxruntime.disable_telemetry_events()


class OnnxEngine:
    """Runs members' graphs on the CPU, loading each at its first run. Any number of threads may call it at once."""

    def __init__(self, graphs: Sequence[bytes], threads: int = 1, name: str = "onnxruntime") -> None:
        self.name = name
        self._sessions = [cache(partial(_load, graph, threads)) for graph in graphs]

    def unload(self) -> None:
        """Free every graph's memory until it is next run."""
        for session in self._sessions:
            session.cache_clear()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        pairs = zip(self._sessions, inputs, strict=False)
        return [_run(session(), ["features"], pixels)[0] for session, pixels in pairs]

    def maps(self, member: int, pixels: Array) -> list[Array]:
        """That member's outputs other than its features."""
        session = self._sessions[member]()
        return _run(session, [output.name for output in session.get_outputs()[1:]], pixels)


def _load(graph: bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures come as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Each graph would keep up to 10 MB between runs, for 1% of its time.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:  # onnxruntime's exceptions share no narrower base
        raise InferenceError(f"onnxruntime cannot load a graph: {error}") from error


def _run(session: onnxruntime.InferenceSession, outputs: Sequence[str], pixels: Array) -> list[Array]:
    try:
        return [output[0] for output in session.run(outputs, {"frame": pixels[None]})]
    except Exception as error:
        raise InferenceError(f"onnxruntime failed: {error}") from error
