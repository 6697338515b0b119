"""The device's side of the protocol: one loop that hands what it hears to the uplink and the follower."""

import logging
import threading
import time

import msgspec

from dermedge.device import Device
from dermedge.errors import MessageError
from dermedge.fleet import canary
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.download import Download
from dermedge.fleet.follower import Follower
from dermedge.fleet.link import CONNECTED, Event, Link, certified_name
from dermedge.fleet.messages import Call, Chunk, Receipt, Report, Standing, Status, Topics, Trial, decode
from dermedge.fleet.retry import Retry
from dermedge.fleet.signing import verify
from dermedge.fleet.uplink import Uplink
from dermedge.learner import Learner
from dermedge.problems import Problems
from dermedge.reviewer import Reviewer
from dermedge.store.case import Case

log = logging.getLogger(__name__)

STATUS_SECONDS = 60  # a broker may drop one, or lose what it retains
STALL_SECONDS = 3
EVENTS_A_TURN = 64


class FleetClient:
    def __init__(
        self, config: FleetConfig, device: Device, learner: Learner, reviewer: Reviewer, problems: Problems
    ) -> None:
        self._device, self._reviewer, self._problems = device, reviewer, problems
        self.name = config.device or certified_name(config) or device.outbox.store_id
        self._topics = topics = Topics(config.name)
        self._offline = Event(topics.up(self.name, "status"), msgspec.json.encode(Status(online=False)))
        self.link = Link(config, [topics.release, topics.down(self.name, "+")], will=self._offline)
        self.follower = Follower(config, device, learner, problems)
        self._uplink = Uplink(self.name, self.link, device, learner, problems)
        self._fetch = Retry()
        self._fetching: Download | None = None
        self._told: Status | None = None
        self._reported: Report | None = None
        self._tell_at = self._count_at = 0.0
        self._judges: tuple[object, list[str]] = (None, [])  # what they were counted from, and the classes
        learner.on_update = self.link.wake
        if config.publish_verdicts:
            device.on_verdict = self._publish_verdict

    def run(self, stop: threading.Event) -> None:
        busy = True
        with self.link:
            while not stop.is_set():
                with self._problems.watch("fleet"):
                    self._listen(0 if busy else 1)
                with self._problems.watch("installing"):
                    busy = False
                    busy = self.follower.step()
                with self._problems.watch("sending"):
                    if self.link.connected:
                        self._speak()
            self.link.send(*self._offline, retain=True)

    def _listen(self, timeout: float) -> None:
        for turn in range(EVENTS_A_TURN):
            if not (event := self.link.receive(0 if turn else timeout)):
                return
            try:
                self._handle(event)
            except MessageError as error:
                if event.topic == self._topics.release:
                    self._problems.report("release", f"refused a release: {error}")
                    self._uplink.greet()  # the host may have been put back to an earlier state
                else:
                    log.warning("ignored a message: %s", error)

    def _handle(self, event: Event) -> None:
        kind, follower, uplink = event.topic.rpartition("/")[2], self.follower, self._uplink
        if event is CONNECTED:
            self._told = None
            uplink.greet()
            self._hurry()
        elif event.topic == self._topics.release and event.payload:
            follower.consider(event.payload)
            self._hurry()  # the host is there
        elif kind == "chunk":
            if follower.take_chunk(decode(event.payload, Chunk, packed=True)) and (download := follower.download):
                self._fetch.reset(0 if download.answered else STALL_SECONDS)
        elif kind == "receipt":
            uplink.take_receipt(verify(event.payload, Receipt, follower.host_key))
        elif kind == "standing":
            uplink.take_standing(verify(event.payload, Standing, follower.host_key))
        elif kind == "call":
            uplink.greet(verify(event.payload, Call, follower.host_key).token)
        elif kind == "trial":
            follower.take_trial(trial := verify(event.payload, Trial, follower.host_key))
            if follower.report and follower.report.trial == trial:
                self._reported = None

    def _hurry(self) -> None:
        self._uplink.hurry()
        self._fetch.reset()

    def _speak(self) -> None:
        self._uplink.send(self.follower.announcement)
        self._request_chunks()
        self._tell_status()
        if (report := self.follower.report) and report is not self._reported:
            self._reported = report
            self._uplink.say(report)

    def _request_chunks(self) -> None:
        if (download := self.follower.download) is not self._fetching:
            self._fetching = download
            self._fetch.reset()
        if download and not download.done and self._fetch.due():
            self.link.send(self._topics.up(self.name, "fetch"), msgspec.json.encode(download.request()))
        if download and self._fetch.unanswered:
            hint = f"is `dermedge-host serve` running, is {self.name} revoked, or does the broker refuse it?"
            self._problems.report("download", f"the host's bundle does not arrive: {hint}")
        else:
            self._problems.clear("download")

    def _tell_status(self) -> None:
        # Other problems can name a file or a case, so only this one leaves the device.
        release, problem = self._device.release, self._problems.current.get("release")
        number, drift = release.number if release else None, self._reviewer.drift
        status = Status(True, number, problem and problem[:500], drift, self._judged_classes())
        if status != self._told or time.monotonic() >= self._tell_at:
            self._told, self._tell_at = status, time.monotonic() + STATUS_SECONDS
            self.link.send(self._topics.up(self.name, "status"), msgspec.json.encode(status), retain=True)

    def _judged_classes(self) -> list[str] | None:
        device, model = self._device, self._device.model
        if not model or device.config.study.frozen:
            return None
        basis = model.bundle.head.classes, model.bundle.trunks, device.db.get("labels"), device.cases.retractions
        if basis != self._judges[0] and time.monotonic() >= self._count_at:
            started, classes = time.monotonic(), sorted(set(canary.jury(device, model).values()))
            self._judges = basis, classes
            self._count_at = started + 100 * (time.monotonic() - started)  # so counting takes 1% of a core at most
        return self._judges[1]

    def _publish_verdict(self, case: Case) -> None:
        verdict = {key: case.verdict.get(key) for key in ("status", "label", "probabilities", "refer")}
        message = {"case": case.number, "captured_at": case.captured_at, "release": case.release, **verdict}
        self.link.send(self._topics.up(self.name, "verdict"), msgspec.json.encode(message))
