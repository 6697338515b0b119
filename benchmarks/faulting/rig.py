"""Mosquitto, the host and four daemons. Each of the five has a disk, a clock and a link of its own."""

import itertools
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from dermedge.console.client import Client
from faulting import toy
from faulting.proxy import Proxy

TEACHERS, WITNESS = ("a", "b", "c"), "d"  # one gives no labels, so it serves each release exactly as the host made it
MOSQUITTO, IP = (shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("mosquitto", "ip"))
PORTS = itertools.count(8000)  # below those that the kernel hands out while a process is dead
FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


def within(seconds, condition):
    """The first true value of `condition()`, or its last."""
    end = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < end:
        time.sleep(0.05)
    return value


def mount(folder, size):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], check=True)


class Process:
    def __init__(self, folder, command, env=None):
        self.name, self.folder, self.log = folder.name, folder, folder / "log"
        self._command, self._env = command, env
        self.locks = defaultdict(threading.Lock)  # one fault at a time on its life, its disk, its link
        self.child = None

    def start(self):
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env)

    def kill(self):
        self.child.kill()
        self.child.wait()

    @property
    def dead(self):
        return self.child.poll() is not None


class Node(Process):
    def __init__(self, folder, module, command, database, link):
        folder.mkdir()
        self.disk, self.clock, self.orders, self.config = (folder / own for own in ("disk", "clock", "orders", "toml"))
        self.database, self.link, self.port = self.disk / "state" / database, link, next(PORTS)
        mount(self.disk, "64m")
        self.clock.write_text("+0")
        clock = {
            "LD_PRELOAD": str(FAKETIME),
            "FAKETIME_TIMESTAMP_FILE": str(self.clock),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        tripwire = [sys.executable, Path(__file__).with_name("tripwire.py"), self.orders]
        super().__init__(folder, [*tripwire, module, command, "--config", self.config], os.environ | clock)
        self.client = Client(self.port)

    def configure(self, settings, fleet=""):
        broker = f'[fleet]\nbroker = "mqtt://127.0.0.1:{self.link.port}"'
        self.config.write_text(f'state = "disk/state"\nport = {self.port}\n{settings}\n{broker}\n{fleet}')

    @property
    def journal(self):
        return self.database.with_name(f"{self.database.name}-journal")

    @contextmanager
    def remains(self):
        """A copy of a dead process's database, so that rolling back a torn commit is left to the product."""
        for file in (self.database, self.journal):
            shutil.copy(file, self.folder)
        with closing(sqlite3.connect(self.folder / self.database.name)) as db:
            yield db

    @contextmanager
    def reading(self):
        with closing(sqlite3.connect(self.database, timeout=30)) as db:
            db.execute("BEGIN")
            yield db


class Rig(ExitStack):
    """Only inside mount and network namespaces of its own."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.wire, self.bases = folder, [], []
        self.publishing = threading.Lock()
        subprocess.run([IP, "link", "set", "lo", "up"], check=True)
        Path("/proc/sys/net/ipv4/tcp_wmem").write_text("4096 65536 65536")  # else the kernel queues for the broker
        mount(Path("/dev/shm"), "64m")  # libfaketime leaves files there when its process is killed
        (home := folder / "broker").mkdir()
        port, self.broker_state = next(PORTS), home / "mosquitto.db"
        (home / "conf").write_text(
            f"user root\nlistener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 5\n"
            f"max_packet_size 128000\npersistence true\npersistence_location {home}/\nautosave_interval 3\n"
        )
        self.broker = Process(home, [MOSQUITTO, "-c", home / "conf"])
        self.host = Node(folder / "host", "dermedge_host", "serve", "host.sqlite", Proxy(port, self.wire))
        self.host.configure("round_seconds = 0.3\n[releases]\ncanary_seconds = 2")
        self.devices = [
            Node(folder / name, "dermedge", "run", "device.sqlite", Proxy(port, self.wire))
            for name in (*TEACHERS, WITNESS)
        ]
        self.nodes = [self.host, *self.devices]

    def start(self):
        key = self.operator("key").stdout.strip()
        for device in self.devices:
            settings = "[learning]\ndelay_seconds = 0.5\n[privacy]\ngroup_size = 2"  # so that releases come often
            device.configure(settings, f'host_key = "{key}"\ndevice = "{device.name}"')
        self.publish()
        for process in (self.broker, *self.nodes):
            process.start()
            self.callback(process.kill)

    def operator(self, *args):
        command = [sys.executable, "-m", "dermedge_host", *args, "--config", self.host.config]
        return subprocess.run(command, capture_output=True, text=True)

    def publish(self):
        """A bundle with new trunks."""
        with self.host.locks["disk"]:
            base = toy.bundle(len(self.bases))
            base.write(file := self.folder / "toy.bundle")
            if (result := self.operator("publish", file)).returncode:
                raise RuntimeError(result.stderr)
            self.bases.append(base)
