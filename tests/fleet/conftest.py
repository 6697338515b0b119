import json
import os
import shutil
import socket
import sys
from contextlib import ExitStack, closing

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from dermedge_host.fleet.state import HostState
from support import Service, eventually, free_port, run

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")


class Fleet:
    """A broker, `dermedge-host serve`, any number of daemons, and a client that records all traffic."""

    def __init__(self, folder, kind, start_daemon, stack):
        self._folder, self._start_daemon, self._stack = folder, start_daemon, stack
        self.port, self.traffic = free_port(), []
        limits = "max_packet_size 128000\nmax_queued_messages 5\n" if kind == "strict" else ""
        (folder / "mosquitto.conf").write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n{limits}")
        embedded = [sys.executable, "-m", "dermedge_host.simulation.broker", self.port]
        self.broker = self._service(
            "broker", *(embedded if kind == "amqtt" else [MOSQUITTO, "-c", folder / "mosquitto.conf"])
        )
        eventually(self._listening)
        self._config = folder / "host.toml"
        self._config.write_text(
            f'state = "host"\nround_seconds = 0.3\nport = 0\n[fleet]\nbroker = "mqtt://127.0.0.1:{self.port}"\n'
        )
        self.folder = folder / "host"
        with self.state() as state:
            self.key = state.public_key
        self.tap = Client(CallbackAPIVersion.VERSION2)
        self.tap.reconnect_delay_set(1, 1)
        self.tap.on_connect = lambda client, *_: client.subscribe("#")
        self.tap.on_message = lambda _, __, message: self.traffic.append((message.topic, bytes(message.payload)))
        self.tap.connect("127.0.0.1", self.port)
        self.tap.loop_start()
        stack.callback(self.tap.loop_stop)
        stack.callback(self.tap.disconnect)
        self.host = self._service("host", sys.executable, "-m", "dermedge_host", "serve", "--config", self._config)

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _service(self, name, *command):
        service = Service(self._folder / f"{name}.log", *command)
        self._stack.callback(service.kill)
        return service

    def operator(self, *args):
        result = run("dermedge_host", *args, "--config", self._config)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def state(self):
        return closing(HostState(self.folder))

    def ask(self, question):
        """`question(state)`, without the cost of a command."""
        with self.state() as state:
            return question(state)

    def status(self):
        return json.loads(self.operator("status", "--json"))

    def device(self, name, folder=None, more=""):
        fleet = f'[fleet]\nbroker = "mqtt://127.0.0.1:{self.port}"\nhost_key = "{self.key}"\ndevice = "{name}"\n'
        return self._start_daemon(name=folder or name, settings=f"[learning]\ndelay_seconds = 3600\n{fleet}{more}")

    def heard(self, ending):
        return [payload for topic, payload in self.traffic if topic.endswith(ending)]


def _fleet(kind, folder, start_daemon):
    if kind != "amqtt" and not MOSQUITTO:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mosquitto is not installed")
    with ExitStack() as stack:
        yield Fleet(folder, kind, start_daemon, stack)


@pytest.fixture(params=["amqtt", "mosquitto"])
def fleet(request, tmp_path, start_daemon):
    yield from _fleet(request.param, tmp_path, start_daemon)


@pytest.fixture
def strict_fleet(tmp_path, start_daemon):
    """On a Mosquitto that takes small packets only, and queues hardly any."""
    yield from _fleet("strict", tmp_path, start_daemon)
