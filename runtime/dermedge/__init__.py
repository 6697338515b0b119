"""The dermedge device runtime. It imports neither torch nor the host."""

import os
from typing import TYPE_CHECKING, Any

# onnxruntime reads this when it is first imported; its API switch alone does not stop uploads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from dermedge.errors import DermedgeError

if TYPE_CHECKING:
    from dermedge.inference.classifier import Classifier, Verdict
    from dermedge.inference.images import read_image

__all__ = ["Classifier", "DermedgeError", "Verdict", "read_image"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that commands which only talk to the daemon start without NumPy and onnxruntime.
    if name in __all__:
        from dermedge.inference import classifier

        return getattr(classifier, name)
    raise AttributeError(f"module 'dermedge' has no attribute {name!r}")
