"""A crowd of simulated devices on Mosquitto: the time from the first update until all hold the new release.

Usage: python benchmarks/crowd.py BUNDLE    (needs mosquitto, and Linux)

The host is `dermedge-host serve` with its default settings. The devices are MQTT clients in this one process, over
plain loopback. Each signs an update of full size, repeats it as a device does, checks every signature and hash, and
reads the new head. Canaries fetch the candidate, compare it on drawn cases, and report. No device stores anything.
"""

import resource
import secrets
import selectors
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import paho.mqtt.client as mqtt
import psutil

from common import conclude, show
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import Manifest, digest
from dermedge.bundle.tensors import unpack_head
from dermedge.contribution import summarise
from dermedge.fleet import pieces, signing
from dermedge.fleet.comparison import Entrant, tallies
from dermedge.fleet.messages import (
    MAX_FETCH_CHUNKS,
    MAX_PAYLOAD_BYTES,
    Chunk,
    Fetch,
    Hello,
    Parts,
    Receipt,
    Release,
    Report,
    Standing,
    Status,
    Topics,
    Trial,
    decode,
)
from dermedge.fleet.retry import Retry
from dermedge.fleet.update import Update
from dermedge.learning.examples import anchors
from dermedge.learning.head import Head
from dermedge_host.config import HostConfig
from dermedge_host.fleet.rounds import close_round
from dermedge_host.fleet.state import HostState
from dermedge_host.simulation.processes import Process, free_port

SIZES = 100, 500, 1000
CLINICS = 20  # different contents of updates, which the devices share
LEDGER_BYTES = 1000  # as for a hundred groups
PATIENCE_SECONDS = 120
TOPICS, DEFAULTS = Topics("default"), HostConfig()


class Device:
    def __init__(self, number: int, update: Update, port: int, host_key: str) -> None:
        self.name, self._store, self._host_key = f"d{number}", f"{number:016x}", host_key
        self._key, topic = signing.load_key(signing.new_key()), TOPICS.up(self.name, "update")
        payload = replace(update, store=self._store).encode()
        self.update = signing.sign_update(payload, secrets.token_bytes(LEDGER_BYTES), self._key, topic)
        self.when: dict[str, float] = {}  # it last had each kind of message, or came to hold a release
        self.holds, self.fetched = 0, 0
        self._offer, self._ask, self._parts, self._data = Retry(), Retry(), dict(base_parts), b""
        self._wanted: tuple[Parts, Callable[[Head], None]] | None = None
        self._missing: tuple[str, int] | None = None
        self._announced = 0
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, self.name)
        self.client.on_message = lambda *args: self._hear(args[2].topic.rpartition("/")[2], args[2].payload)
        self.client.connect("127.0.0.1", port, keepalive=0)
        self.client.subscribe([(TOPICS.release, 0), (TOPICS.down(self.name, "+"), 0)])

    def speak(self, offering: bool) -> None:
        """Whatever is due, or has gone unanswered."""
        if "standing" not in self.when:
            if self._offer.due():
                self._say("hello", Hello(self._store, 0, self._store, 1))
        elif offering and "receipt" not in self.when and self._offer.due():
            whole = len(self.update) <= MAX_PAYLOAD_BYTES
            for payload in [self.update] if whole else pieces.cut(self.update):
                self.client.publish(TOPICS.up(self.name, "update" if whole else "piece"), payload)
        if self._missing and self._ask.due():
            fetch = Fetch(self._missing[0], len(self._data), MAX_FETCH_CHUNKS)
            self.client.publish(TOPICS.up(self.name, "fetch"), msgspec.json.encode(fetch))

    def _say(self, kind: str, message: msgspec.Struct) -> None:
        topic = TOPICS.up(self.name, kind)
        self.client.publish(topic, signing.sign_as_device(message, self._key, topic))

    def _hear(self, kind: str, payload: bytes) -> None:
        if kind == "chunk":
            return self._take(decode(payload, Chunk, packed=True))
        kinds = {"release": Release, "trial": Trial, "receipt": Receipt, "standing": Standing}
        match signing.verify(payload, kinds[kind], self._host_key):
            case Release() as release if release.number > self._announced:
                self._announced = release.number
                self._want(release.parts, lambda _: self._hold(release.number))
            case Trial() as trial:
                self._want(trial.candidate, lambda head: self._judge(trial, head))
            case Standing(refusal=None) | Receipt(refusal=None) if kind not in self.when:
                self._offer.reset()
            case Standing(refusal=str(refusal)) | Receipt(refusal=str(refusal)):
                sys.exit(f"the host refuses {self.name}: {refusal}")
            case _:
                return
        self.when[kind] = time.monotonic()

    def _want(self, parts: Parts, then: Callable[[Head], None]) -> None:
        self._wanted, self._data = (parts, then), b""
        self._go_on()

    def _take(self, chunk: Chunk) -> None:
        self.fetched += len(chunk.data)
        if self._missing and (chunk.part, chunk.offset) == (self._missing[0], len(self._data)):
            self._data += chunk.data
            if len(self._data) == self._missing[1]:
                assert digest(self._data) == chunk.part
                self._parts[chunk.part], self._data = self._data, b""
                self._go_on()

    def _go_on(self) -> None:
        parts, then = self._wanted
        manifest = Manifest.parse(self._parts[parts.manifest]) if parts.manifest in self._parts else None
        sizes = manifest.parts if manifest else {parts.manifest: parts.manifest_bytes}
        self._missing = next((part for part in sizes.items() if part[0] not in self._parts), None)
        self._ask.reset()
        if not self._missing:
            then(unpack_head(entry := manifest.heads.lesion, self._parts[entry.tensors], base.space))

    def _judge(self, trial: Trial, head: Head) -> None:
        self._say("report", Report(trial, tallies(*(Entrant(base.space, own, jury) for own in (head, base.head)))))

    def _hold(self, number: int) -> None:
        self.holds, self.when["held"] = number, time.monotonic()
        status = Status(True, number, judges=list(base.head.classes))
        self.client.publish(TOPICS.up(self.name, "status"), msgspec.json.encode(status), qos=1, retain=True)


def drive(devices: list[Device], done: Callable[[], object], offering: bool = False) -> None:
    end = time.monotonic() + PATIENCE_SECONDS
    with selectors.DefaultSelector() as selector:
        for device in devices:
            selector.register(device.client.socket(), selectors.EVENT_READ, device.client)
        while not done():
            if time.monotonic() > end:
                sys.exit(f"gave up after {PATIENCE_SECONDS} s")
            for device in devices:
                device.speak(offering)
                if device.client.want_write():
                    device.client.loop_write()
            time.sleep(0.01)
            while ready := selector.select(0):
                for key, _ in ready:
                    if key.data.loop_read():
                        sys.exit("the broker closed a connection")


def drawn_update() -> Update:
    classes = base.head.classes
    cases = anchors(base.space, base.head, 10 * len(classes), rng).features.reshape(5, 2 * len(classes), -1)
    groups = [(label, 5, mean) for label, mean in zip(cycle(classes), cases.mean(axis=0))]
    return Update("", 1, 0, base.trunks, 1, *summarise(groups, base, tune=True))


def cpu_seconds(process: Process) -> float:
    return sum(psutil.Process(process.child.pid).cpu_times()[:2])


def measure(size: int, folder: Path, stack: ExitStack) -> dict[str, float]:
    state, port = stack.enter_context(closing(HostState(folder / "host"))), free_port()
    host_key = state.public_key
    state.set_base(base, anchors(base.space, base.head, 400, rng))
    close_round(state)
    (folder / "broker").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nmax_packet_size 128000\n")
    (folder / "host.toml").write_text(f'state = "host"\nport = 0\n[fleet]\nbroker = "mqtt://127.0.0.1:{port}"\n')
    broker = stack.enter_context(Process(folder / "broker.log", "mosquitto", "-c", folder / "broker"))
    broker.await_port(port)
    serve = Process.python(folder / "host.log", "dermedge_host", "serve", "--config", folder / "host.toml")
    host = stack.enter_context(serve)
    devices = [Device(number, updates[number % CLINICS], port, host_key) for number in range(size)]
    drive(devices, lambda: all(device.holds and "standing" in device.when for device in devices))
    drive(devices, lambda: state.db.one("SELECT count(*) FROM statuses") == size)

    def all_hold_all() -> bool:
        if (number := min(device.holds for device in devices)) == 1:
            return False
        return len(state.releases(1, number)[0]["updates"]) == size

    before, start = (cpu_seconds(host), cpu_seconds(broker)), time.monotonic()
    drive(devices, lambda: all("receipt" in device.when for device in devices), offering=True)
    taking = cpu_seconds(host) - before[0]
    drive(devices, lambda: any(device.holds > 1 or "trial" in device.when for device in devices))
    deciding = cpu_seconds(host) - before[0] - taking
    drive(devices, all_hold_all)
    confirmed, held = (max(device.when[kind] for device in devices) - start for kind in ("receipt", "held"))
    announced, release = min(device.when["release"] for device in devices) - start, state.releases(1)[0]
    update, fetched = len(devices[0].update), max(device.fetched for device in devices)
    print(f"{size}: release {release['number']} {release['reason']}; {update:,} bytes up, at most {fetched:,} down")
    peak = Path(f"/proc/{host.child.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return {
        "all confirmed, s": confirmed,
        "round wait, s": DEFAULTS.round_seconds,
        "round and trial, s": announced - DEFAULTS.round_seconds,
        "downloads, s": held - announced,
        "first update to all, s": held,
        "work, s": confirmed + held - DEFAULTS.round_seconds,  # updates are confirmed during the wait
        "host's peak, MB": int(peak) / 1024,
        "host's CPU on updates, s": taking,
        "host's CPU on the round, s": deciding,
        "host's CPU on downloads, s": cpu_seconds(host) - before[0] - taking - deciding,
        "broker's CPU, s": cpu_seconds(broker) - before[1],
        "canaries heard": sum("trial" in device.when for device in devices),
    }


resource.setrlimit(resource.RLIMIT_NOFILE, (2 * max(SIZES), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
base, rng, results = Bundle.read(Path(sys.argv[1])), np.random.default_rng(0), {}
listing, base_parts = base.pack()
base_parts[digest(listing)] = listing
updates, jury = [drawn_update() for _ in range(CLINICS)], anchors(base.space, base.head, 80, rng)
for size in SIZES:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        results[size] = measure(size, Path(folder), stack)
show({key: {str(size): results[size][key] for size in SIZES} for key in results[SIZES[0]]}, *map(str, SIZES))
most, (lower, upper) = results[SIZES[-1]], np.diff([own["work, s"] for own in results.values()]) / np.diff(SIZES)
conclude(
    ("seconds until all hold the release", most["first update to all, s"], "<=", 30),
    ("the host's peak, MB", most["host's peak, MB"], "<=", 500),
    ("canaries heard", most["canaries heard"], ">=", DEFAULTS.releases.canaries),
    ("work for ten times the devices", most["work, s"] / results[SIZES[0]]["work, s"], "<=", 10),
    ("work for a further device, upper half over lower", upper / lower, "<=", 1.5),
)
