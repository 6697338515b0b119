"""A member's ONNX graph to a plan, TensorRT's serialised engine."""

import os
from contextlib import suppress
from pathlib import Path

from dermedge.errors import InferenceError
from dermedge.inference.tensorrt.libraries import TensorRt

WORKSPACE_BYTES = 256 * 2**20  # the default is all of the memory, which a Jetson shares with the CPU


def build(graph: bytes, precision: str) -> bytes:
    _give_way()
    if precision == "fp16":
        from dermedge.inference.tensorrt.precision import to_fp16  # the serving process does without onnx

        graph = to_fp16(graph)
    trt = TensorRt()
    builder = trt.api.Builder(trt.logger)
    typed = 1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = trt.require(builder.create_network(typed), "create a network")
    parser = trt.api.OnnxParser(network, trt.logger)
    if not parser.parse(graph):
        causes = "; ".join(parser.get_error(number).desc() for number in range(parser.num_errors))
        raise InferenceError(f"TensorRT could not parse a graph: {causes}")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE, WORKSPACE_BYTES)
    config.clear_flag(trt.api.BuilderFlag.TF32)  # or what the graph keeps in FP32 is rounded like FP16
    return bytes(trt.require(builder.build_serialized_network(network, config), "build an engine"))


def _give_way() -> None:
    """Captures get the CPU first, and if memory runs out, the kernel kills this process and no other."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(OSError):
        os.nice(19)
