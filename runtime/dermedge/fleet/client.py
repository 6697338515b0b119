"""The device's side of the protocol: offer the outbox until the host confirms it, and install newer releases."""

import logging
import threading
import time

import msgspec

from dermedge.device import Device
from dermedge.errors import DermedgeError, MessageError
from dermedge.fleet.config import FleetConfig
from dermedge.fleet.download import Download
from dermedge.fleet.link import CONNECTED, Event, Link, certified_name
from dermedge.fleet.messages import Chunk, Receipt, Release, Status, Topics, decode
from dermedge.fleet.signing import verify
from dermedge.learner import Learner
from dermedge.problems import Problems
from dermedge.reviewer import Reviewer

log = logging.getLogger(__name__)


class _Retry:
    """Due at once, and then after waits that double."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, wait: float = 0) -> None:
        self._next, self._wait = time.monotonic() + wait, 2.0

    @property
    def unanswered(self) -> bool:
        """For half a minute or so."""
        return self._wait > 30

    def due(self) -> bool:
        if time.monotonic() < self._next:
            return False
        self._next, self._wait = time.monotonic() + self._wait, min(2 * self._wait, 120)
        return True


class FleetClient:
    def __init__(
        self, config: FleetConfig, device: Device, learner: Learner, reviewer: Reviewer, problems: Problems
    ) -> None:
        self._key, self._device, self._learner, self._problems = config.host_key, device, learner, problems
        self._reviewer = reviewer
        self.name = config.device or certified_name(config) or device.outbox.store_id
        self._topics = topics = Topics(config.name)
        self._offline = Event(topics.up(self.name, "status"), msgspec.json.encode(Status(online=False)))
        self.link = Link(config, [topics.release, topics.down(self.name, "+")], will=self._offline)
        self._download: Download | None = None
        self._offered = 0
        self._offer, self._fetch = _Retry(), _Retry()
        self._told: Status | None = None
        learner.on_update = self.link.wake

    def run(self, stop: threading.Event) -> None:
        with self.link:
            while not stop.is_set():
                with self._problems.watch("fleet"):
                    if event := self.link.receive(timeout=1):
                        self._handle(event)
                    if self.link.connected:
                        self._offer_update()
                        self._request_chunks()
                        self._tell_status()
            self.link.send(*self._offline, retain=True)

    def _handle(self, event: Event) -> None:
        kind = event.topic.rpartition("/")[2]
        try:
            if event is CONNECTED:
                self._told = None
                self._hurry()
            elif event.topic == self._topics.release and event.payload:
                self._consider(verify(event.payload, Release, self._key))
            elif kind == "chunk" and self._download:
                if self._download.receive(decode(event.payload, Chunk, packed=True)):
                    self._fetch.reset(0 if self._download.answered else 5)
            elif kind == "receipt":
                self._take_receipt(verify(event.payload, Receipt, self._key))
            if self._download and self._download.done:
                release, self._download = self._download.release, None
                self._learner.install(release)
                self._problems.clear("release")
        except DermedgeError as error:
            if kind == "receipt":
                log.warning("ignored a message: %s", error)
                return
            if not isinstance(error, MessageError):
                self._download = None  # tried again when the host next announces it
            self._problems.report("release", f"refused a release: {error}")

    def _consider(self, release: Release) -> None:
        current = self._download.release if self._download else self._device.release
        number = current.number if current else self._device.highest_release
        if release.number < number or (current and release.number == number and release != current):
            raise MessageError(f"number {release.number} is not newer than release {number}")
        self._hurry()  # the host is there
        if release != current:
            self._download = Download(release, self._device.db)
        elif not self._download:
            self._problems.clear("release")

    def _hurry(self) -> None:
        self._offer.reset()
        self._fetch.reset()

    def _take_receipt(self, receipt: Receipt) -> None:
        outbox = self._device.outbox
        if receipt.store == outbox.store_id:
            if receipt.refusal and receipt.refusal != outbox.refusal:
                log.warning("the host refused update %d: %s", receipt.sequence, receipt.refusal)
            outbox.answer(receipt.sequence, receipt.refusal)

    def _offer_update(self) -> None:
        outbox = self._device.outbox
        if (sequence := outbox.sequence) != self._offered:
            self._offered = sequence
            self._offer.reset()
        if self._offer.due() and (payload := outbox.payload):
            self.link.send(self._topics.up(self.name, "update"), payload)

    def _request_chunks(self) -> None:
        if self._download and self._fetch.due():
            self.link.send(self._topics.up(self.name, "fetch"), msgspec.json.encode(self._download.request()))
        if self._download and self._fetch.unanswered:
            hint = f"is `dermedge-host serve` running, and does the broker let this device write as {self.name}?"
            self._problems.report("download", f"release {self._download.release.number} does not arrive: {hint}")
        else:
            self._problems.clear("download")

    def _tell_status(self) -> None:
        # Other problems can name a file or a case, so only this one leaves the device.
        release, problem = self._device.release, self._problems.current.get("release")
        status = Status(True, release.number if release else None, problem and problem[:500], self._reviewer.drift)
        if status != self._told:
            self._told = status
            self.link.send(self._topics.up(self.name, "status"), msgspec.json.encode(status), retain=True)
