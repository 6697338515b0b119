"""The host's side of the protocol: take what devices send, answer it, and move rounds, trials and releases on.

Messages are taken in batches, one transaction each, and answered only once that is on disk.
"""

import logging
import math
import re
import threading
import time

import msgspec

from dermedge.errors import MessageError
from dermedge.fleet.config import TOPIC_LEVEL
from dermedge.fleet.link import CONNECTED, Event, Link
from dermedge.fleet.messages import (
    CHUNK_BYTES,
    Call,
    Chunk,
    Fetch,
    Hello,
    Piece,
    Receipt,
    Report,
    Standing,
    Status,
    Topics,
    Trial,
    decode,
)
from dermedge.fleet.pieces import Assembler
from dermedge.fleet.retry import Retry
from dermedge.fleet.signing import sign, signer_of, verify_device
from dermedge.fleet.update import Update
from dermedge.problems import Problems
from dermedge.service import supervised
from dermedge.tables import cell
from dermedge_host.config import HostConfig
from dermedge_host.fleet import intake, recovery, staging
from dermedge_host.fleet.registry import MAX_DEVICES, NameTakenError
from dermedge_host.fleet.rounds import close_round
from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

HEARD = ("hello", "update", "piece", "fetch", "report", "status")  # not verdicts
ANNOUNCE_SECONDS = 60  # at the longest; also the cue for a device to retry a release or an update
TICK_SECONDS = 0.2
BATCH_BYTES = 16 * 2**20
BURST_BYTES = 4 * 2**20  # of chunks, handed to the link at a time


class Server:
    def __init__(self, config: HostConfig, state: HostState) -> None:
        self._config, self._state, self._keyring = config, state, state.keyring
        self._topics = Topics(config.fleet.name)
        self.link = Link(config.fleet, [self._topics.up("+", kind) for kind in HEARD])
        self._problems, self._pieces = Problems(), Assembler()
        self._fetches: dict[str, Fetch] = {}  # each device's latest, in the order of asking
        self._round_at = self._trial_ends = self._restore_ends = math.inf
        self._trial: Trial | None = None
        self._announced: object = None
        self._announce, self._ask, self._call = Retry(ANNOUNCE_SECONDS), Retry(10), Retry(15)

    def run(self, stop: threading.Event) -> None:
        tick = 0.0
        with self.link, supervised(self._problems):
            while not stop.is_set():
                if time.monotonic() >= tick:
                    with self._problems.watch("rounds"):
                        self._tick()
                    with self._problems.watch("announcements"):  # a full disk stops rounds, and must not stop these
                        self._announce_release()
                    tick = time.monotonic() + TICK_SECONDS
                with self._problems.watch("messages"):
                    self._take(self._gather())
                    self._send_chunks()

    def _gather(self) -> list[Event]:
        events, size, end = [], 0, time.monotonic() + TICK_SECONDS
        event = self.link.receive(0.005 if self._fetches else TICK_SECONDS)
        while event:
            events.append(event)
            size += len(event.payload)
            event = self.link.receive(0.002) if size < BATCH_BYTES and time.monotonic() < end else None
        return events

    def _take(self, events: list[Event]) -> None:
        if CONNECTED in events:
            self._announced = None
        if not (events := [event for event in events if event is not CONNECTED]):
            return
        with self._state.db.transaction():
            answers = [answer for event in events if (answer := self._handle(event))]
        for device, message in answers:
            self._say(device, message)

    def _say(self, device: str, message: msgspec.Struct) -> None:
        self.link.send(self._topics.down(device, type(message).__name__.lower()), sign(message, self._keyring.key))

    def _handle(self, event: Event) -> tuple[str, msgspec.Struct] | None:
        *_, device, kind = event.topic.split("/")
        state, payload = self._state, event.payload
        try:
            if not re.fullmatch(TOPIC_LEVEL, device):
                raise MessageError("that is no valid device name")
            if kind == "update":
                return device, self._take_update(device, payload)
            if kind == "hello":
                return device, self._greet(device, *verify_device(payload, Hello, event.topic))
            if kind == "status" and payload:
                intake.note_status(state, device, decode(payload, Status))
            elif kind == "report":
                report, key = verify_device(payload, Report, event.topic)
                staging.take_report(state, device, key, report)
            elif kind == "fetch" and len(self._fetches) < MAX_DEVICES:
                state.registry.admit(device)
                self._fetches[device] = decode(payload, Fetch)
            elif kind == "piece" and (whole := self._pieces.add(device, decode(payload, Piece, packed=True))):
                return device, self._take_update(device, whole)
        except MessageError as error:
            log.warning("refused a message from %s: %s", cell(device[:64]), cell(error))
        return None

    def _take_update(self, device: str, payload: bytes) -> Receipt:
        update, signer = Update.decode(payload), signer_of(payload, self._topics.up(device, "update"))
        try:
            intake.receive(self._state, device, update, payload, signer)
        except MessageError as error:
            return Receipt(update.store, update.sequence, self._refusal(device, f"update {update.sequence}", error))
        return Receipt(update.store, update.sequence)

    def _greet(self, device: str, hello: Hello, key: str) -> Standing:
        try:
            return recovery.greet(self._state, device, key, hello, self._keyring.public)
        except MessageError as error:
            return Standing(hello.instance, refusal=self._refusal(device, "the hello", error))

    def _refusal(self, device: str, what: str, error: MessageError) -> str:
        log.warning("refused %s of %s: %s", what, device, error)
        if isinstance(error, NameTakenError):
            self._state.registry.set(device, conflict=f"a second device was told: {error}")
        return str(error)

    def _send_chunks(self) -> None:
        """Only as fast as the link drains. A part that is gone belongs to an older release."""
        room = 0 if self._fetches and self.link.congested else BURST_BYTES
        while self._fetches and room > 0:
            fetch = self._fetches.pop(device := next(iter(self._fetches)))
            sql = "SELECT substr(data, ?, ?) FROM parts WHERE digest = ?"
            data = self._state.db.one(sql, fetch.offset + 1, fetch.chunks * CHUNK_BYTES, fetch.part) or b""
            for start in range(0, len(data), CHUNK_BYTES):
                chunk = Chunk(fetch.part, fetch.offset + start, data[start : start + CHUNK_BYTES])
                self.link.send(self._topics.down(device, "chunk"), msgspec.msgpack.encode(chunk))
            room -= len(data)

    def _tick(self) -> None:
        self._pieces.expire()
        self._recover()
        self._close_round_if_due()
        self._run_trial()

    def _recover(self) -> None:
        db, now = self._state.db, time.monotonic()
        if db.get("restored"):
            recovery.begin(self._state)
            patience = self._config.releases.restore_seconds
            self._restore_ends = min(self._restore_ends, now + patience) if self.link.connected else math.inf
            if now >= self._restore_ends or not recovery.unheard(self._state):
                db.set(restored=None)
                self._restore_ends, self._round_at = math.inf, now
        if (token := db.get("call")) and self.link.connected and self._call.due():
            for device in recovery.unheard(self._state):
                self._say(device, Call(token))

    def _close_round_if_due(self) -> None:
        if self._round_at == math.inf and self._state.round_is_due:
            self._round_at = time.monotonic() + self._config.round_seconds
        if time.monotonic() >= self._round_at:
            self._round_at = math.inf
            close_round(self._state, self._config)
            if proposed := self._state.proposed():
                log.info("new classes wait for `dermedge-host approve`: %s", ", ".join(proposed[:20]))

    def _run_trial(self) -> None:
        trial, silent = staging.trial(self._state)
        if trial != self._trial or not self.link.connected:
            self._trial, self._trial_ends = trial, time.monotonic() + self._config.releases.canary_seconds
            self._ask.reset()
        if not trial:
            return
        if not silent or time.monotonic() >= self._trial_ends:
            staging.conclude(self._state, self._config.releases, time_is_up=True)
        elif self._ask.due():
            for device in silent:
                self._say(device, trial)

    def _announce_release(self) -> None:
        db, release = self._state.db, self._state.release
        self._keyring = self._state.keyring
        if not release or not self.link.connected or db.get("restored") or release.number <= db.get("highest_seen", 0):
            return
        if (news := (release, self._keyring.public)) != self._announced:
            self._announced = news
            self._announce.reset()
        if self._announce.due():
            self.link.send(self._topics.release, self._keyring.sign(release), retain=True)
