"""USB cameras, Jetson CSI cameras and video files, through OpenCV 4.5 or later."""

import math
import re
import time
from collections.abc import Iterator

import cv2

from dermedge.arrays import Array
from dermedge.config import CameraConfig
from dermedge.errors import SourceError

_MANUAL_EXPOSURE, _AUTO_EXPOSURE = 1, 3  # V4L2's menu; UVC cameras call automatic exposure "aperture priority"


class _Stream:
    """Frames queue up while nobody reads, so a capture first drops as many as can be waiting."""

    stale, period = 0, 0.0

    def __init__(self, name: str, api: int, failure: str) -> None:
        self._video = cv2.VideoCapture(name, api)
        if not self._video.isOpened():
            raise SourceError(failure)

    def check(self) -> None:
        if not self._video.grab():
            raise SourceError("it gives no frames; check its cable")

    def lock(self) -> None:
        pass

    def frames(self) -> Iterator[Array]:
        for _ in range(self.stale):
            self.check()
        while True:
            yield self._read()

    def close(self) -> None:
        self._video.release()

    def _read(self) -> Array:
        for _ in range(3):
            if (bgr := self._video.read()[1]) is not None:
                return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, bgr)
            self._recover()
        raise SourceError("it gives no frames that can be decoded")

    def _recover(self) -> None:
        """A busy USB bus damages the odd frame, which is no reason to give up if more come."""
        self.check()


class UsbCamera(_Stream):
    stale = 6  # OpenCV's four buffers, a frame on the wire and one on the sensor

    def __init__(self, node: str, settings: CameraConfig) -> None:
        super().__init__(node, cv2.CAP_V4L2, f"cannot open {node}; is it a camera, and is no other program using it?")
        self._settings, video = settings, self._video
        width, height = settings.size or (1280, 960)
        # Wishes only: the driver takes the nearest that the camera has. Uncompressed, USB 2 carries few frames.
        video.set(cv2.CAP_PROP_FOURCC, int.from_bytes(b"MJPG", "little"))
        video.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        video.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        # A camera keeps its controls from the last program that used it.
        if isinstance(settings.exposure, str):
            video.set(cv2.CAP_PROP_AUTO_EXPOSURE, _AUTO_EXPOSURE)
        else:
            self._require("exposure", cv2.CAP_PROP_AUTO_EXPOSURE, _MANUAL_EXPOSURE)
            self._require("exposure", cv2.CAP_PROP_EXPOSURE, round(settings.exposure * 10))  # in 100 µs
        if isinstance(settings.white_balance, str):
            video.set(cv2.CAP_PROP_AUTO_WB, 1)
        else:
            self._require("white_balance", cv2.CAP_PROP_AUTO_WB, 0)
            self._require("white_balance", cv2.CAP_PROP_WB_TEMPERATURE, settings.white_balance)

    def lock(self) -> None:
        if self._settings.exposure == "lock":
            self._require("exposure", cv2.CAP_PROP_AUTO_EXPOSURE, _MANUAL_EXPOSURE)
        if self._settings.white_balance == "lock":
            self._require("white_balance", cv2.CAP_PROP_AUTO_WB, 0)

    def _require(self, key: str, control: int, value: int) -> None:
        # The kernel rounds and clamps a value without complaint, so it is read back.
        if not self._video.set(control, value) or not math.isclose(self._video.get(control), value, rel_tol=0.1):
            raise SourceError(f"it does not take this camera.{key}; `v4l2-ctl --list-ctrls` shows what it takes")


class CsiCamera(_Stream):
    stale = 10  # three in the pipeline below, and a margin for those in Argus

    def __init__(self, sensor: str, settings: CameraConfig) -> None:
        if not re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()):
            raise SourceError("this OpenCV has no GStreamer; uninstall opencv-python, which hides JetPack's own")
        if not isinstance(settings.white_balance, str):
            raise SourceError('a CSI camera takes no temperature; set camera.white_balance to "auto" or "lock"')
        source = f"nvarguscamerasrc sensor-id={sensor}"
        if settings.exposure == "lock":
            source += " aelock=true"
        elif not isinstance(settings.exposure, str):
            ns = round(settings.exposure * 1e6)
            source += f' exposuretimerange="{ns} {ns}" gainrange="1 1" ispdigitalgainrange="1 1"'
        if settings.white_balance == "lock":
            source += " awblock=true"
        width, height = settings.size or (1920, 1080)
        # The sink blocks and the queue leaks, so frames that nobody reads are dropped before they are converted.
        pipeline = (
            f"{source} ! video/x-raw(memory:NVMM),width={width},height={height}"
            " ! queue leaky=downstream max-size-buffers=1 ! nvvidconv ! video/x-raw,format=BGRx"
            " ! videoconvert ! video/x-raw,format=BGR ! appsink max-buffers=1 sync=false"
        )
        hint = "check its cable and camera.size, or run `systemctl restart nvargus-daemon`"
        super().__init__(pipeline, cv2.CAP_GSTREAMER, f"cannot open sensor {sensor}; {hint}")


class VideoFile(_Stream):
    """Plays by the clock, over and over, but decodes only what is captured or watched."""

    def __init__(self, path: str, settings: CameraConfig) -> None:
        super().__init__(path, cv2.CAP_ANY, "not a video that OpenCV can read")
        self._path, self._started = path, time.monotonic()
        self._rate, self._length = self._video.get(cv2.CAP_PROP_FPS), self._video.get(cv2.CAP_PROP_FRAME_COUNT)
        self.period = 1 / self._rate if self._rate > 0 else 0.04
        if not self._video.grab():
            raise SourceError("the video has no frames")

    def check(self) -> None:
        pass

    def frames(self) -> Iterator[Array]:
        if self._length > 1 and self._rate > 0:
            position = math.ceil((time.monotonic() - self._started) * self._rate)
            self._video.set(cv2.CAP_PROP_POS_FRAMES, position % self._length)
        return super().frames()

    def _recover(self) -> None:
        self._video.open(self._path)
