"""The host's side of the protocol: take updates, confirm them, serve chunks, and announce releases."""

import logging
import math
import re
import threading
import time

import msgspec

from dermedge.errors import MessageError
from dermedge.fleet.config import TOPIC_LEVEL
from dermedge.fleet.link import CONNECTED, Event, Link
from dermedge.fleet.messages import CHUNK_BYTES, Chunk, Fetch, Receipt, Release, Status, Topics, decode
from dermedge.fleet.signing import sign
from dermedge.fleet.update import Update
from dermedge.problems import Problems
from dermedge.service import supervised
from dermedge.tables import cell
from dermedge_host.config import HostConfig
from dermedge_host.fleet.rounds import close_round
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

ANNOUNCE_SECONDS = 60  # also the cue for a device to retry a release or an update


class Server:
    def __init__(self, config: HostConfig, state: HostState) -> None:
        self._config, self._state, self._key = config, state, state.key
        self._topics = Topics(config.fleet.name)
        self.link = Link(config.fleet, [self._topics.up("+", "+")])
        self._problems = Problems()
        self._round_at = math.inf
        self._announced: Release | None = None
        self._announced_at = 0.0
        self._part: tuple[str, bytes] = ("", b"")

    def run(self, stop: threading.Event) -> None:
        with self.link, supervised(self._problems):
            while not stop.is_set():
                with self._problems.watch("messages"):
                    if event := self.link.receive(timeout=0.2):
                        self._handle(event)
                with self._problems.watch("rounds"):
                    self._close_round_if_due()
                    self._announce()

    def _handle(self, event: Event) -> None:
        if event is CONNECTED:
            self._announced = None
            return
        *_, device, kind = event.topic.split("/")
        try:
            if not re.fullmatch(TOPIC_LEVEL, device):
                raise MessageError("that is no valid device name")
            if kind == "update":
                self._take_update(device, event.payload)
            elif kind == "fetch":
                self._send_chunks(device, decode(event.payload, Fetch))
            elif kind == "status" and event.payload:
                self._state.note_status(device, decode(event.payload, Status))
        except MessageError as error:
            log.warning("refused a message from %s: %s", cell(device[:64]), cell(error))

    def _take_update(self, device: str, payload: bytes) -> None:
        update = Update.decode(payload)
        receipt = Receipt(update.store, update.sequence)
        try:
            self._state.receive(device, update, payload)
        except MessageError as error:
            receipt.refusal = str(error)
            log.warning("refused update %d of %s: %s", update.sequence, device, error)
        self.link.send(self._topics.down(device, "receipt"), sign(receipt, self._key))

    def _send_chunks(self, device: str, fetch: Fetch) -> None:
        """A part that is gone belongs to an older release; the device will hear of the new one."""
        if self._part[0] != fetch.part and (found := self._state.db.part(fetch.part)):
            self._part = fetch.part, found
        data = self._part[1] if self._part[0] == fetch.part else b""
        for offset in range(fetch.offset, len(data), CHUNK_BYTES)[: fetch.chunks]:
            chunk = Chunk(fetch.part, offset, data[offset : offset + CHUNK_BYTES])
            self.link.send(self._topics.down(device, "chunk"), msgspec.msgpack.encode(chunk))

    def _close_round_if_due(self) -> None:
        if self._round_at == math.inf and self._state.round_is_due:
            self._round_at = time.monotonic() + self._config.round_seconds
        if time.monotonic() >= self._round_at:
            self._round_at = math.inf
            close_round(self._state)
            if proposed := self._state.proposed():
                log.info("new classes wait for `dermedge-host approve`: %s", ", ".join(proposed[:20]))

    def _announce(self) -> None:
        release, now = self._state.release, time.monotonic()
        if (
            release
            and self.link.connected
            and (release != self._announced or now > self._announced_at + ANNOUNCE_SECONDS)
        ):
            self._announced, self._announced_at, self._part = release, now, ("", b"")
            self.link.send(self._topics.release, sign(release, self._key), retain=True)
