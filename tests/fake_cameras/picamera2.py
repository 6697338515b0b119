"""The part of picamera2 0.3.38 that is used, with its queued frame and its reversed format names."""

from contextlib import contextmanager
from types import SimpleNamespace

from sensor import expose, note


class Picamera2:
    def __init__(self, camera_num=0):
        if camera_num > 0:
            raise RuntimeError(f"No camera number {camera_num} found")
        self.camera_controls = dict.fromkeys(
            ["FrameDurationLimits", "ExposureTime", "AnalogueGain", "ColourGains", "AwbEnable", "ColourTemperature"]
        )

    def create_preview_configuration(self, main, controls):
        return {"main": {"format": "XBGR8888", **main}, "controls": controls}

    def start(self, config):
        self._channels = {"BGR888": [0, 1, 2], "RGB888": [2, 1, 0]}[config["main"]["format"]]
        self.set_controls(config["controls"])
        self._queued = expose()

    def set_controls(self, controls):
        for name in controls.keys() - self.camera_controls.keys():
            raise RuntimeError(f"Control {name} is not advertised by libcamera")
        note(**controls)

    def capture_metadata(self):
        expose()
        return {"ExposureTime": 7000, "AnalogueGain": 1.5, "ColourGains": (1.8, 1.4)}

    @contextmanager
    def captured_request(self, wait=None, flush=None):
        frame, self._queued = expose() if flush or self._queued is None else self._queued, None
        yield SimpleNamespace(make_array=lambda name: frame[..., self._channels])

    def close(self):
        note(closed=True)
