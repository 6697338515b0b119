"""The CUDA runtime without a GPU.

Memory is real. Work is deferred until a stream that depends on it is synchronised, and then runs in the reverse of
the order it came in wherever no dependency forbids that. So a missing wait gives wrong numbers, as it can on a GPU.
"""

import ctypes
import os
from enum import IntEnum
from types import SimpleNamespace

from fake_gpu_control import fault, hang_while, record

cudaHostAllocDefault, cudaStreamNonBlocking, cudaEventDisableTiming = 0, 1, 2


class cudaError_t(IntEnum):
    cudaSuccess = 0
    cudaErrorInvalidValue = 1
    cudaErrorMemoryAllocation = 2
    cudaErrorNoDevice = 100
    cudaErrorIllegalAddress = 700
    cudaErrorStreamCaptureUnsupported = 900
    cudaErrorStreamCaptureUnjoined = 904
    cudaErrorStreamCaptureIsolation = 905


class cudaMemcpyKind(IntEnum):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2


class cudaStreamCaptureMode(IntEnum):
    cudaStreamCaptureModeThreadLocal = 1


OK = cudaError_t.cudaSuccess
pinned, on_device, streams = {}, {}, {}


class Work:
    def __init__(self, action, after):
        self.action, self.after = action, after

    def ancestors(self):
        return {self}.union(*(work.ancestors() for work in self.after))

    def run(self, done):
        if self not in done:
            for work in reversed(self.after):
                work.run(done)
            done.add(self)
            self.action()


class Stream:
    def __init__(self):
        self.tail, self.capture = [], None
        streams[int(self)] = self

    def __int__(self):
        return id(self)

    def add(self, action):
        self.tail = [Work(action, self.tail)]
        if self.capture is not None:
            self.capture.append(self.tail[0])
        return (OK,)


def _allocate(space, size):
    if fault("no-memory"):
        return cudaError_t.cudaErrorMemoryAllocation, None
    block = ctypes.create_string_buffer(size)
    space[ctypes.addressof(block)] = block
    return OK, ctypes.addressof(block)


def _holds(space, address, count):
    return address in space and count <= len(space[address])


def cudaGetDeviceProperties(device):
    if fault("no-gpu"):
        return cudaError_t.cudaErrorNoDevice, None
    name = (fault("gpu") or "Orin").encode()
    return OK, SimpleNamespace(name=name, major=8, minor=7, multiProcessorCount=8, totalGlobalMem=8 * 2**30)


def cudaDriverGetVersion():
    return OK, 12060


def cudaMalloc(size):
    return _allocate(on_device, size)


def cudaHostAlloc(size, flags):
    return _allocate(pinned, size)


def cudaStreamCreateWithFlags(flags):
    return OK, Stream()


def cudaEventCreateWithFlags(flags):
    return OK, SimpleNamespace(tail=[], capture=None)


def cudaMemcpyAsync(dst, src, count, kind, stream):
    to, origin = (on_device, pinned) if kind is cudaMemcpyKind.cudaMemcpyHostToDevice else (pinned, on_device)
    if not (_holds(to, dst, count) and _holds(origin, src, count)):
        return (cudaError_t.cudaErrorInvalidValue,)
    return stream.add(lambda: ctypes.memmove(dst, src, count))


def cudaMemsetAsync(devPtr, value, count, stream):
    if not _holds(on_device, devPtr, count):
        return (cudaError_t.cudaErrorInvalidValue,)
    return stream.add(lambda: ctypes.memset(devPtr, value, count))


def cudaEventRecord(event, stream):
    event.tail, event.capture = stream.tail, stream.capture
    return (OK,)


def cudaStreamWaitEvent(stream, event, flags):
    if stream.capture is not None and event.capture is not stream.capture:
        return (cudaError_t.cudaErrorStreamCaptureIsolation,)
    stream.tail, stream.capture = stream.tail + event.tail, event.capture
    return (OK,)


def cudaStreamBeginCapture(stream, mode):
    stream.tail, stream.capture = [], []
    return (OK,)


def cudaStreamEndCapture(stream):
    graph, captured = Work(lambda: None, stream.tail), stream.capture
    for other in streams.values():
        if other.capture is captured:
            other.tail, other.capture = [], None
    if not graph.ancestors() >= set(captured):
        return cudaError_t.cudaErrorStreamCaptureUnjoined, None
    record("branches", sum(not work.after for work in captured))
    return OK, graph


def cudaGraphInstantiate(graph, flags):
    return OK, graph


def cudaGraphLaunch(graphExec, stream):
    record("launch")
    return (OK,) if fault("lost-launch") else stream.add(lambda: graphExec.run(set()))


def cudaStreamSynchronize(stream):
    if stream.capture is not None:
        return (cudaError_t.cudaErrorStreamCaptureUnsupported,)
    hang_while("hang")
    if fault("crash"):
        os.abort()
    if fault("illegal-address"):
        return (cudaError_t.cudaErrorIllegalAddress,)
    done = set()
    Work(lambda: None, stream.tail).run(done)
    for other in streams.values():
        other.tail = [work for work in other.tail if work not in done]
    return (OK,)
