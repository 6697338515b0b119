"""A camera that is kept running: its capture process is replaced whenever it fails, crashes or hangs."""

import threading
from pathlib import Path

from dermedge.arrays import Array
from dermedge.capture import nodes
from dermedge.capture.process import CaptureProcess
from dermedge.capture.uri import Source
from dermedge.config import CameraConfig
from dermedge.errors import SourceError
from dermedge.problems import Problems

CHECK_SECONDS = 0.5
MAX_PAUSE_SECONDS = 30  # between starts that fail: each costs a second or more of a core
MAX_STUCK = 3


class Camera:
    def __init__(self, source: Source, settings: CameraConfig, problems: Problems) -> None:
        self._source, self._settings, self._problems = source, settings, problems
        self._state: CaptureProcess | str = "camera: it is still starting"  # or why there is none
        self._started = threading.Event()
        self._stuck: list[CaptureProcess] = []
        self._pause = 0.0

    def grab(self, preview: bool = False) -> Array:
        """The sharpest frame of a burst, or the next frame of the preview."""
        self._started.wait(self._settings.timeout_seconds)
        if isinstance(state := self._state, str):
            raise SourceError(state)
        try:
            return state.grab(preview)
        except SourceError as error:
            raise SourceError(f"camera: {error}") from error

    def button(self) -> Path | None:
        """The input device of a running USB camera's snapshot button."""
        return None if isinstance(self._state, str) else nodes.button_node(Path(self._source.address))

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(self._pause):
            try:
                self._serve(self._locate(), stop)
            except (SourceError, OSError) as error:
                self._fail(error, stop)

    def _locate(self) -> Source:
        """Checks that cost no process, and so can be made often."""
        pause, self._pause = self._pause, CHECK_SECONDS
        self._stuck = [process for process in self._stuck if process.alive]
        if len(self._stuck) >= MAX_STUCK:
            raise SourceError("its driver is stuck in the kernel; replug it or reboot")
        source = nodes.locate(self._source)
        self._pause = min(max(2 * pause, CHECK_SECONDS), MAX_PAUSE_SECONDS)
        return source

    def _serve(self, source: Source, stop: threading.Event) -> None:
        process = CaptureProcess(self._settings, stop)
        try:
            process.open(source)
            # `usb:` now means this camera, so that another one never stands in for it while it is unplugged.
            self._source, self._state, self._pause = source, process, CHECK_SECONDS
            self._problems.clear("source")
            self._started.set()
            while not stop.wait(CHECK_SECONDS):
                process.check()
        except SourceError as error:
            self._fail(error, stop)
        finally:
            process.close()
            self._stuck.append(process)

    def _fail(self, error: Exception, stop: threading.Event) -> None:
        self._state = text = f"camera: {error}"
        if not stop.is_set():
            self._problems.report("source", text)
        self._started.set()
