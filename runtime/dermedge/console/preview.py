"""The live picture. A frame is made only when a page asks for one, and pages that ask together share it."""

import threading
import time
from collections.abc import Callable

from dermedge import pictures
from dermedge.arrays import Array
from dermedge.device import Device
from dermedge.errors import SourceError
from dermedge.inference.embedder import prepare
from dermedge.inference.quality import flaw

HINT_SECONDS = 0.25


class Preview:
    def __init__(self, device: Device, grab: Callable[[bool], Array] | None) -> None:
        self._device, self._grab = device, grab
        self._lock = threading.Lock()
        self._picture, self._hint = b"", "ok"
        self._made_at = self._judged_at = 0.0

    def frame(self) -> tuple[bytes, str]:
        """A JPEG, and "ok" or the flaw for which a capture would be declined."""
        if not self._grab:
            raise SourceError("this daemon has no camera")
        asked_at = time.monotonic()
        with self._lock:
            if self._made_at < asked_at:
                frame = self._grab(True)
                if (model := self._device.model) and asked_at - self._judged_at > HINT_SECONDS:
                    (pixels,) = self._device.inference.submit(prepare, frame, [model.bundle.members[0].size]).result()
                    self._hint, self._judged_at = flaw(pixels, model.bundle.quality) or "ok", asked_at
                self._picture, self._made_at = pictures.jpeg(frame, pictures.PREVIEW_SIDE), time.monotonic()
            return self._picture, self._hint
