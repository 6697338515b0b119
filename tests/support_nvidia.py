"""NVIDIA's own libraries, as far as they work without a GPU."""

import os
import platform
from importlib import import_module

import pytest


def nvidia_module(name):
    """Skips the test if the module is missing, except in CI on x86_64, where it must be there."""
    if os.environ.get("CI") == "true" and platform.machine() == "x86_64":
        return import_module(name)
    return pytest.importorskip(name)
