"""Plans on the GPU: pinned buffers, a stream for each member, and one CUDA graph launch a frame.

Nothing is freed here. The process ends with its engine, which also clears the CUDA errors that nothing else can.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from dermedge.errors import InferenceError
from dermedge.inference.tensorrt.libraries import TensorRt, cuda, cudart

UNWRITTEN = 0xFF  # four of these are a NaN, so an output that nothing wrote cannot pass for a result


class _Buffer:
    """A tensor's pinned memory and its memory on the GPU."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.host = cuda("cudaHostAlloc", size, cudart().cudaHostAllocDefault)
        self.device = cuda("cudaMalloc", size)
        ctypes.memset(self.host, 0, size)


class _Lane:
    """One member's engine, buffers and stream."""

    def __init__(self, trt: TensorRt, runtime: Any, plan: bytes) -> None:
        self._trt = trt
        self._engine = trt.require(runtime.deserialize_cuda_engine(plan), "load an engine")
        self._context = trt.require(self._engine.create_execution_context(), "create an execution context")
        self.frame, self.features = self._bind("frame", trt.api.uint8), self._bind("features", trt.api.float32)
        self.stream = cuda("cudaStreamCreateWithFlags", cudart().cudaStreamNonBlocking)
        self.event = cuda("cudaEventCreateWithFlags", cudart().cudaEventDisableTiming)

    def enqueue(self) -> None:
        frame, features, stream, kinds = self.frame, self.features, self.stream, cudart().cudaMemcpyKind
        cuda("cudaMemcpyAsync", frame.device, frame.host, frame.size, kinds.cudaMemcpyHostToDevice, stream)
        cuda("cudaMemsetAsync", features.device, UNWRITTEN, features.size, stream)
        self._trt.require(self._context.execute_async_v3(int(stream)), "run an engine")
        cuda("cudaMemcpyAsync", features.host, features.device, features.size, kinds.cudaMemcpyDeviceToHost, stream)

    def wait_for(self, other: "_Lane") -> None:
        cuda("cudaEventRecord", other.event, other.stream)
        cuda("cudaStreamWaitEvent", self.stream, other.event, 0)

    def _bind(self, name: str, dtype: Any) -> _Buffer:
        if self._engine.get_tensor_dtype(name) != dtype:
            raise InferenceError(f"the engine's {name} is not {dtype}")
        buffer = _Buffer(math.prod(self._engine.get_tensor_shape(name)) * dtype.itemsize)
        self._trt.require(self._context.set_tensor_address(name, buffer.device), f"bind {name}")
        return buffer


class Executor:
    """For one thread. After any exception its process must end."""

    def __init__(self, plans: Sequence[bytes], cuda_graph: bool) -> None:
        trt = TensorRt()
        self._runtime = trt.api.Runtime(trt.logger)  # must outlive its engines
        self._lanes = [_Lane(trt, self._runtime, plan) for plan in plans]
        self._stream = self._lanes[0].stream
        self._enqueue(len(plans))  # TensorRT's first run sets things up in ways that cannot be captured
        cuda("cudaStreamSynchronize", self._stream)
        self._graphs = {count: self._capture(count) for count in range(1, len(plans) + 1)} if cuda_graph else {}

    def run(self, inputs: Sequence[bytes]) -> list[bytes]:
        lanes = self._lanes[: len(inputs)]
        for lane, pixels in zip(lanes, inputs, strict=True):
            if len(pixels) != lane.frame.size:
                raise InferenceError(f"the engine takes {lane.frame.size} bytes a frame, not {len(pixels)}")
            ctypes.memmove(lane.frame.host, pixels, len(pixels))
            ctypes.memset(lane.features.host, UNWRITTEN, lane.features.size)
        if self._graphs:
            cuda("cudaGraphLaunch", self._graphs[len(lanes)], self._stream)
        else:
            self._enqueue(len(lanes))
        cuda("cudaStreamSynchronize", self._stream)
        return [ctypes.string_at(lane.features.host, lane.features.size) for lane in lanes]

    def _enqueue(self, count: int) -> None:
        """The others branch off before the first member's work and join after it, so that all run side by side."""
        first, *others = self._lanes[:count]
        for lane in others:
            lane.wait_for(first)
        for lane in (first, *others):
            lane.enqueue()
        for lane in others:
            first.wait_for(lane)

    def _capture(self, count: int) -> Any:
        cuda("cudaStreamBeginCapture", self._stream, cudart().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        self._enqueue(count)
        return cuda("cudaGraphInstantiate", cuda("cudaStreamEndCapture", self._stream), 0)
