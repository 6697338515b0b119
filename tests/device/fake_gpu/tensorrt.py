"""TensorRT without a GPU. A plan is the ONNX graph itself, and onnxruntime is the kernel that a run enqueues."""

import os
import resource
from enum import Enum, IntEnum

import fake_cudart
import numpy as np
from fake_gpu_control import fault, hang_while, record

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if fault("crash-on-import"):
    os.abort()

__version__ = fault("version") or "10.3.0"

NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
MemoryPoolType = IntEnum("MemoryPoolType", {"WORKSPACE": 0})
BuilderFlag = IntEnum("BuilderFlag", {"TF32": 6})


class DataType(Enum):
    FLOAT = "tensor(float)"
    UINT8 = "tensor(uint8)"

    @property
    def itemsize(self):
        return 4 if self is DataType.FLOAT else 1


float32, uint8 = DataType


class ILogger:
    Severity = IntEnum("Severity", {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2})


class INetworkDefinition:
    pass


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network.graph = model
        return True


class IBuilderConfig:
    def set_memory_pool_limit(self, pool, pool_size):
        record("workspace", pool_size)

    def clear_flag(self, flag):
        pass


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags=0):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        record("build", os.getpid())
        hang_while("slow-build")
        return memoryview(_header() + network.graph)


def _header():
    return f"{__version__} {fault('plan-format')}\n".encode()


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        record("load", os.getpid())
        if serialized_engine.startswith(_header()) and not fault("refuse-plans"):
            return ICudaEngine(serialized_engine.removeprefix(_header()), self._logger)
        self._logger.log(ILogger.Severity.ERROR, "The engine plan file is not compatible")
        return None


class ICudaEngine:
    def __init__(self, graph, logger):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session, self._logger, self._half = (
            onnxruntime.InferenceSession(graph, options),
            logger,
            b".fp16" in graph,
        )
        self._tensors = {tensor.name: tensor for tensor in self._session.get_inputs() + self._session.get_outputs()}

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_dtype(self, name):
        return DataType(self._tensors[name].type)

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._memory, self._warm = engine, {}, False

    def set_tensor_address(self, name, memory):
        self._memory[name] = fake_cudart.on_device[memory]
        return True

    def execute_async_v3(self, stream_handle):
        record("enqueue")
        stream = fake_cudart.streams[stream_handle]
        if fault("execute-false") or (stream.capture is not None and not self._warm):
            self._engine._logger.log(ILogger.Severity.ERROR, "enqueueV3: Error Code 1")
            return False
        self._warm = True
        stream.add(self._kernel)
        return True

    def _kernel(self):
        if fault("silent-kernel"):
            return
        engine = self._engine
        pixels = np.frombuffer(self._memory["frame"], np.uint8).reshape(engine.get_tensor_shape("frame"))
        gain = float(fault("gain") or (engine._half and fault("fp16-gain")) or 1)
        np.frombuffer(self._memory["features"], np.float32)[:] = engine._session.run(None, {"frame": pixels})[0] * gain
