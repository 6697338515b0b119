"""Gives the capture process the real OpenCV with a V4L2 camera: four queued buffers, BGR, controls that clamp."""

import os
from collections import deque
from pathlib import Path

import cv2
from sensor import RIG, expose, note

_RealCapture = cv2.VideoCapture


class V4l2Capture:
    def __init__(self, node):
        self._node, self._buffers = Path(node), deque(expose() for _ in range(4))
        self._controls = {cv2.CAP_PROP_AUTO_EXPOSURE: 1, cv2.CAP_PROP_EXPOSURE: 100, cv2.CAP_PROP_AUTO_WB: 0}
        note(pid=os.getpid())

    def isOpened(self):
        return self._node.exists()

    def grab(self):
        self._buffers.append(expose())
        self._frame = self._buffers.popleft()
        return self._node.exists()

    def read(self):
        if not self.grab():
            return False, None
        if (RIG / "damaged").exists():
            (RIG / "damaged").unlink()
            return False, None
        note(decoded=True)
        return True, self._frame[..., ::-1].copy()

    def set(self, control, value):
        if known := control in self._controls:
            self._controls[control] = min(value, 500)
            note(**{str(control): self._controls[control]})
        return known

    def get(self, control):
        return self._controls.get(control, -1.0)

    def release(self):
        note(closed=True)


cv2.VideoCapture = lambda name, api: V4l2Capture(name) if api == cv2.CAP_V4L2 else _RealCapture(name, api)
