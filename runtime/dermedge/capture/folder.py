"""A watched folder: each image that appears in or below it becomes a case. Its files are only ever read."""

import logging
import threading
import time
from collections import deque
from pathlib import Path

from dermedge.bundle.manifest import digest
from dermedge.device import Device, Who
from dermedge.errors import ImageError
from dermedge.inference import images
from dermedge.problems import Problems
from dermedge.tables import cell

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
RESCAN_SECONDS = 60  # rewriting a file in place does not touch its folder
RECENT_FILES = 16  # so these are looked at in every poll: some tools always write to the same name


class WatchedFolder:
    def __init__(self, root: Path, device: Device, problems: Problems) -> None:
        self._root, self._device, self._problems = root, device, problems
        self._folders: dict[Path, tuple[int, int] | None] = {}
        self._scanned_at = 0.0
        self._known: dict[Path, tuple[int, int]] = {}  # size and time, as last dealt with
        self._pending: dict[Path, tuple[int, int] | None] = {}
        self._unreadable: set[Path] = set()
        self._recent: deque[Path] = deque(maxlen=RECENT_FILES)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_SECONDS):
            if self._device.model:
                with self._problems.watch("source"):
                    self.poll(stop)

    def poll(self, stop: threading.Event) -> None:
        """Take the files that have not changed since the poll before: others may still be being written."""
        if time.monotonic() - self._scanned_at > RESCAN_SECONDS or self._folders_changed():
            self._scan()
        likely = {*self._unreadable, *self._recent} & self._known.keys()
        self._pending.update({path: None for path in likely - self._pending.keys() if self._is_new(path)})
        for path, before in sorted(
            self._pending.items(), key=lambda item: item[1][1] if item[1] else 0
        ):  # oldest first
            now = self._pending[path] = _stamp(path)
            if now == before and not stop.is_set():
                if now:
                    self._take(path, now)
                    self._known[path] = now
                    self._recent.append(path)
                del self._pending[path]
        if unreadable := sorted(cell(path.relative_to(self._root)) for path in self._unreadable):
            self._problems.report(
                "files", f"{len(unreadable)} watched files are unreadable: {', '.join(unreadable[:5])}"
            )
        else:
            self._problems.clear("files")

    def _folders_changed(self) -> bool:
        return not self._folders or any(_stamp(folder) != stamp for folder, stamp in self._folders.items())

    def _scan(self) -> None:
        self._folders = {}
        folders = {folder: _stamp(folder) for folder, _ in images.walk(self._root)}
        paths = list(images.find_images(self._root))
        self._known = {path: self._known[path] for path in paths if path in self._known}
        self._unreadable &= self._known.keys()
        self._pending.update({path: None for path in paths if path not in self._pending and self._is_new(path)})
        # Times are coarse: a folder that has only just changed may change again under the same time.
        settled = all(stamp and abs(time.time_ns() - stamp[1]) > 2e9 for stamp in folders.values())
        self._folders, self._scanned_at = folders if settled else {}, time.monotonic()

    def _is_new(self, path: Path) -> bool:
        return _stamp(path) != self._known.get(path)

    def _take(self, path: Path, stamp: tuple[int, int]) -> None:
        device, name = self._device, cell(path.relative_to(self._root))
        mark = digest(f"{name} {stamp}".encode())[:32]
        self._unreadable.discard(path)
        if device.db.one("SELECT 1 FROM seen_files WHERE mark = ?", mark):
            return
        try:
            image = images.read_file(path)
            frame = images.decode(image)
        except ImageError as error:
            log.warning("%s is left until it changes: %s", name, error)
            self._unreadable.add(path)
            return
        with device.db.transaction():
            if not device.cases.has_image(image):
                log.info("case %d", device.capture(image, Who(), name, frame).number)
            device.db.insert("seen_files", mark=mark)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
