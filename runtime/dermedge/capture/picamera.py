"""Raspberry Pi cameras, through picamera2."""

from collections.abc import Iterator

from picamera2 import Picamera2

from dermedge.arrays import Array
from dermedge.config import CameraConfig

_CONTINUOUS_FOCUS = 2  # libcamera's AfModeEnum.Continuous


class PiCamera:
    period = 0.0

    def __init__(self, number: str, settings: CameraConfig) -> None:
        self._settings, self._camera = settings, Picamera2(int(number))
        # At most 30 frames a second: picamera2 handles every frame in Python, wanted or not.
        controls: dict[str, object] = {"FrameDurationLimits": (33_333, 100_000)}
        if "AfMode" in self._camera.camera_controls:
            controls["AfMode"] = _CONTINUOUS_FOCUS
        if not isinstance(settings.exposure, str):
            controls |= {"ExposureTime": round(settings.exposure * 1000), "AnalogueGain": 1.0}
        if not isinstance(settings.white_balance, str):
            controls |= {"AwbEnable": False, "ColourTemperature": settings.white_balance}
        main = {"format": "BGR888", "size": settings.size or (1280, 960)}  # BGR888 is R, G, B in memory
        self._camera.start(self._camera.create_preview_configuration(main, controls=controls))

    def check(self) -> None:
        self._camera.capture_metadata()

    def lock(self) -> None:
        held = ["ExposureTime", "AnalogueGain"] if self._settings.exposure == "lock" else []
        held += ["ColourGains"] if self._settings.white_balance == "lock" else []
        metadata = self._camera.capture_metadata()
        self._camera.set_controls({name: metadata[name] for name in held})

    def frames(self) -> Iterator[Array]:
        flush: bool | None = True
        while True:
            with self._camera.captured_request(flush=flush) as request:
                frame = request.make_array("main")
            yield frame
            flush = None

    def close(self) -> None:
        self._camera.close()
