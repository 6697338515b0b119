"""What the buttons do, and what the handpiece shows. Every capture from the camera goes through here.

A label button labels only the latest of those captures, and only while it is recent, of this patient, and has not
been followed by one that failed.
"""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from dermedge.arrays import Array
from dermedge.device import Device, Who
from dermedge.errors import LabelError, SourceError, UnknownCaseError
from dermedge.handpiece.inputs import POLL_SECONDS, Debouncer, HandpieceError
from dermedge.handpiece.protocol import Signal
from dermedge.inference import images
from dermedge.problems import Problems
from dermedge.store.case import HIDDEN, Case

log = logging.getLogger(__name__)

SIGNAL_SECONDS = 10
LATE_SECONDS = 5  # after this, the dermoscope may well be somewhere else


class Controls:
    def __init__(self, device: Device, grab: Callable[[], Array] | None, problems: Problems) -> None:
        self._device, self._grab, self._problems = device, grab, problems
        self._settings = device.config.handpiece
        self._presses: queue.SimpleQueue[tuple[str, float]] = queue.SimpleQueue()
        self._debouncers: dict[str, Debouncer] = defaultdict(Debouncer)
        self._lock = threading.RLock()
        self._latest: tuple[int, float] | None = None  # the case that a button may label, and until when
        self._lit = True
        self._signal: tuple[Signal, float] = "IDLE", 0

    def capture(self, who: Who) -> Case:
        with self._lock:
            self._latest = None
            self._indicate("BUSY")
            try:
                if not self._grab:
                    raise SourceError("this daemon has no camera; name an image file to capture")
                frame = self._grab()
                case = self._device.capture(images.encode(frame), who, frame=frame)
            except Exception:
                self._indicate("ERROR")
                raise
            if case.verdict["status"] in ("ok", HIDDEN):
                self._latest = case.number, time.monotonic() + self._settings.label_seconds
                self._indicate("REFER" if case.verdict["refer"] else "STORED")
            else:
                self._indicate("RETAKE")
            return case

    def wait_for_capture(self) -> None:
        with self._lock:
            pass

    def press(self, button: str) -> None:
        """Returns at once. Presses take effect in order."""
        if self._debouncers[button].settled(now := time.monotonic()):
            self._presses.put((button, now))

    def show(self) -> str:
        signal, since = self._signal
        current = signal == "BUSY" or time.monotonic() - since < SIGNAL_SECONDS
        return f"SHOW {self._settings.light_percent * self._lit} {signal if current else 'IDLE'}"

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                button, pressed_at = self._presses.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            with self._lock, self._problems.watch("button"):
                try:
                    self._act(button, pressed_at)
                except Exception as error:
                    self._indicate("ERROR")
                    # These pass by themselves, or are in the status already.
                    if not isinstance(error, HandpieceError | SourceError | UnknownCaseError):
                        raise
                    log.warning("button %s: %s", button, error)

    def _act(self, button: str, pressed_at: float) -> None:
        if button == "TRIGGER":
            if time.monotonic() - pressed_at > LATE_SECONDS:
                self._latest = None
                raise HandpieceError("the capture before took too long; press again")
            log.info("case %d", self.capture(Who()).number)
        elif button == "LIGHT":
            self._lit = not self._lit
        elif button == "NEXT":
            self._latest = None
            self._device.name_subject(Who(next_patient=True))
            self._indicate("NEXT")
        elif button not in self._settings.labels:
            raise HandpieceError("handpiece.labels gives it no class")
        elif self._latest and pressed_at <= self._latest[1] and self._device.cases.is_of_this_patient(self._latest[0]):
            try:
                self._device.label(self._latest[0], self._settings.labels[button])
            except LabelError as error:
                raise LabelError(f"handpiece.labels: {str(error).partition(';')[0]}") from error
            self._indicate("LABELLED")
        else:
            raise HandpieceError("there is no recent capture to label")

    def _indicate(self, signal: Signal) -> None:
        self._signal = signal, time.monotonic()
