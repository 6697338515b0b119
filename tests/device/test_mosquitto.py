"""The example in device_config/mosquitto, on the real broker."""

import getpass
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from dermedge.fleet.config import BrokerConfig
from dermedge.fleet.link import CONNECTED, Link
from dermedge.fleet.messages import MAX_MESSAGE_BYTES, Topics
from support import Service, eventually, free_port

EXAMPLE = Path(__file__).parents[2] / "device_config/mosquitto"
MOSQUITTO = shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")
TOPICS = Topics("default")

pytestmark = pytest.mark.skipif(not MOSQUITTO, reason="needs mosquitto")


def certify(folder, *args):
    return subprocess.run([EXAMPLE / "certify.sh", *args], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def connect(tmp_path):
    """Gives a Link that hears all it is allowed to, with the certificate of `name`."""
    port = free_port()
    for args in (["broker", "127.0.0.1"], ["dermedge-host"], ["north"], ["south"], ["lost-device"]):
        assert certify(tmp_path, *args).returncode == 0
    rules = (EXAMPLE / "dermedge.acl").read_text()
    (tmp_path / "dermedge.acl").write_text(rules.replace("# user", "user").replace("# topic", "topic"))
    text = (EXAMPLE / "dermedge.conf").read_text().replace("/etc/mosquitto/dermedge", str(tmp_path))
    text = text.replace("listener 8883", f"listener {port} 127.0.0.1")
    (tmp_path / "broker.conf").write_text(f"user {getpass.getuser()}\n{text}")
    with ExitStack() as stack:
        broker = Service(tmp_path / "broker.log", MOSQUITTO, "-c", tmp_path / "broker.conf")
        stack.callback(broker.stop)
        eventually(lambda: " running" in broker.log)

        def link(name):
            own = {"cert_file": tmp_path / f"{name}.crt", "key_file": tmp_path / f"{name}.key"} if name else {}
            config = BrokerConfig(broker=f"mqtts://127.0.0.1:{port}", ca_file=tmp_path / "ca.crt", **own)
            made = stack.enter_context(Link(config, ["dermedge/#"]))
            assert not name or made.receive(30) is CONNECTED, made.problem
            return made

        link.broker = broker
        yield link


def heard(link):
    return {event.topic for event in iter(lambda: link.receive(0.5), None)}


def test_each_side_says_and_hears_only_its_own_topics(connect):
    host, north, south, lost = map(connect, ["dermedge-host", "north", "south", "lost-device"])

    def up(device):
        return {TOPICS.up(device, kind) for kind in ("update", "fetch", "status")}

    def down(device):
        return {TOPICS.release, *(TOPICS.down(device, kind) for kind in ("receipt", "chunk"))}

    for topic in up("north") | up("south") | up("lost-device") | down("north") | down("south"):
        north.send(topic, b"from north")
        lost.send(topic, b"from a lost device")
    assert (heard(host), heard(north), heard(south)) == (up("north"), set(), set())
    for topic in down("north") | down("south") | down("lost-device"):
        host.send(topic, b"from the host")
    assert (heard(north), heard(south), heard(lost)) == (down("north"), down("south"), set())


def test_largest_message_gets_through(connect):
    host, north = connect("dermedge-host"), connect("north")
    north.send(TOPICS.up("north", "update"), bytes(MAX_MESSAGE_BYTES))
    assert len(host.receive(30).payload) == MAX_MESSAGE_BYTES


def test_client_without_a_certificate_is_refused(connect):
    link = connect(None)
    eventually(lambda: "did not return a certificate" in connect.broker.log)
    assert not link.connected


@pytest.mark.parametrize("args", [[], ["ca"], ["a/b"], ["-x"], ["broker"], ["broker", "a,b"]])
def test_certify_refuses_a_bad_name_and_writes_nothing(tmp_path, args):
    assert certify(tmp_path, *args).returncode == 2
    assert not list(tmp_path.iterdir())


def test_certify_never_overwrites_a_key(tmp_path):
    certify(tmp_path, "north")
    key = (tmp_path / "north.key").read_bytes()
    assert "north.key exists" in certify(tmp_path, "north").stderr
    assert (tmp_path / "north.key").read_bytes() == key
