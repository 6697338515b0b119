"""`dermedge run`: the parts of the device, wired together, each loop on its own thread."""

import gc
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from dermedge import heap
from dermedge.accelerator import Accelerator
from dermedge.capture import uri
from dermedge.capture.camera import Camera
from dermedge.capture.folder import WatchedFolder
from dermedge.capture.simulated import SimulatedDermoscope
from dermedge.config import Config
from dermedge.console.api import create_app
from dermedge.console.preview import Preview
from dermedge.device import Device, Who, mark_of
from dermedge.files import locked
from dermedge.fleet.client import FleetClient
from dermedge.handpiece.controls import Controls
from dermedge.handpiece.inputs import keep_connected
from dermedge.handpiece.wiring import connections
from dermedge.heartbeats import Stop
from dermedge.learner import Learner
from dermedge.learning.groups import waiting
from dermedge.private_sums import updates_left
from dermedge.problems import Problems
from dermedge.reviewer import Reviewer
from dermedge.service import Loop, supervised
from dermedge.store.case import Case
from dermedge.store.cases import open_database
from dermedge.store.database import Database
from dermedge.web.server import serving

log = logging.getLogger(__name__)

HTTP_THREADS = 16  # an open page keeps two busy


class Daemon:
    def __init__(self, config: Config, db: Database) -> None:
        self.config, self.problems = config, Problems()
        self.device = Device(config, db, self.problems)
        self.learner = Learner(self.device, self.problems)
        self.reviewer = Reviewer(self.device, self.problems)
        self.fleet: FleetClient | None = (
            FleetClient(config.fleet, self.device, self.learner, self.reviewer, self.problems) if config.fleet else None
        )
        self.loops: list[Callable[[threading.Event], None]] = [
            self.learner.run,
            self.reviewer.run,
            Accelerator(self.device, self.problems).run,
            partial(db.watch, self.problems),
            heap.keep_trimmed,
        ]
        if self.fleet:
            self.loops.append(self.fleet.run)
        grab, button = None, None
        match config.source and uri.parse(config.source):
            case uri.Source("sim"):
                grab = SimulatedDermoscope().grab
            case uri.Source("folder", folder):
                self.loops.append(WatchedFolder(Path(folder), self.device, self.problems).run)
            case uri.Source(kind) as source:
                camera = Camera(source, config.camera, self.problems)
                grab, button = camera.grab, camera.button if kind == "usb" else None
                self.loops.append(camera.run)
        self.controls = Controls(self.device, grab, self.problems)
        self.preview, self._has_camera = Preview(self.device, grab), bool(grab)
        if buttons := connections(config, self.controls.show, self.controls.press, button):
            self.loops.append(self.controls.run)
            self.loops += [partial(keep_connected, part, connect, self.problems) for part, connect in buttons.items()]

    def capture(self, who: Who) -> Case:
        return self.controls.capture(who)

    def status(self) -> dict[str, Any]:
        device, learning = self.device, self.learner.busy
        model, counts = device.model, device.cases.label_counts()
        return {
            "ready": bool(model),
            "release": model.release.number if model and model.release else None,
            "back_end": model and model.classifier.embedder.engine.name,
            "classes": model.head.classes if model else [],
            "source": self.config.source,
            "camera": self._has_camera,
            "head": model and mark_of(model.head),
            "study": msgspec.structs.asdict(self.config.study),
            "latency_ms": device.latency.milliseconds(),
            "cases": sum(counts.values()),
            "labels": {label: count for label, count in counts.items() if label},
            "learning": {"busy": learning, "tuned": bool(model and model.tuned), "outcome": self.learner.outcome},
            "drift": self.reviewer.drift,
            "proposals": len(self.reviewer.proposals.open()),
            "fleet": self.fleet and self._fleet_status(self.fleet),
            "problems": list(self.problems.current.values()),
        }

    def _fleet_status(self, fleet: FleetClient) -> dict[str, Any]:
        outbox, groups, size = self.device.outbox, self.device.groups, self.config.privacy.group_size
        shareable = self.device.shareable(self.device.model, waiting=True) if self.device.model else {}
        kin = groups.kin(shareable, self.device.search.around(list(shareable)))
        return {
            "device": fleet.name,
            "link": fleet.link.problem or "connected",
            "sealed_groups": len(groups),
            "patients_needed": {label: max(0, size - len(own[0])) for label, own in waiting(kin).items()},
            "update": outbox.sequence,
            "outbox_bytes": len(outbox.payload or b""),
            "refusal": outbox.refusal,
            "engine_change": fleet.follower.progress,
            "publishes_verdicts": bool(self.config.fleet and self.config.fleet.publish_verdicts),
            "private_updates_left": updates_left(self.device),
        }


def _tune_interpreter() -> None:
    # A capture lets go of the interpreter lock a hundred times, and would wait 5 ms each time for a thread that learns.
    sys.setswitchinterval(0.0002)
    gc.freeze()  # a full collection stops every thread; it need not walk the modules
    heap.share_among_threads()


def run(config: Config, stop: threading.Event) -> None:
    _tune_interpreter()
    busy = f"another daemon is using {config.state}; give this one its own --state"
    with locked(config.state / "lock", busy), closing(open_database(config.state)) as db:
        daemon = Daemon(config, db)
        halt = Stop(daemon.problems.heartbeats)
        threads = [Loop(target=loop, args=[halt], daemon=True) for loop in daemon.loops]
        with serving(create_app(daemon), config.port, config.web, config.state, HTTP_THREADS):
            for thread in threads:
                thread.start()
            state = "ready" if daemon.device.model else "waiting for the host's first release"
            log.info("%s on http://127.0.0.1:%d, with state in %s", state, config.port, config.state)
            with supervised(daemon.problems, threads, config.port):
                stop.wait()
            halt.set()
            daemon.device.changes.close()
            daemon.learner.request()
            if daemon.fleet:
                daemon.fleet.link.wake()
        for thread in threads:
            thread.join(10)
