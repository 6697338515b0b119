"""Holds the stand-ins in fake_gpu to the names, parameters and values of NVIDIA's bindings."""

import inspect
import re
import sys
from enum import Enum, IntEnum
from importlib import import_module
from pathlib import Path

import pytest

from dermedge.errors import InferenceError
from dermedge.inference.tensorrt.libraries import cuda
from support_nvidia import nvidia_module


@pytest.fixture
def import_fake(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_GPU", str(tmp_path))

    def import_fake(name):
        with monkeypatch.context() as patch:  # any longer, and the fakes would stand in for the real ones too
            patch.syspath_prepend(Path(__file__).with_name("fake_gpu"))
            return import_module(name)

    yield import_fake
    for name in ("tensorrt", "fake_cudart", "fake_gpu_control"):
        sys.modules.pop(name, None)


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_fake_cuda_runtime_matches_the_real_one(import_fake):
    real = nvidia_module("cuda.bindings.runtime")
    fakes = {name: value for name, value in vars(import_fake("fake_cudart")).items() if name.startswith("cuda")}
    assert len(fakes) > 15
    for name, fake in fakes.items():
        theirs = getattr(real, name)
        if inspect.isfunction(fake):
            assert parameters(fake) == parameters(theirs), name
        elif inspect.isclass(fake):
            assert all(getattr(theirs, member.name) == member.value for member in fake), name
        else:
            assert fake == theirs, name
    assert set(vars(fakes["cudaGetDeviceProperties"](0)[1])) <= set(dir(real.cudaDeviceProp))


def test_a_status_of_the_real_cuda_runtime_becomes_an_error():
    nvidia_module("cuda.bindings.runtime")
    with pytest.raises(InferenceError, match=r"cudaMalloc failed with cudaError\w+"):
        cuda("cudaMalloc", 2**60)


def test_the_fake_tensorrt_matches_the_real_one(import_fake):
    real = nvidia_module("tensorrt_rtx_bindings")
    fake = import_fake("tensorrt")
    classes = [value for value in vars(fake).values() if inspect.isclass(value) and value.__module__ == "tensorrt"]
    assert len(classes) > 10
    for kind in classes:
        theirs = getattr(real, kind.__name__)
        if issubclass(kind, IntEnum):
            assert all(hasattr(theirs, member.name) for member in kind), kind  # the values differ between versions
        elif issubclass(kind, Enum):
            assert all(getattr(theirs, member.name).itemsize == member.itemsize for member in kind)
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                # pybind11 gives its signatures only in the docstring.
                signature = rf"{name}\(" + r": [^,]+, ".join(parameters(method)) + ":"
                assert re.search(signature, getattr(theirs, name).__doc__), (kind, name)
