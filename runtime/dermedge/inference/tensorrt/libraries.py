"""TensorRT and the CUDA runtime, with the failures that they only return or log turned into exceptions."""

from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from dermedge.errors import InferenceError

Result = TypeVar("Result")


class TensorRt:
    def __init__(self) -> None:
        self.api: Any = import_module("tensorrt")
        self._errors: list[str] = []
        base, errors = self.api.ILogger, self._errors

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def require(self, result: Result, action: str) -> Result:
        """`result`, unless it is TensorRT's None or False."""
        cause = f": {self._errors[0]}" if self._errors else ""
        self._errors.clear()
        if result is None or result is False:
            raise InferenceError(f"TensorRT could not {action}{cause}")
        return result


@cache
def cudart() -> Any:
    for name in ("cuda.bindings.runtime", "cuda.cudart"):  # cuda-python moved it in 12.6.1
        try:
            return import_module(name)
        except ModuleNotFoundError:
            continue
    raise InferenceError("cuda-python is missing; install the one with the same major version as this board's CUDA")


def cuda(function: str, *args: Any) -> Any:
    """What a function of the CUDA runtime gives beside its status."""
    status, *values = getattr(cudart(), function)(*args)
    if status != cudart().cudaError_t.cudaSuccess:
        raise InferenceError(f"{function} failed with {status.name}")
    return values[0] if values else None


def describe() -> str:
    """All that a plan is bound to."""
    version = TensorRt().api.__version__
    if int(version.partition(".")[0]) < 10:
        raise InferenceError(f"TensorRT {version} is too old; version 10 comes with JetPack 6.1")
    gpu = cuda("cudaGetDeviceProperties", 0)
    return (
        f"TensorRT {version} on {gpu.name.decode()} (compute capability {gpu.major}.{gpu.minor},"
        f" {gpu.multiProcessorCount} multiprocessors, {gpu.totalGlobalMem / 2**30:.0f} GB,"
        f" driver {cuda('cudaDriverGetVersion')})"
    )
